// What a program may write into its rings by mistake.
#include <random>

#include "efa/endpoint.h"

namespace uroce::test {
namespace {

using abi::efa::ReceiveDescriptor;
using abi::efa::SendDescriptor;

TEST(Rings, AMalformedSendIsExplainedByItsField) {
  struct Mistake {
    size_t offset;
    uint8_t flipped;
    uint32_t vendor_err;
    const char* rule;
    const char* words;
  };
  for (const Mistake& mistake : std::to_array<Mistake>({
           {offsetof(SendDescriptor, ctrl2), SendDescriptor::kPhase, 2, "ring-entry", "its PHASE is 1"},
           {offsetof(SendDescriptor, ctrl2), SendDescriptor::kLast, 2, "ring-entry", "FIRST and LAST"},
           {offsetof(SendDescriptor, ctrl1), SendDescriptor::kIsMeta, 2, "ring-entry", "META_DESC"},
           {offsetof(SendDescriptor, ctrl2), SendDescriptor::kCompletionWanted, 2, "send-unsignalled", "request 7"},
           {offsetof(SendDescriptor, ctrl1), 0x08, 3, "send-opcode", "no operation of EFA's"},
           {offsetof(SendDescriptor, ah), 0x40, 4, "send-ah", "efadv_query_ah"},
           {offsetof(SendDescriptor, length), 0x02, 6, "send-sge-limit", "room for 1 SGEs"},
           {sizeof(SendDescriptor), 0x01, 6, "send-length", "remote_mem.length is 9"},
       })) {
    SCOPED_TRACE(mistake.words);
    run_endpoints(
        {Path::kRings},
        [&](Endpoint& end) {
          Bytes entry = end.entry_for({IBV_WR_RDMA_WRITE, {end.local.sge(0, 8)}, end.remote, 7});
          entry[mistake.offset] ^= mistake.flipped;
          end.write_entry(entry);
          EXPECT_EQ(end.expect_next(mistake.vendor_err).id, 7);
          expect_said(mistake.rule,
                      {mistake.words, "in the send ring of QP", "in the ring that was asked for at uroce::test::"});
        },
        idle);
  }
}

TEST(Rings, ADoorbellOrReceiveThatMakesNoSenseFailsTheQp) {
  const auto write_receives = [](Endpoint& end, uint32_t count, uint32_t flags) {
    std::fill_n(reinterpret_cast<ReceiveDescriptor*>(end.receive_ring.buffer), count,
                ReceiveDescriptor{.key_and_flags = flags});
    std::atomic_ref{* end.receive_ring.doorbell} = count;
  };
  const std::map<std::string, EndpointBody> mistakes{
      {"65 past the last entry taken", [](Endpoint& end) { std::atomic_ref{* end.send_ring.doorbell} = 65; }},
      {"lacks FIRST", [&](Endpoint& end) { write_receives(end, 1, ReceiveDescriptor::kLast); }},
      {"has LAST", [&](Endpoint& end) { write_receives(end, 3, ReceiveDescriptor::kFirst); }}};
  for (const auto& mistake : mistakes) {
    run_endpoints(
        {Path::kRings},
        [&](Endpoint& end) {
          mistake.second(end);
          end.expect_event(IBV_EVENT_QP_FATAL);
          EXPECT_THAT(explanations(), testing::HasSubstr(mistake.first));
          if (mistake.first != "has LAST") end.expect_explained("ring-entry");
        },
        idle);
  }
}

TEST(Rings, GarbageTouchesNothingOutsideItsKeys) {
  static constexpr size_t kGranted = 4096;
  run_endpoints(
      {Path::kRings},
      [](Endpoint& end) {
        std::mt19937 random{1};
        const Buffer granted = end.registered(end.local.bytes.first(kGranted), kReadWrite);
        MUST(ibv_dereg_mr(end.local.mr));
        const Bytes before = end.local.copy(kGranted, kPage);
        const auto target = end.hear<Remote>();
        for (int round = 0; round < 300; ++round) {
          Bytes entry = end.entry_for(
              {round % 2 == 0 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, {granted.sge(0, kGranted)}, target});
          for (uint32_t flips = 1 + random() % 3; flips > 0; --flips)
            entry[random() % entry.size()] ^= 1 << random() % 8;
          entry[offsetof(SendDescriptor, ctrl1)] &= ~SendDescriptor::kHasImmediate;
          if ((entry[offsetof(SendDescriptor, ctrl1)] & SendDescriptor::kOpcode) == 0)
            continue;  // It would wait for a receive.
          end.write_entry(entry);
          end.next();
          if (state_of_efa(end.qp) != IBV_QPS_RTS) MUST(move_to(end.qp, IBV_QPS_RTS));
        }
        EXPECT_EQ(end.local.copy(kGranted, kPage), before);
        end.meet();
      },
      [](Endpoint& end) {
        MUST(ibv_dereg_mr(end.local.mr));
        const Bytes before = end.local.copy(kGranted, kPage);
        end.tell(end.registered(end.local.bytes.first(kGranted), kReadWrite).remote());
        end.meet();
        EXPECT_EQ(end.local.copy(kGranted, kPage), before);
      });
}

TEST(Rings, VerbsGoOnWorkingBesideThem) {
  run_endpoints(
      {Path::kRings},
      [](Endpoint& end) {
        constexpr uint64_t kWideId = 0x1234'5678'9abc;
        Request{IBV_WR_SEND, {end.local.sge(0, 8)}}.id(kWideId).to(end.ah, end.peer.qpn).post(end.qp);
        EXPECT_EQ(next_completion(ibv_cq_ex_to_cq(end.completions)).wr_id, kWideId);
        MUST(ibv_destroy_qp(end.qp));
        MUST(ibv_destroy_cq(ibv_cq_ex_to_cq(end.completions)));
      },
      [](Endpoint& end) {
        receive(end.qp, {end.local.sge(0, 8)}, 3);
        EXPECT_EQ(end.expect_next().id, 3);
      });
}

}  // namespace
}  // namespace uroce::test
