// The kinds of memory region.
#include <fcntl.h>
#include <sys/mman.h>

#include <set>

#include "support/side.h"

namespace uroce::test {
namespace {

// The owner offers 64 bytes. The peer writes pattern(1) there, reads it back, and reports its first error.
ibv_wc_status peer_writes(const Side& side, Remote remote) {
  side.tell(remote);
  return side.hear<ibv_wc_status>();
}

void with_writer(const LinkBody& owner) {
  run_link(
      {},
      [](Link& link) {
        for (Remote remote{}; (remote = link.hear<Remote>()).rkey != 0;) {
          Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 64)}, remote}.post(link.qp);
          const ibv_wc_status status = link.completion().status;
          if (status == IBV_WC_SUCCESS) {
            link.local.put(64, Bytes(64));
            Request{IBV_WR_RDMA_READ, {link.local.sge(64, 64)}, remote}.post(link.qp);
            link.expect_completion();
            EXPECT_EQ(link.local.copy(64, 64), pattern(1, 64));
          }
          link.tell(status);
        }
      },
      [&](Link& link) {
        owner(link);
        link.tell(Remote{});
      });
}

ibv_device_attr_ex extended_limits(const Side& side) {
  ibv_device_attr_ex attr{};
  MUST(ibv_query_device_ex(side.context, nullptr, &attr));
  return attr;
}

TEST(Regions, NeedMappedMemoryAndSoundRights) {
  alone([](Side& side) {
    const auto pages = map_pages(4 * kPage);
    MUST(mprotect(&pages[kPage], kPage, PROT_READ));
    MUST(munmap(&pages[2 * kPage], kPage));
    const auto attempt = [&](size_t offset, size_t length, unsigned access) {
      return refusal(ibv_reg_mr(side.pd, &pages[offset], length, access));
    };
    EXPECT_EQ(attempt(kPage, 3 * kPage, 0), EFAULT);  // First, since anything that allocates may fill the hole.
    EXPECT_EQ(attempt(0, 2 * kPage, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    EXPECT_EQ(attempt(0, 2 * kPage, IBV_ACCESS_REMOTE_READ), 0);
    EXPECT_EQ(attempt(0, kPage, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    EXPECT_EQ(attempt(0, kPage, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    EXPECT_EQ(attempt(0, kPage, 1 << 15), EINVAL);
    EXPECT_EQ(attempt(0, 0, 0), EINVAL);
    EXPECT_EQ(attempt(0, SIZE_MAX, 0), EINVAL);
    EXPECT_EQ(attempt(0, kPage, IBV_ACCESS_RELAXED_ORDERING), 0);
    for (const char* rule : {"region-unmapped", "access-flags", "unknown-flag", "region-size"})
      side.expect_explained(rule);
  });
}

TEST(Regions, MayBeOnTheStackInStaticDataOrInAFile) {
  with_writer([](Link& link) {
    std::array<uint8_t, 3 * kPage> stack{};
    static std::array<uint8_t, 3 * kPage> global;
    auto* shared =
        static_cast<uint8_t*>(mmap(nullptr, 3 * kPage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    for (const std::span<uint8_t> bytes :
         {std::span<uint8_t>{stack}, std::span<uint8_t>{global}, std::span{shared, 3 * kPage}}) {
      const Buffer buffer = link.registered(bytes);
      EXPECT_EQ(peer_writes(link, buffer.remote() + kPage), IBV_WC_SUCCESS);
      MUST(ibv_dereg_mr(buffer.mr));
      EXPECT_EQ(buffer.copy(kPage, 64), pattern(1, 64));
    }
  });
}

TEST(Regions, AFreedKeyStaysDeadWhenItsSlotIsUsedAgain) {
  with_writer([](Link& link) {
    const auto bytes = link.local.bytes.first(64);
    std::set<uint32_t> freed;
    uint32_t first = 0;
    for (int i = 0; i < 3000; ++i) {
      const Buffer buffer = link.registered(bytes);
      ASSERT_TRUE(freed.insert(buffer.mr->rkey).second);
      if (i == 0) first = buffer.mr->rkey;
      MUST(ibv_dereg_mr(buffer.mr));
    }
    for (int i = 0; i < 1500; ++i) ASSERT_FALSE(freed.contains(link.registered(bytes).mr->rkey));
    EXPECT_EQ(peer_writes(link, {link.local.address(), first}), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST(Regions, KeysOfDifferentProcessesHaveNothingInCommon) {
  const auto tell_key = [](Side& side) { side.tell(side.buffer(8).mr->rkey); };
  std::vector<SideBody> bodies(9, tell_key);
  bodies.front() = [](Side& side) {
    const uint32_t first = side.hear<uint32_t>(0);
    uint32_t differing = 0;
    for (size_t line = 1; line < 8; ++line) differing |= first ^ side.hear<uint32_t>(line);
    EXPECT_GE(std::popcount(differing), 24);
  };
  run_configured({{"UROCE_PROFILE", "generic"}}, bodies);
}

TEST(Regions, AnIovaReplacesTheAddress) {
  with_writer([](Link& link) {
    const auto bytes = link.local.bytes;
    const uint64_t iova = 0x7000'0000 + link.local.address() % kPage;
    EXPECT_EQ(refusal(ibv_reg_mr_iova(link.pd, bytes.data(), bytes.size(), iova + 1, kReadWrite)), EINVAL);
    const ibv_mr* mr = MUST(ibv_reg_mr_iova(link.pd, bytes.data(), bytes.size(), iova, kReadWrite));
    EXPECT_EQ(peer_writes(link, {iova + 480, mr->rkey}), IBV_WC_SUCCESS);
    EXPECT_EQ(link.local.copy(480, 64), pattern(1, 64));
    EXPECT_EQ(peer_writes(link, {link.local.address(), mr->rkey}), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST(Regions, ZeroBasedOnesCountFromTheirStart) {
  with_writer([](Link& link) {
    const Buffer buffer = link.buffer(kPage, kReadWrite | IBV_ACCESS_ZERO_BASED);
    EXPECT_EQ(peer_writes(link, {8, buffer.mr->rkey}), IBV_WC_SUCCESS);
    EXPECT_EQ(buffer.copy(8, 64), pattern(1, 64));
  });
}

TEST(Regions, CanChangeTheirMemoryRightsAndPd) {
  with_writer([](Link& link) {
    const Buffer buffer = link.buffer(kPage, IBV_ACCESS_LOCAL_WRITE);
    ibv_mr* mr = buffer.mr;
    link.require(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kReadWrite) == 0, "ibv_rereg_mr");
    EXPECT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, nullptr, 0, 0), IBV_REREG_MR_ERR_INPUT);
    EXPECT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, IBV_ACCESS_REMOTE_WRITE),
              IBV_REREG_MR_ERR_CMD);
    EXPECT_EQ(peer_writes(link, buffer.remote()), IBV_WC_SUCCESS);
    const Buffer moved{map_pages(2 * kPage), mr};
    MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, moved.bytes.data(), 2 * kPage, 0));
    EXPECT_EQ(peer_writes(link, moved.remote() + kPage), IBV_WC_SUCCESS);
    EXPECT_EQ(moved.copy(kPage, 64), pattern(1, 64));
    ibv_pd* other = MUST(ibv_alloc_pd(link.context));
    MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, nullptr, 0, 0));
    EXPECT_EQ(ibv_dealloc_pd(other), EBUSY);
    EXPECT_EQ(peer_writes(link, moved.remote()), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST(Regions, OnDemandFollowWhatIsMappedNow) {
  for (const bool implicit : {false, true}) {
    with_writer([&](Link& link) {
      link.require((extended_limits(link).odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT) != 0, "on-demand paging");
      const auto pages = map_pages(3 * kPage);
      MUST(mprotect(pages.data(), pages.size(), PROT_NONE));
      const Buffer buffer{
          pages, MUST(ibv_reg_mr(link.pd, implicit ? nullptr : pages.data(), implicit ? SIZE_MAX : pages.size(),
                                 kReadWrite | IBV_ACCESS_ON_DEMAND))};
      ibv_sge sge = buffer.sge(0, kPage);
      const auto prefetch = [&] {
        return ibv_advise_mr(link.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
      };
      EXPECT_EQ(prefetch(), EFAULT);
      ASSERT_NE(mmap(pages.data(), 2 * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                MAP_FAILED);
      EXPECT_EQ(prefetch(), 0);
      std::array<unsigned char, 2> resident{};
      MUST(mincore(pages.data(), 2 * kPage, resident.data()));
      EXPECT_THAT(resident, testing::ElementsAre(1, 0));
      EXPECT_EQ(peer_writes(link, buffer.remote() + kPage), IBV_WC_SUCCESS);
      EXPECT_EQ(buffer.copy(kPage, 64), pattern(1, 64));
      MUST(munmap(&pages[2 * kPage], kPage));
      if (implicit) {
        EXPECT_EQ(peer_writes(link, buffer.remote() + 2 * kPage), IBV_WC_REM_ACCESS_ERR);
      } else {
        Request{IBV_WR_SEND, {buffer.sge(2 * kPage, 8)}}.post(link.qp);
        link.expect_completion(IBV_WC_LOC_PROT_ERR);
        link.expect_explained("memory-gone");
      }
    });
  }
}

TEST(Regions, TheNullOneGivesZerosAndSwallows) {
  const auto null_sge = [](const Link& link, uint32_t length) {
    const ibv_mr* mr = ibv_alloc_null_mr(link.pd);
    link.require(mr != nullptr, "the null MR");
    return ibv_sge{0x1234, length, must(mr, "ibv_alloc_null_mr")->lkey};
  };
  run_link(
      {},
      [&](Link& link) {
        Request{IBV_WR_RDMA_READ, {null_sge(link, 100)}, link.remote}.post(link.qp);
        Request{IBV_WR_RDMA_WRITE, {null_sge(link, 9000)}, link.remote + 8}.post(link.qp);
        Request{IBV_WR_SEND, {link.local.sge(0, 16)}}.post(link.qp);
        for (int i = 0; i < 3; ++i) link.expect_completion();
      },
      [&](Link& link) {
        receive(link.qp, {null_sge(link, 8), link.local.sge(0, 8)});
        link.expect_completion();
        const Bytes sent = pattern(1, 16);
        EXPECT_EQ(link.local.copy(0, 8), Bytes(sent.begin() + 8, sent.end()));
        EXPECT_TRUE(holds(link.local.copy(8, 9000), Bytes(9000)));
      });
}

TEST(Regions, DeviceMemoryIsReachedByAlignedCopiesAndByPeers) {
  with_writer([](Link& link) {
    const uint64_t limit = extended_limits(link).max_dm_size;
    link.require(limit != 0, "device memory");
    ibv_alloc_dm_attr attr{limit, 0, 0};
    ibv_dm* memory = MUST(ibv_alloc_dm(link.context, &attr));
    attr.length = 4;
    EXPECT_EQ(refusal(ibv_alloc_dm(link.context, &attr)), ENOMEM);
    Bytes bytes = pattern(5, 64);
    EXPECT_EQ(ibv_memcpy_to_dm(memory, 2, bytes.data(), 4), EINVAL);
    EXPECT_EQ(ibv_memcpy_from_dm(bytes.data(), memory, 0, 3), EINVAL);
    EXPECT_EQ(ibv_memcpy_to_dm(memory, limit - 4, bytes.data(), 8), EINVAL);
    EXPECT_EQ(refusal(ibv_reg_dm_mr(link.pd, memory, 0, 64, kReadWrite)), EINVAL);
    ibv_mr* mr = MUST(ibv_reg_dm_mr(link.pd, memory, 128, 3 * kPage, kReadWrite | IBV_ACCESS_ZERO_BASED));
    EXPECT_EQ(peer_writes(link, {kPage, mr->rkey}), IBV_WC_SUCCESS);
    MUST(ibv_memcpy_from_dm(bytes.data(), memory, 128 + kPage, 64));
    EXPECT_EQ(bytes, pattern(1, 64));
    EXPECT_EQ(ibv_free_dm(memory), EBUSY);
    MUST(ibv_dereg_mr(mr));
    EXPECT_EQ(ibv_free_dm(memory), 0);
  });
}

TEST(Regions, AMappableDescriptorServesAsADmaBuf) {
  with_writer([](Link& link) {
    if (!link.is_uroce()) skip("hardware needs a real dma-buf");
    const int file = memfd_create("buffer", 0);
    MUST(ftruncate(file, 3 * kPage));
    EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(link.pd, 0, kPage, 0, -1, kReadWrite)), EOPNOTSUPP);
    EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(link.pd, kPage, 3 * kPage, 0, file, kReadWrite)), EINVAL);
    const ibv_mr* mr = MUST(ibv_reg_dmabuf_mr(link.pd, kPage + 16, kPage, 0x5010, file, kReadWrite));
    EXPECT_EQ(peer_writes(link, {0x5020, mr->rkey}), IBV_WC_SUCCESS);
    Bytes bytes(64);
    EXPECT_EQ(pread(file, bytes.data(), 64, kPage + 32), 64);
    EXPECT_EQ(bytes, pattern(1, 64));
  });
}

TEST(Regions, ImportedOnesOutliveTheFirstContext) {
  run_sides({[](Side& side) {
               const Buffer buffer = side.buffer(kPage);
               ibv_context* imported = ibv_import_device(dup(side.context->cmd_fd));
               side.require(imported != nullptr, "importing");
               EXPECT_EQ(refusal(ibv_import_pd(imported, 0xffff)), ENOENT);
               ibv_pd* pd = MUST(ibv_import_pd(imported, side.pd->handle));
               ibv_mr* mr = MUST(ibv_import_mr(pd, buffer.mr->handle));
               EXPECT_EQ(std::tuple(mr->rkey, mr->length, mr->addr), std::tuple(buffer.mr->rkey, kPage, nullptr));
               MUST(ibv_close_device(side.context));
               side.context = imported, side.pd = pd, side.cq = side.new_cq();
               side.connected_qp();
               side.swap(Remote{buffer.address(), mr->rkey});
               side.meet();
               EXPECT_EQ(buffer.copy(0, 64), pattern(1, 64));
               EXPECT_EQ(ibv_dereg_mr(mr), 0);
               ibv_unimport_pd(pd);
             },
             [](Side& side) {
               ibv_qp* qp = side.connected_qp();
               const Buffer data = side.buffer(64);
               data.put(0, pattern(1, 64));
               Request{IBV_WR_RDMA_WRITE, {data.sge(0, 64)}, side.swap(Remote{})}.post(qp);
               side.expect_completion();
               side.meet();
             }});
}

}  // namespace
}  // namespace uroce::test
