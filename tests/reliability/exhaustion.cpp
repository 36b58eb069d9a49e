// Hosts that run out of things.
#include <sys/mman.h>
#include <sys/resource.h>

#include "reliability/common.h"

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
  auto& enough = *static_cast<bool*>(mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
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

std::function<void()> limit(int resource, rlim_t value) {
  rlimit before{};
  getrlimit(resource, &before);
  const rlimit during{value, before.rlim_max};
  MUST(setrlimit(resource, &during));
  return [resource, before] { setrlimit(resource, &before); };
}

TEST(Exhaustion, OfDescriptorsFailsCleanlyAndPasses) {
  expect_clean_failures([](int allowed) { return limit(RLIMIT_NOFILE, dup(0) + 1 + allowed); }, {EMFILE});
}

TEST(Exhaustion, OfAddressSpaceFailsCleanlyAndPasses) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer would run out first";
  expect_clean_failures(
      [](int allowed) {
        rlim_t pages = 0;
        std::ifstream{"/proc/self/statm"} >> pages;
        // Closely around the 4 GiB of queues.
        return limit(RLIMIT_AS,
                     pages * kPage + (allowed == 0 ? 1 << 20 : (rlim_t{1} << 32) + (rlim_t{allowed - 1U} << 19)));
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

}  // namespace
}  // namespace uroce::test
