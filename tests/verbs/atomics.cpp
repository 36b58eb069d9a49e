// Compare-and-swap and fetch-and-add.
#include <sys/mman.h>

#include <set>

#include "support/habits.h"

namespace uroce::test {
namespace {

// In a buffer's first, partial page, and in a whole one.
constexpr std::array<size_t, 2> kOffsets{8, 2 * kPage};

TEST(Atomics, ReturnTheOldValueAndSwapOnlyOnAMatch) {
  run_link(
      {},
      [](Link& link) {
        link.meet();
        const auto run = [&](ibv_wr_opcode opcode, size_t offset, uint64_t operand, uint64_t swap) {
          Request{opcode, {link.local.sge(0, 8)}, link.remote + offset}.operands(operand, swap).post(link.qp);
          const ibv_wc wc = link.expect_completion();
          EXPECT_EQ(wc.opcode, opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
          EXPECT_EQ(wc.byte_len, 8U);
          return link.local.word(0).load();
        };
        for (const size_t offset : kOffsets) {
          EXPECT_EQ(run(IBV_WR_ATOMIC_FETCH_AND_ADD, offset, 3, 0), UINT64_MAX);
          EXPECT_EQ(run(IBV_WR_ATOMIC_CMP_AND_SWP, offset, 1, 77), 2U);
          EXPECT_EQ(run(IBV_WR_ATOMIC_CMP_AND_SWP, offset, 2, 0x0102'0304'0506'0708), 2U);
        }
        link.meet();
      },
      [](Link& link) {
        for (const size_t offset : kOffsets) link.local.word(offset) = UINT64_MAX;
        link.meet();
        link.meet();
        for (const size_t offset : kOffsets) EXPECT_EQ(link.local.word(offset), 0x0102'0304'0506'0708U);
      });
}

// The word is at the edge of one region and in the middle of another.
TEST(Atomics, FromManyProcessesAndThroughOverlappingRegionsLoseNothing) {
  constexpr uint64_t kEach = 1500;
  const auto adder = [&](Side& side) {
    ibv_qp* qp = side.connected_qp();
    const Buffer result = side.buffer(8);
    const auto counter = side.hear<Remote>();
    uint64_t sum = 0;
    for (uint64_t i = 0; i < kEach; ++i) {
      Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {result.sge(0, 8)}, counter}.operands(1).post(qp);
      side.expect_completion();
      sum += result.word(0);
    }
    side.tell(sum);
  };
  run_sides({[&](Side& side) {
               const auto pages = map_pages(3 * kPage);
               const Buffer narrow = side.registered(pages.subspan(kPage + 64, 8));
               const Buffer wide = side.registered(pages);
               for (size_t line = 0; line < 3; ++line) side.connected_qp({}, line);
               for (size_t line = 0; line < 3; ++line)
                 side.tell(line == 0 ? narrow.remote() : wide.remote() + (kPage + 64), line);
               const uint64_t sum = side.hear<uint64_t>(0) + side.hear<uint64_t>(1) + side.hear<uint64_t>(2);
               EXPECT_EQ(narrow.word(0), 3 * kEach);
               EXPECT_EQ(sum, 3 * kEach * (3 * kEach - 1) / 2);
             },
             adder, adder, adder});
}

// `spoil` runs at the responder, once an atomic on that word has succeeded, and gives the target of the next.
void expect_refusal_to_fail_the_responder(const std::function<Remote(const Side&, const Buffer& word)>& spoil,
                                          unsigned access = kAllRights) {
  for (const Memory memory : {Memory::kPartOfAPage, Memory::kPrivate, Memory::kMemfd}) {
    SCOPED_TRACE(testing::PrintToString(memory));
    run_link(
        {},
        [](Link& link) {
          for (const ibv_wc_status status : {IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR}) {
            Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {link.local.sge(0, 8)}, link.hear<Remote>()}.post(link.qp);
            link.expect_completion(status);
            link.meet();
          }
        },
        [&](Link& link) {
          if ((access & IBV_ACCESS_ON_DEMAND) != 0 && !link.is_uroce()) skip("few devices have atomics on demand");
          const Buffer word = link.registered(allocate(memory, kPage / 2), access);
          receive(link.qp, {}, 1);
          link.tell(word.remote());
          link.meet();
          link.tell(spoil(link, word));
          link.meet();
          EXPECT_EQ(link.expect_event(IBV_EVENT_QP_ACCESS_ERR).element.qp, link.qp);
          link.expect_completion(IBV_WC_WR_FLUSH_ERR, 1);
          EXPECT_EQ(state_of(link.qp), IBV_QPS_ERR);
        });
  }
}

TEST(RefusedAtomics, FailTheResponderForARevokedKey) {
  expect_refusal_to_fail_the_responder([](const Side&, const Buffer& word) {
    const Remote remote = word.remote();
    MUST(ibv_dereg_mr(word.mr));
    return remote;
  });
}

TEST(RefusedAtomics, FailTheResponderForAMissingRight) {
  expect_refusal_to_fail_the_responder(
      [](const Side& side, const Buffer& word) { return side.registered(word.bytes, kReadWrite).remote(); });
}

TEST(RefusedAtomics, FailTheResponderPastTheEndOfTheRegion) {
  expect_refusal_to_fail_the_responder(
      [](const Side&, const Buffer& word) { return word.remote() + word.bytes.size(); });
}

// An on-demand region pins nothing, so a card refuses this too.
TEST(RefusedAtomics, FailTheResponderWhereNothingIsMapped) {
  expect_refusal_to_fail_the_responder(
      [](const Side&, const Buffer& word) {
        MUST(munmap(word.bytes.data() - word.address() % kPage, kPage));
        return word.remote();
      },
      kAllRights | IBV_ACCESS_ON_DEMAND);
}

TEST(Atomics, FollowTheCapability) {
  run_configured(
      {{"UROCE_SET", "atomics=false"}}, {[](Side& side) {
        EXPECT_EQ(side.limits.atomic_cap, IBV_ATOMIC_NONE);
        ibv_qp* qp = side.new_qp();
        ibv_qp_attr attr{.qp_state = IBV_QPS_INIT, .qp_access_flags = kAllRights, .port_num = 1};
        EXPECT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
                  EINVAL);
        side.expect_explained("qp-atomic-right");
        side.connect(qp, side.address_of(qp), {.rights = kReadWrite});
        const Buffer buffer = side.buffer(16);
        EXPECT_EQ(Request(IBV_WR_ATOMIC_FETCH_AND_ADD, {buffer.sge(0, 8)}, buffer.remote()).try_post(qp), EINVAL);
        side.expect_explained("send-opcode", "atomic_cap is NONE");
      }});
}

TEST(Atomics, TheRightMayBeAskedForInVainWhereTheProfileSaysSo) {
  run_configured({{"UROCE_SET", "atomics=false,atomic_right_needs_atomics=false"}}, {[](Side& side) {
                   ibv_qp* qp = side.new_qp();
                   side.to_init(qp, {.rights = kAllRights});
                   EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
                 }});
}

}  // namespace
}  // namespace uroce::test
