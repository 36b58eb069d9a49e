// Indirect keys and copies.
#include "mlx5/card_rings.h"
#include "mlx5/dc.h"

namespace uroce::test {
namespace {

constexpr size_t kKeyBytes = 1 << 16;

// Both sides make one.
struct KeyEnd {
  KeyEnd(Side& own, uint64_t seed) : side(own), memory(side.buffer(kKeyBytes, IBV_ACCESS_LOCAL_WRITE)) {
    memory.put(0, pattern(seed, kKeyBytes));
    ibv_qp_init_attr_ex attr{nullptr,
                             side.cq,
                             side.cq,
                             nullptr,
                             {16, 16, 2, 2, 128},
                             IBV_QPT_RC,
                             0,
                             IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                             side.pd};
    attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
    mlx5dv_qp_init_attr vendor{
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
        .send_ops_flags = MLX5DV_QP_EX_WITH_MKEY_CONFIGURE | MLX5DV_QP_EX_WITH_MEMCPY | MLX5DV_QP_EX_WITH_RAW_WQE};
    qp = must(mlx5dv_create_qp(side.context, &attr, &vendor), "mlx5dv_create_qp");
    side.connect(qp, side.swap(side.address_of(qp)));
    side.meet();
  }

  mlx5dv_mkey* new_key(uint32_t flags = 0) const {
    mlx5dv_mkey_init_attr attr{side.pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | flags, 3};
    return must(mlx5dv_create_mkey(&attr), "mlx5dv_create_mkey");
  }
  mlx5dv_mkey* list(std::vector<ibv_sge> sges, uint32_t access = kAllRights, uint32_t flags = 0) const {
    mlx5dv_mkey* key = new_key(flags);
    MUST(try_build(qp, 0, [&](ibv_qp_ex*, mlx5dv_qp_ex* vendor) {
      mlx5dv_wr_mr_list(vendor, key, access, sges.size(), sges.data());
    }));
    EXPECT_EQ(side.expect_completion().opcode, static_cast<int>(MLX5DV_WC_UMR));
    return key;
  }
  // 300 times 100 bytes from the first half of the memory, and 7 from the second.
  mlx5dv_mkey* interleaved() const {
    mlx5dv_mkey* key = new_key();
    std::array entries{mlx5dv_mr_interleaved{memory.address(), 100, 4, memory.mr->lkey},
                       mlx5dv_mr_interleaved{memory.address() + kKeyBytes / 2, 7, 1, memory.mr->lkey}};
    MUST(try_build(qp, 0, [&](ibv_qp_ex*, mlx5dv_qp_ex* vendor) {
      mlx5dv_wr_mr_interleaved(vendor, key, kAllRights, kRepetitions, entries.size(), entries.data());
    }));
    side.expect_completion();
    return key;
  }
  static Bytes as_interleaved(const Bytes& flat) {
    Bytes seen;
    for (size_t repetition = 0; repetition < kRepetitions; ++repetition) {
      std::copy_n(&flat[repetition * 104], 100, std::back_inserter(seen));
      std::copy_n(&flat[kKeyBytes / 2 + repetition * 8], 7, std::back_inserter(seen));
    }
    return seen;
  }

  static constexpr uint32_t kRepetitions = 300;
  static constexpr uint32_t kInterleavedBytes = kRepetitions * 107;
  Side& side;
  Buffer memory;
  ibv_qp* qp = nullptr;
};

void run_key_ends(const std::function<void(KeyEnd&)>& requester, const std::function<void(KeyEnd&)>& responder) {
  const auto as = [](const auto& body, uint64_t seed) {
    return [&body, seed](Side& side) {
      KeyEnd end{side, seed};
      body(end);
    };
  };
  run_sides({as(requester, 1), as(responder, 2)});
}

TEST(Keys, AnInterleavedKeyGathersAndScattersForEachOperation) {
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
    SCOPED_TRACE(opcode);
    // From the middle of an entry, and to the middle of another.
    static constexpr uint32_t kFrom = 103;
    static constexpr uint32_t kTo = 50;
    static constexpr uint32_t kLength = KeyEnd::kInterleavedBytes - 200;
    const auto expect_changed = [](const KeyEnd& end, uint64_t own_seed, uint32_t at, uint32_t from) {
      const Bytes before = pattern(own_seed, kKeyBytes);
      Bytes expected = KeyEnd::as_interleaved(before);
      std::copy_n(&KeyEnd::as_interleaved(pattern(3 - own_seed, kKeyBytes))[from], kLength, &expected[at]);
      EXPECT_TRUE(holds(KeyEnd::as_interleaved(end.memory.copy(0, kKeyBytes)), expected));
      for (size_t gap = 100; gap < kKeyBytes / 2; gap += 104) ASSERT_EQ(end.memory.bytes[gap], before[gap]) << gap;
    };
    run_key_ends(
        [&](KeyEnd& end) {
          const ibv_sge own{kFrom, kLength, end.interleaved()->lkey};
          Request{opcode, {own}, {kTo, end.side.hear<uint32_t>()}}.post(end.qp);
          end.side.expect_completion();
          if (opcode == IBV_WR_RDMA_READ) expect_changed(end, 1, kFrom, kTo);
          end.side.meet();
        },
        [&](KeyEnd& end) {
          const mlx5dv_mkey* key = end.interleaved();
          const bool takes_receive = opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
          if (takes_receive) receive(end.qp, {{kTo, kLength, key->lkey}});
          end.side.tell(key->rkey);
          if (takes_receive) {
            EXPECT_EQ(end.side.expect_completion().byte_len, kLength);
          }
          end.side.meet();
          if (opcode != IBV_WR_RDMA_READ) expect_changed(end, 2, kTo, kFrom);
        });
  }
}

TEST(Keys, AListMayBeOfOtherListsAndHoldAnAtomicsWord) {
  run_key_ends(
      [](KeyEnd& end) {
        const size_t word = -end.memory.address() % 8;
        const auto [rkey, value] = end.side.hear<std::pair<uint32_t, uint64_t>>();
        Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {end.memory.sge(word, 8)}, {16, rkey}}.operands(5).post(end.qp);
        end.side.expect_completion();
        EXPECT_EQ(end.memory.word(word), value);
        end.side.meet();
      },
      [](KeyEnd& end) {
        const size_t word = 800 + -end.memory.address() % 8;
        const uint64_t value = end.memory.word(word);
        const mlx5dv_mkey* inner = end.list({end.memory.sge(0, 4), end.memory.sge(word, 8)});
        end.side.tell(std::pair{end.list({end.memory.sge(100, 12), {0, 12, inner->lkey}})->rkey, value});
        end.side.meet();
        EXPECT_EQ(end.memory.word(word), value + 5);
      });
}

TEST(KeyErrors, AKeyGrantsOnlyWhatItAndTheKeysUnderItDo) {
  struct Case {
    const char* rule;
    std::function<uint32_t(KeyEnd&)> spoiled_key;
  };
  const auto cases = std::to_array<Case>({
      {"key-unknown", [](KeyEnd& end) { return end.new_key()->rkey; }},
      {"key-range", [](KeyEnd& end) { return end.list({end.memory.sge(0, 7)})->rkey; }},
      {"key-range", [](KeyEnd& end) { return end.list({end.memory.sge(kKeyBytes - 7, 8)})->rkey; }},
      {"key-right", [](KeyEnd& end) { return end.list({end.memory.sge(0, 8)}, IBV_ACCESS_REMOTE_READ)->rkey; }},
      {"key-right", [](KeyEnd& end) { return end.list({end.side.registered(end.memory.bytes, 0).sge(0, 8)})->rkey; }},
      {"key-unknown",
       [](KeyEnd& end) {
         const mlx5dv_mkey* key = end.list({end.memory.sge(0, 8)});
         MUST(ibv_dereg_mr(end.memory.mr));
         return key->rkey;
       }},
      {"key-unknown",
       [](KeyEnd& end) {
         const mlx5dv_mkey* key = end.list({end.memory.sge(0, 8)});
         Request{IBV_WR_LOCAL_INV}.immediate(key->lkey).post(end.qp);
         end.side.expect_completion();
         return key->rkey;
       }},
      {"key-unknown",
       [](KeyEnd& end) {
         mlx5dv_mkey* key = end.list({end.memory.sge(0, 8)});
         const uint32_t rkey = key->rkey;
         MUST(mlx5dv_destroy_mkey(key));
         return rkey;
       }},
  });
  for (const Case& mistake : cases) {
    SCOPED_TRACE(&mistake - cases.data());
    run_key_ends(
        [&](KeyEnd& end) {
          Request{IBV_WR_RDMA_WRITE, {end.memory.sge(0, 8)}, {0, end.side.hear<uint32_t>()}}.post(end.qp);
          end.side.expect_completion(IBV_WC_REM_ACCESS_ERR);
          end.side.expect_refusal_explained(mistake.rule);
          end.side.meet();
        },
        [&](KeyEnd& end) {
          end.side.tell(mistake.spoiled_key(end));
          end.side.meet();
          EXPECT_TRUE(holds(end.memory.bytes, pattern(2, kKeyBytes)));
        });
  }
}

TEST(KeyErrors, APeerInvalidatesOnlyAKeyThatWasMadeForThat) {
  for (const uint32_t flags : {0U, uint32_t{MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE}}) {
    run_key_ends(
        [&](KeyEnd& end) {
          const auto rkey = end.side.hear<uint32_t>();
          Request{IBV_WR_SEND_WITH_INV}.immediate(rkey).post(end.qp);
          end.side.expect_completion(flags != 0 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
          if (flags == 0) return;
          Request{IBV_WR_RDMA_READ, {end.memory.sge(0, 8)}, {0, rkey}}.post(end.qp);
          end.side.expect_completion(IBV_WC_REM_ACCESS_ERR);
        },
        [&](KeyEnd& end) {
          const uint32_t rkey = end.list({end.memory.sge(0, 8)}, kAllRights, flags)->rkey;
          receive(end.qp, {});
          end.side.tell(rkey);
          end.side.expect_completion(flags != 0 ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
        });
  }
}

TEST(KeyErrors, ALayoutMustFitAndBeOfTheQpsDomain) {
  run_key_ends(
      [](KeyEnd& end) {
        std::vector sges(5, end.memory.sge(0, 8));
        mlx5dv_mkey* key = end.new_key();
        const auto lay_out = [&](ibv_qp_ex*, mlx5dv_qp_ex* vendor) {
          mlx5dv_wr_mr_list(vendor, key, 0, sges.size(), sges.data());
        };
        EXPECT_EQ(try_build(end.qp, 1, lay_out), ENOMEM);
        end.side.expect_explained("send-sge-limit", "max_entries is 4");
        sges.pop_back();
        end.side.pd = ibv_alloc_pd(end.side.context);
        key = end.new_key();
        MUST(try_build(end.qp, 2, lay_out));
        end.side.expect_completion(IBV_WC_MW_BIND_ERR, 2);
        end.side.expect_explained("indirect-key", "another PD");
        EXPECT_EQ(ibv_dealloc_pd(end.side.pd), EBUSY);
      },
      [](KeyEnd&) {});
}

TEST(Keys, ACopyGoesThroughBothOfItsKeysInTheQueuesOrder) {
  run_key_ends(
      [](KeyEnd& end) {
        const Buffer flat = end.side.buffer(kKeyBytes);
        const uint32_t from = end.interleaved()->lkey;
        const auto copy = [&](uint32_t length) {
          return try_build(end.qp, 1, [&](ibv_qp_ex*, mlx5dv_qp_ex* vendor) {
            mlx5dv_wr_memcpy(vendor, flat.mr->lkey, flat.address(), from, 0, length);
          });
        };
        MUST(copy(KeyEnd::kInterleavedBytes));
        Request{IBV_WR_SEND, {flat.sge(0, KeyEnd::kInterleavedBytes)}}
            .flags(IBV_SEND_SIGNALED | IBV_SEND_FENCE)
            .post(end.qp);
        EXPECT_EQ(end.side.expect_completion().opcode, static_cast<int>(MLX5DV_WC_MEMCPY));
        end.side.expect_completion();
        EXPECT_EQ(copy(0), EINVAL);
        MUST(copy(KeyEnd::kInterleavedBytes + 1));
        end.side.expect_completion(IBV_WC_LOC_PROT_ERR);
      },
      [](KeyEnd& end) {
        receive(end.qp, {end.memory.sge(0, kKeyBytes)});
        end.side.expect_completion();
        EXPECT_TRUE(
            holds(end.memory.bytes.first(KeyEnd::kInterleavedBytes), KeyEnd::as_interleaved(pattern(1, kKeyBytes))));
      });
}

TEST(KeyChecks, StrictSeesASendOfACopyThatLacksAFence) {
  const auto requester = [](Side& side) {
    const KeyEnd end{side, 1};
    const uint32_t key = end.memory.mr->lkey;
    for (const uint32_t fence : {uint32_t{IBV_SEND_FENCE}, 0U}) {
      MUST(try_build(end.qp, 1, [&](ibv_qp_ex* qp, mlx5dv_qp_ex* vendor) {
        mlx5dv_wr_memcpy(vendor, key, end.memory.address(), key, end.memory.address() + 1000 + fence, 100);
        qp->wr_flags = IBV_SEND_SIGNALED | fence;
        ibv_wr_send(qp);
        ibv_wr_set_sge(qp, key, end.memory.address(), 100);
      }));
      side.expect_completion();
      side.expect_completion();
      EXPECT_EQ(explanations().find("[missing-fence]") != std::string::npos, fence == 0) << explanations();
      EXPECT_EQ(explanations().find("[send-buffer-changed]"), std::string::npos) << explanations();
    }
  };
  run_configured({{"UROCE_STRICT", "1"}}, {requester, [](Side& side) {
                                             const KeyEnd end{side, 2};
                                             for (int i = 0; i < 2; ++i) {
                                               receive(end.qp, {end.memory.sge(0, 100)});
                                               side.expect_completion();
                                             }
                                           }});
}

TEST(Keys, ARawWqeCompletesWithItsOwnOpcode) {
  run_key_ends(
      [](KeyEnd& end) {
        const Bytes wqe = card::Wqe{MLX5_OPCODE_SEND}
                              .inline_data(end.memory.copy(0, 300))
                              .data(end.memory.sge(300, 700))
                              .bytes(end.qp->qp_num, 77);
        MUST(try_build(end.qp, 9, [&](ibv_qp_ex*, mlx5dv_qp_ex* vendor) { mlx5dv_wr_raw_wqe(vendor, wqe.data()); }));
        EXPECT_EQ(end.side.expect_completion(IBV_WC_SUCCESS, 9).opcode, static_cast<int>(MLX5DV_WC_RAW_WQE));
      },
      [](KeyEnd& end) {
        receive(end.qp, {end.memory.sge(0, kKeyBytes)});
        EXPECT_EQ(end.side.expect_completion().byte_len, 1000);
        Bytes sent = pattern(1, kKeyBytes);
        sent.resize(1000);
        EXPECT_TRUE(holds(end.memory.bytes.first(1000), sent));
      });
}

}  // namespace
}  // namespace uroce::test
