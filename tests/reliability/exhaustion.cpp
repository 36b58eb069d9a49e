// Hosts that run out of things.
#include <sys/mman.h>
#include <sys/resource.h>

#include "reliability/transfers.h"

namespace uroce::test {
namespace {

// From opening the device to a completion. Gives the error of the call that failed.
int try_everything(const Lines& lines, std::span<uint8_t> memory) try {
  const Side side{lines};
  MUST(ibv_create_comp_channel(side.context));
  const Buffer buffer = side.registered(memory);
  ibv_qp* qp = side.new_qp();
  side.connect(qp, side.address_of(qp));
  Request{IBV_WR_RDMA_READ, {buffer.sge(0, kPage)}, buffer.remote() + kPage}.post(qp);
  side.expect_completion();
  return 0;
} catch (const std::system_error& error) {
  return error.code().value();
} catch (const std::bad_alloc&) {
  return ENOMEM;
}

// Allows a little more in each new process, until that is enough. `ration` returns what ends the shortage.
void expect_clean_failures(const std::function<std::function<void()>(int)>& ration, const std::vector<int>& errors) {
  auto& enough = shared_with_children<bool>();
  int allowed = 0;
  for (; !enough && allowed < 200 && !testing::Test::HasFailure() && !testing::Test::IsSkipped(); ++allowed) {
    SCOPED_TRACE(allowed);
    run_processes({[&](const Lines& lines) {
      const auto memory = map_pages(4 * kPage);
      const auto relieve = ration(allowed);
      const int error = try_everything(lines, memory);
      relieve();
      enough = error == 0;
      if (!enough) {
        EXPECT_THAT(errors, testing::Contains(error));
      }
      EXPECT_EQ(try_everything(lines, memory), 0);
    }});
  }
  if (testing::Test::IsSkipped()) return;
  EXPECT_TRUE(enough);
  EXPECT_GT(allowed, 2);
}

Undo leave_address_space(rlim_t spare) {
  rlim_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages;
  return lower_limit(RLIMIT_AS, pages * kPage + spare);
}

TEST(Exhaustion, OfDescriptorsFailsCleanlyAndPasses) { expect_clean_failures(leave_descriptors, {EMFILE}); }

TEST(Exhaustion, OfAddressSpaceFailsCleanlyAndPasses) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer would run out first";
  expect_clean_failures(
      [](int allowed) {
        // In small steps at first, and then in great ones.
        constexpr int kSmallSteps = 48;
        return leave_address_space(allowed < kSmallSteps ? rlim_t{allowed + 1U} << 18
                                                         : rlim_t{16} << 20 << (allowed - kSmallSteps));
      },
      {ENOMEM, EAGAIN});
}

TEST(Exhaustion, OfMappingsFailsCleanlyAndPasses) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer would run out first";
  expect_clean_failures(
      [](int allowed) {
        size_t most = 0;
        std::ifstream{"/proc/sys/vm/max_map_count"} >> most;
        if (most > 70'000) skip("vm.max_map_count is too high to reach quickly");
        const auto pages = map_pages(2 * most * kPage);
        size_t split = 0;
        while (mprotect(&pages[(2 * split + 1) * kPage], kPage, PROT_NONE) == 0) ++split;
        munmap(pages.data(), allowed * kPage);
        return [pages] { munmap(pages.data(), pages.size()); };
      },
      {ENOMEM, EAGAIN});
}

// A card's connection costs no descriptor. Ours may, if ibv_modify_qp then says so.
void connect_with_spare_descriptors(int spare, Memory memory) {
  SCOPED_TRACE(testing::PrintToString(std::pair{spare, memory}));
  run_sides({[&](Side& side) {
               Link link{side, side.new_qp(), side.registered(allocate(memory, kTransferBytes))};
               link.peer = side.swap(side.address_of(link.qp));
               const Undo relieve = leave_descriptors(spare);
               side.meet();
               try {
                 side.connect(link.qp, link.peer);
               } catch (const std::system_error& error) {
                 EXPECT_EQ(error.code().value(), EMFILE);
                 relieve();
                 MUST(move_to(link.qp, IBV_QPS_RESET));
                 side.connect(link.qp, link.peer);
               }
               link.remote = side.swap(link.local.remote());
               serve_transfers(link), make_transfers(link);
               relieve();
             },
             [&](Side& side) {
               Link link{side, side.new_qp(), side.registered(allocate(memory, kTransferBytes))};
               link.peer = side.swap(side.address_of(link.qp));
               side.meet();
               side.connect(link.qp, link.peer);
               link.remote = side.swap(link.local.remote());
               expect_transfers_both_ways(link);
             }});
}

TEST(Exhaustion, OfDescriptorsFailsAConnectionAtOnceOrNever) {
  for (const Memory memory : {Memory::kPrivate, Memory::kMemfd}) {
    for (const int spare : {0, 1, 2, 3, 5}) {
      if (!testing::Test::HasFailure()) connect_with_spare_descriptors(spare, memory);
    }
  }
}

TEST(Exhaustion, OfDescriptorsSparesAConnectionThatIsMadeButUnused) {
  for (const Memory memory : {Memory::kPrivate, Memory::kMemfd}) {
    const auto end = [&](void (*transfer)(const Link&)) {
      return [&memory, transfer](Side& side) {
        const Link link = link_over(side, memory);
        const Undo relieve = leave_descriptors(0);
        transfer(link);
        relieve();
      };
    };
    run_sides({end(expect_transfers_both_ways), end(answer_transfers_both_ways)});
  }
}

TEST(Exhaustion, OfDescriptorsFailsOnlyTheCallsThatNeedOne) {
  alone([](Side& side) {
    const auto shared = allocate(Memory::kMemfd, kPage);
    const Undo relieve = leave_descriptors(0);
    const std::array errors{refusal(ibv_create_comp_channel(side.context)),
                            refusal(ibv_open_device(side.context->device)),
                            refusal(ibv_reg_mr(side.pd, map_pages(kPage).data(), kPage, kAllRights)),
                            refusal(ibv_reg_mr(side.pd, shared.data(), kPage, kAllRights)),
                            refusal(ibv_create_cq(side.context, 100'000, nullptr, nullptr, 0))};
    relieve();
    const auto perhaps = testing::AnyOf(0, EMFILE);
    EXPECT_THAT(errors, testing::ElementsAre(EMFILE, EMFILE, perhaps, perhaps, perhaps));
    EXPECT_EQ(try_everything(side, map_pages(4 * kPage)), 0);
  });
}

// Batch systems set such limits. They are far above what these processes use.
void expect_working_under(const std::function<Undo()>& restrict) {
  for (const bool before_opening : {true, false}) {
    SCOPED_TRACE(before_opening ? "before opening" : "after opening");
    run_processes({[&](const Lines& lines) {
                     if (before_opening) restrict();
                     const Side side{lines};
                     if (!before_opening) restrict();
                     expect_transfers_both_ways(link_over(side));
                   },
                   be_transfer_peer});
  }
}

TEST(Exhaustion, AGibibyteOfFileSizeIsEnough) {
  expect_working_under([] { return lower_limit(RLIMIT_FSIZE, 1 << 30); });
}

TEST(Exhaustion, AGibibyteOfAddressSpaceIsEnough) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer would run out first";
  expect_working_under([] { return leave_address_space(1 << 30); });
}

// A card needs no file. Ours are in memory, but growing one past the limit would raise SIGXFSZ.
TEST(Exhaustion, OfFileSizeFailsCleanlyAndPasses) {
  for (const rlim_t size : {16 << 10, 1 << 20, 16 << 20}) {
    for (const bool is_open : {false, true}) {
      run_processes({[&](const Lines& lines) {
        const std::optional<Side> earlier = is_open ? std::optional<Side>{lines} : std::nullopt;
        const Undo relieve = lower_limit(RLIMIT_FSIZE, size);
        const int error = try_everything(lines, map_pages(4 * kPage));
        relieve();
        EXPECT_THAT(error, testing::AnyOf(0, EFBIG, ENOMEM));
        EXPECT_EQ(try_everything(lines, map_pages(4 * kPage)), 0);
      }});
    }
  }
}

TEST(Exhaustion, OfLockedMemoryUnderMlockallFailsCleanlyAndPasses) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer ignores mlockall";
  run_processes({[](const Lines& lines) {
    const auto memory = map_pages(4 * kPage);
    if (mlock2(map_pages(1 << 30).data(), 1 << 30, MLOCK_ONFAULT) == 0) skip("locked memory has no limit here");
    if (mlockall(MCL_FUTURE) != 0) skip("no memory may be locked here");
    const int error = try_everything(lines, memory);
    MUST(munlockall());
    EXPECT_THAT(error, testing::AnyOf(0, ENOMEM, EAGAIN));
    EXPECT_EQ(try_everything(lines, memory), 0);
  }});
}

}  // namespace
}  // namespace uroce::test
