// Moving pages must never change what the program sees.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <filesystem>
#include <thread>

#include "host/maps.h"
#include "support/side.h"

namespace uroce::test {
namespace {

constexpr size_t kSize = 64 * kPage;

void with_memory(const char* choice, const std::vector<SideBody>& bodies) {
  run_configured({{"UROCE_MEMORY", choice}}, bodies);
}

Buffer moved_buffer(const Side& side, size_t size = kSize) {
  const auto pages = map_pages(size);
  std::ranges::copy(pattern(1, size), pages.begin());
  const Buffer buffer = side.registered(pages);
  if (!is_moved(pages.data())) throw std::runtime_error("the pages did not move");
  return buffer;
}

void map_over(std::span<uint8_t> pages) {
  ASSERT_NE(mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
}

uint64_t arena_bytes() {
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    struct stat status {};
    std::error_code gone;
    if (read_symlink(entry, gone).string().starts_with("/memfd:uroce-pages") &&
        stat(entry.path().c_str(), &status) == 0)
      return status.st_blocks * 512;
  }
  throw std::runtime_error("there is no arena");
}

TEST(Pages, OnlyWholeOnesMoveAndTheyMoveBack) {
  with_memory("share", {[](Side& side) {
                const auto pages = map_pages(kSize);
                std::ranges::copy(pattern(1, kSize), pages.begin());
                const Buffer outer = side.registered(pages.subspan(1, kSize - 2));
                const Buffer inner = side.registered(pages.subspan(2 * kPage, kPage));
                EXPECT_THAT((std::array{is_moved(pages.data()), is_moved(&pages[kPage]),
                                        is_moved(&pages[kSize - kPage - 1]), is_moved(&pages.back())}),
                            testing::ElementsAre(false, true, true, false));
                MUST(mprotect(&pages[4 * kPage], kPage, PROT_READ));
                MUST(ibv_dereg_mr(outer.mr));
                EXPECT_TRUE(is_moved(inner.bytes.data()));
                MUST(ibv_dereg_mr(inner.mr));
                EXPECT_FALSE(is_moved(inner.bytes.data()));
                EXPECT_TRUE(holds(pages, pattern(1, kSize)));
                EXPECT_EQ(arena_bytes(), 0U);
                EXPECT_EQ(refusal(ibv_reg_mr(side.pd, &pages[4 * kPage], kPage, kAllRights)),
                          EFAULT);  // Still read-only.
              }});
}

TEST(Pages, NeverMoveUnlessAsked) {
  for (const char* choice : {"auto", "copy"})
    with_memory(choice, {[](Side& side) { EXPECT_FALSE(is_moved(side.registered(map_pages(kSize)).bytes.data())); }});
}

TEST(Pages, UnmappedBeforeTheirDeregistrationLeaveTheirAddressUsable) {
  with_memory("share", {[](Side& side) {
                const Buffer source = moved_buffer(side);
                ibv_qp* qp = side.new_qp();
                side.connect(qp, side.address_of(qp));
                const auto pages = map_pages(kSize);
                for (int round = 0; round < 2; ++round) {
                  const Buffer target = side.registered(pages);
                  ASSERT_TRUE(is_moved(pages.data()));
                  Request{IBV_WR_RDMA_WRITE, {source.sge(0, kSize)}, target.remote()}.post(qp);
                  side.expect_completion();
                  EXPECT_TRUE(holds(pages, pattern(1, kSize)));
                  map_over(pages);
                  MUST(ibv_dereg_mr(target.mr));
                }
              }});
}

TEST(Pages, OfFilesStacksAndOnDemandRegionsNeverMove) {
  with_memory(
      "share", {[](Side& side) {
        const int file = fileno(MUST(std::tmpfile()));
        MUST(ftruncate(file, kSize));
        for (const int flags : {MAP_PRIVATE, MAP_SHARED}) {
          auto* pages = static_cast<uint8_t*>(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, flags, file, 0));
          EXPECT_FALSE(is_moved(side.registered({pages, kSize}).bytes.data()));
        }
        EXPECT_FALSE(is_moved(side.registered(map_pages(kSize), kAllRights | IBV_ACCESS_ON_DEMAND).bytes.data()));
        const auto from_another_thread = [&](std::span<uint8_t> stack) {
          std::jthread{[&] { EXPECT_FALSE(is_moved(&side.registered(stack).bytes[2 * kPage])); }};
        };
        const auto try_own_stack = [&] {
          std::array<uint8_t, 4 * kPage> stack{};
          EXPECT_FALSE(is_moved(&side.registered(stack).bytes[2 * kPage]));
          from_another_thread(stack);
        };
        try_own_stack();
        std::jthread{try_own_stack};
      }});
}

// A thread counts in every page while the region is registered and deregistered.
void expect_no_lost_stores(Side& side, bool moves) {
  constexpr size_t kLarge = 16 << 20;
  const Buffer counters{map_pages(kLarge), nullptr};
  std::atomic<uint64_t> rounds = 0;
  std::jthread counter{[&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++rounds) {
      for (size_t offset = 0; offset < kLarge; offset += kPage) ++counters.word(offset);
    }
  }};
  ASSERT_TRUE(eventually([&] { return rounds > 2; }));
  const Buffer buffer = side.registered(counters.bytes);
  EXPECT_EQ(is_moved(&buffer.bytes.back()), moves);
  MUST(ibv_dereg_mr(buffer.mr));
  counter = {};
  for (size_t offset = 0; offset < kLarge; offset += kPage) ASSERT_EQ(counters.word(offset), rounds);
}

TEST(Pages, StayPutWhileOtherThreadsExist) {
  with_memory("auto", {[](Side& side) { expect_no_lost_stores(side, false); }});
}

TEST(Pages, MoveUnderWriteProtectionWithMemoryShare) {
  with_memory("share", {[](Side& side) {
                const auto faults = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
                uffdio_api api{UFFD_API, 0, 0};
                if (ioctl(faults, UFFDIO_API, &api) != 0 || (api.features & UFFD_FEATURE_PAGEFAULT_FLAG_WP) == 0)
                  skip("this machine forbids userfaultfd, or its kernel cannot protect pages with it");
                expect_no_lost_stores(side, true);
              }});
}

TEST(Pages, ThatCouldNotMoveBackAreFreedOnceUnmapped) {
  with_memory("share", {[](Side& side) {
                const Buffer buffer = moved_buffer(side);
                std::jthread{[&] {
                  MUST(ibv_dereg_mr(buffer.mr));
                  EXPECT_TRUE(is_moved(buffer.bytes.data()));
                  EXPECT_TRUE(holds(buffer.bytes, pattern(1, kSize)));
                  MUST(munmap(buffer.bytes.data(), kSize));
                  MUST(ibv_dereg_mr(side.buffer(8).mr));
                  EXPECT_EQ(arena_bytes(), 0U);
                }};
              }});
}

TEST(Pages, LoseNoWriteOfAPeerToAnOverlappingRegion) {
  constexpr size_t kWords = 20'000;
  constexpr size_t kBytes = kWords * 8;
  with_memory("share", {[&](Side& side) {
                          const Link link = link_up(side, {}, 1, kBytes);
                          const auto target = link.hear<Remote>();
                          for (size_t offset = 0; offset < kBytes; offset += 8) {
                            Request{IBV_WR_RDMA_WRITE, {link.local.sge(offset, 8)}, target + offset}.post(link.qp);
                            link.expect_completion();
                          }
                          link.meet();
                        },
                        [&](Side& side) {
                          const Link link = link_up(side, {}, 2, 8);
                          const Buffer target = link.registered(map_pages(kBytes), kAllRights | IBV_ACCESS_ON_DEMAND);
                          link.tell(target.remote());
                          int moves = 0;
                          ASSERT_TRUE(eventually([&] { return target.word(0) != 0; }));
                          for (int i = 0; i < 20; ++i) {
                            const Buffer overlapping = link.registered(target.bytes);
                            moves += is_moved(target.bytes.data()) ? 1 : 0;
                            MUST(ibv_dereg_mr(overlapping.mr));
                          }
                          EXPECT_GT(moves, 0);
                          link.meet();
                          EXPECT_TRUE(holds(target.bytes, pattern(1, kBytes)));
                        }});
}

TEST(Pages, AreCopiedForTheChildOfAFork) {
  constexpr size_t kLarge = 8 << 20;
  with_memory("share", {[&](Side& side) {
                          const Link link = link_up(side, {}, 1);
                          const Buffer buffer = moved_buffer(side, kLarge);
                          const pid_t child = fork();
                          if (child == 0) {
                            EXPECT_TRUE(holds(buffer.bytes, pattern(1, kLarge)));
                            buffer.put(0, Bytes(kLarge, 0xcc));
                            EXPECT_EQ(Request{IBV_WR_SEND}.try_post(link.qp), EINVAL);
                            EXPECT_EQ(ibv_dereg_mr(buffer.mr), ENOENT);
                            const Side afresh{static_cast<const Lines&>(side)};
                            ibv_qp* qp = afresh.new_qp();
                            afresh.connect(qp, afresh.address_of(qp));
                            Request{IBV_WR_RDMA_WRITE}.post(qp);
                            afresh.expect_completion();
                            _exit(testing::Test::HasFailure() ? 1 : 0);
                          }
                          buffer.bytes.back() ^= 0xff;  // The child must not see this, although it comes at once.
                          int status = -1;
                          waitpid(child, &status, 0);
                          EXPECT_EQ(status, 0);
                          EXPECT_EQ(std::system("true"), 0);
                          buffer.bytes.back() ^= 0xff;
                          EXPECT_TRUE(holds(buffer.bytes, pattern(1, kLarge)));
                          link.swap(buffer.remote());
                          link.meet();
                          EXPECT_EQ(buffer.copy(0, 64), pattern(2, 64));
                        },
                        [](Side& side) {
                          const Link link = link_up(side, {}, 2);
                          Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 64)}, link.swap(Remote{})}.post(link.qp);
                          link.expect_completion();
                          link.meet();
                        }});
}

TEST(Pages, ObeyMadvise) {
  with_memory("share", {[](Side& side) {
                const Buffer buffer = moved_buffer(side);
                EXPECT_EQ(madvise(&buffer.bytes[kPage], kPage, MADV_DONTNEED), 0);
                EXPECT_EQ(madvise(&buffer.bytes[kSize - kPage], kPage, MADV_FREE), 0);
                MUST(ibv_dereg_mr(buffer.mr));
                Bytes expected = pattern(1, kSize - kPage);
                std::fill_n(&expected[kPage], kPage, 0);
                EXPECT_TRUE(holds(buffer.bytes.first(kSize - kPage), expected));
              }});
}

// Registration caches round outward to whole pages, which takes in all of glibc's block.
TEST(Pages, SurviveRealloc) {
  if (is_sanitized()) GTEST_SKIP() << "it is about glibc's allocator";
  with_memory("share", {[](Side& side) {
                for (const size_t size : {size_t{1} << 20, size_t{33} << 20}) {
                  mallopt(M_MMAP_THRESHOLD, 128 << 10);
                  auto* block = static_cast<uint8_t*>(std::malloc(size));
                  std::ranges::copy(pattern(1, size), block);
                  const Buffer buffer = side.registered({block - 16, size + kPage});
                  EXPECT_TRUE(size > 1 << 20 || is_moved(block - 16));
                  auto* grown = static_cast<uint8_t*>(std::realloc(block, 4 * size));
                  std::fill_n(grown + size, 3 * size, 1);
                  EXPECT_FALSE(is_moved(grown));
                  MUST(ibv_dereg_mr(buffer.mr));
                  EXPECT_TRUE(holds({grown, size}, pattern(1, size)));
                  std::free(grown);
                }
              }});
}

TEST(Pages, SurviveBeingCarriedOffByMremap) {
  with_memory("share", {[](Side& side) {
                const Buffer buffer = moved_buffer(side);
                const auto elsewhere = map_pages(kPage);
                ASSERT_EQ(mremap(&buffer.bytes[kPage], kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data()),
                          elsewhere.data());
                MUST(ibv_dereg_mr(buffer.mr));
                const Bytes original = pattern(1, 2 * kPage);
                EXPECT_TRUE(holds(elsewhere, {original.begin() + kPage, original.end()}));
                EXPECT_FALSE(is_moved(elsewhere.data()));
              }});
}

// As with pinned pages, the old key goes on reaching the old pages.
TEST(Pages, MappedOverARegionAreNeverTouched) {
  with_memory("share", {[](Side& side) {
                          const Link link = link_up(side, {}, 1);
                          const Buffer old = moved_buffer(side);
                          map_over(old.bytes);
                          old.put(0, pattern(5, kSize));
                          const Buffer fresh = side.registered(old.bytes);
                          EXPECT_TRUE(is_moved(fresh.bytes.data()));
                          link.swap(std::array{old.remote(), fresh.remote() + kPage});
                          link.meet();
                          MUST(ibv_dereg_mr(old.mr));
                          map_over(fresh.bytes.last(kPage));
                          fresh.bytes.back() = 9;
                          MUST(ibv_dereg_mr(fresh.mr));
                          EXPECT_EQ(fresh.copy(0, 64), pattern(5, 64));
                          EXPECT_EQ(fresh.copy(kPage, 64), pattern(2, 64));
                          EXPECT_EQ(fresh.bytes.back(), 9);
                        },
                        [](Side& side) {
                          const Link link = link_up(side, {}, 2);
                          for (const Remote target : link.swap(std::array<Remote, 2>{})) {
                            Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 64)}, target}.post(link.qp);
                            link.expect_completion();
                          }
                          link.meet();
                        }});
}

TEST(Pages, ThatWereNeverTouchedStayHoles) {
  with_memory("share", {[](Side& side) {
                const auto pages = map_pages(size_t{8} << 30);
                pages[pages.size() / 2] = 7;
                const long before = status_field("VmRSS:");
                const Buffer buffer = side.registered(pages);
                EXPECT_TRUE(is_moved(&pages.back()));
                EXPECT_EQ(arena_bytes(), kPage);
                MUST(ibv_dereg_mr(buffer.mr));
                EXPECT_LT(status_field("VmRSS:") - before, 4096);
                EXPECT_EQ(pages[pages.size() / 2], 7);
              }});
}

TEST(Pages, DoNotDoubleTheResidentSizeWhileMoving) {
  constexpr size_t kLarge = 128 << 20;
  with_memory("share", {[&](Side& side) {
                const auto pages = map_pages(kLarge);
                std::ranges::fill(pages, 1);
                const Buffer buffer = side.registered(pages);
                EXPECT_EQ(std::ranges::count(pages, 1), kLarge);
                MUST(ibv_dereg_mr(buffer.mr));
                EXPECT_LT(status_field("VmHWM:") << 10, kLarge * 5 / 4);
              }});
}

TEST(Pages, StopMovingForAProgramThatRegistersPerRequest) {
  with_memory("share", {[](Side& side) {
                const auto pages = map_pages(kSize);
                std::ranges::fill(pages, 1);
                int moves = 0;
                for (int i = 0; i < 1000; ++i) {
                  const Buffer buffer = side.registered(pages);
                  moves += arena_bytes() != 0 ? 1 : 0;
                  MUST(ibv_dereg_mr(buffer.mr));
                }
                EXPECT_LT(moves, 250);
              }});
}

}  // namespace
}  // namespace uroce::test
