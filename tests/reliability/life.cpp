// What programs do to their own process while uroce is in it.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/time.h>

#include <random>
#include <thread>

#include "reliability/common.h"

namespace uroce::test {
namespace {

void expect_working_around(const LinkBody& upheaval) {
  const LinkBody twice = [](Link& link) { expect_working(link), expect_working(link); };
  run_link(
      {}, [&](Link& link) { expect_working(link), upheaval(link), expect_working(link); }, twice);
}

void fork_a_scribbler(Link& link) {
  const Bytes before = link.local.copy(0, kLinkBytes);
  const pid_t child = fork();
  if (child == 0) {
    const bool has_copy = link.local.copy(0, kLinkBytes / 2) == Bytes{before.begin(), before.begin() + kLinkBytes / 2};
    link.local.put(0, Bytes(kLinkBytes, 0xee));
    std::exit(has_copy ? 0 : 1);
  }
  EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(link.local.copy(0, kLinkBytes), before);
}

TEST(Life, ForkLeavesTheParentAlone) { expect_working_around(fork_a_scribbler); }

TEST(Life, ForkLeavesTheParentAloneAfterForkInit) {
  run_processes({[](const Lines& lines) {
                   MUST(ibv_fork_init());
                   Side side{lines};
                   Link link = link_up(side, {}, 1);
                   fork_a_scribbler(link);
                   expect_working(link);
                   side.part();
                 },
                 working_after([] {})});
}

TEST(Life, SystemInheritsNoDescriptorOfOurs) {
  expect_working_around([](Link&) {
    EXPECT_EQ(std::system("! ls -l /proc/$$/fd | grep -E 'uroce-|eventfd|eventpoll|timerfd|/mem$'"), 0);
  });
}

TEST(Life, ExecLooksLikeDeathToAPeer) {
  run_link(
      {},
      [](Link& link) {
        expect_working(link);
        const auto peer = link.hear<pid_t>();
        ASSERT_TRUE(eventually([&] {
          std::string name;
          std::ifstream{"/proc/" + std::to_string(peer) + "/comm"} >> name;
          return name == "sleep";
        }));
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
        link.expect_completion(IBV_WC_RETRY_EXC_ERR);
        kill(peer, SIGKILL);
      },
      [](Link& link) {
        expect_working(link);
        link.tell(getpid());
        execlp("sleep", "sleep", "60", nullptr);
      });
}

TEST(Life, ADaemonOpensTheDeviceAfresh) {
  run_processes({[](const Lines& lines) {
                   const Side before_daemonising{lines};
                   before_daemonising.buffer(kLinkBytes);
                   MUST(daemon(1, 1));
                   alarm(60);
                   Side side{lines};
                   link_and_work(side);
                   side.tell(testing::Test::HasFailure());
                   side.part();
                 },
                 [](const Lines& lines) {
                   Side side{lines};
                   link_and_work(side);
                   EXPECT_FALSE(side.hear<bool>());  // Nobody waits for a daemon.
                 }});
}

// Closes all but the test's own, then fills the free numbers with a file that must stay empty and open.
void expect_survives_closing(const std::function<void(int)>& close_from) {
  run_processes(
      {[&](const Lines& lines) {
         const int first = dup(0);
         for (int fd = first; fd < 64; fd = dup(0)) {  // Above every descriptor of the test.
         }
         Side side{lines};
         const Link link = link_up(side, {}, 1);
         expect_working(link);
         close_from(64);
         EXPECT_EQ(fcntl(64, F_GETFD), -1);
         const int file = memfd_create("bystander", 0);
         std::vector<int> copies(100);
         std::ranges::generate(copies, [&] { return dup(file); });
         expect_working(link);
         const pid_t child = fork();
         if (child == 0)
           _exit(static_cast<int>(std::ranges::count_if(copies, [](int fd) { return fcntl(fd, F_GETFD) != 0; })));
         EXPECT_EQ(status_of(child), 0);
         EXPECT_EQ(lseek(file, 0, SEEK_END), 0);
         side.part();
       },
       [](const Lines& lines) {
         Side side{lines};
         const Link link = link_up(side, {}, 2);
         expect_working(link), expect_working(link);
       }});
}

TEST(Life, ClosingAllDescriptorsHarmsNeitherUsNorTheirSuccessors) {
  expect_survives_closing([](int first) {
    for (int fd = first; fd < 1024; ++fd) close(fd);
  });
  expect_survives_closing([](int first) { MUST(close_range(first, 1023, 0)); });
  expect_survives_closing(closefrom);
}

TEST(Life, ExitWhileThreadsAreInVerbsIsClean) {
  for (int round = 0; round < (is_soaking() ? 200 : 10); ++round) {
    alone([&](Side& side) {
      const auto keep = [](auto work) {
        std::thread{[work] {
          for (;;) work();
        }}.detach();
      };
      const Buffer buffer = side.buffer(kLinkBytes);
      ibv_qp* qp = side.new_qp();
      side.connect(qp, side.address_of(qp));
      keep([&] {
        Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, kPage)}, buffer.remote() + kPage}.post(qp), side.completion();
      });
      keep([&] { ibv_dereg_mr(side.registered(buffer.bytes).mr); });
      keep([&] { ibv_destroy_cq(side.new_cq()); });
      keep([&] {
        ibv_async_event event{};
        ibv_get_async_event(side.context, &event);
      });
      std::this_thread::sleep_for(100us * (1 + round % 20));
      std::exit(0);
    });
  }
}

TEST(Life, DlcloseUnloadsNothing) {
  expect_working_around([](Link&) {
    for (const char* name : {"libibverbs.so.1", "libibverbs.so", "librdmacm.so.1"})
      EXPECT_EQ(dlclose(MUST(dlopen(name, RTLD_NOW))), 0);
  });
}

void interrupt_often() {
  struct sigaction action {};
  action.sa_handler = [](int) {};  // With no SA_RESTART.
  MUST(sigaction(SIGUSR1, &action, nullptr));
  sigevent event{.sigev_signo = SIGUSR1, .sigev_notify = SIGEV_SIGNAL};
  timer_t timer{};
  const itimerspec often{{0, 200'000}, {0, 200'000}};
  MUST(timer_create(CLOCK_MONOTONIC, &event, &timer));
  MUST(timer_settime(timer, 0, &often, nullptr));
}

TEST(Life, SignalsInterruptTheWaitsForEventsAndNothingElse) {
  run_processes({[](const Lines& lines) {
    interrupt_often();
    const Side side{lines};
    ibv_comp_channel* channel = MUST(ibv_create_comp_channel(side.context));
    ibv_async_event event{};
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    EXPECT_EQ(ibv_get_async_event(side.context, &event), -1);
    EXPECT_EQ(errno, EINTR);
    EXPECT_EQ(ibv_get_cq_event(channel, &cq, &context), -1);
    EXPECT_EQ(errno, EINTR);
    for (int round = 0; round < 100; ++round) {
      const Buffer buffer = side.buffer(kLinkBytes);
      ibv_qp* qp = side.new_qp();
      side.connect(qp, side.address_of(qp));
      Request{IBV_WR_RDMA_READ, {buffer.sge(0, kPage)}, buffer.remote() + kPage}.post(qp);
      side.expect_completion();
      MUST(ibv_destroy_qp(qp));
      MUST(ibv_dereg_mr(buffer.mr));
    }
  }});
}

TEST(Life, APeersWriteToUnmappedMemoryCrashesNobody) {
  run_link(
      {},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kLinkBytes)}, link.remote}.post(link.qp);
        link.expect_completion(IBV_WC_REM_ACCESS_ERR);
        link.expect_refusal_explained("memory-gone");
        link.meet();
      },
      [](Link& link) {
        MUST(munmap(link.local.bytes.data() - link.local.address() % kPage, kLinkBytes + kPage));
        link.meet();
        link.meet();
        EXPECT_EQ(ibv_dereg_mr(link.local.mr), 0);
      });
}

// Blocks are registered, written through the device, grown, freed and handed out again.
TEST(Life, RegisteredMemoryBehavesUnderTheAllocator) {
  if (const char* allocator = std::getenv("TEST_ALLOCATOR")) {
    Dl_info found{};
    dladdr(dlsym(RTLD_DEFAULT, "malloc"), &found);
    ASSERT_THAT(found.dli_fname, testing::HasSubstr(allocator));
  }
  alone([](Side& side) {
    constexpr size_t kLargest = 1 << 20;
    const Buffer source = side.buffer(kLargest);
    source.put(0, pattern(1, kLargest));
    ibv_qp* qp = side.new_qp();
    side.connect(qp, side.address_of(qp));
    std::mt19937 random{1};
    std::array<Buffer, 16> blocks{};
    for (int round = 0; round < (is_soaking() ? 5000 : 300); ++round) {
      Buffer& block = blocks.at(random() % blocks.size());
      if (block.mr != nullptr) {
        const size_t size = block.bytes.size();
        // Registration caches let go of a region only after its memory.
        const bool late = random() % 2 == 0;
        if (!late) MUST(ibv_dereg_mr(block.mr));
        auto* grown = static_cast<uint8_t*>(std::realloc(block.bytes.data(), 2 * size));
        EXPECT_TRUE(holds({grown, size}, source.copy(0, size)));
        std::fill_n(grown, 2 * size, 0xee);
        std::free(grown);
        if (late) MUST(ibv_dereg_mr(block.mr));
      }
      const size_t size = 1 + random() % (kLargest >> random() % 8);
      const std::span fresh{static_cast<uint8_t*>(std::calloc(size, 1)), size};
      ASSERT_TRUE(holds(fresh, Bytes(size)));
      block = side.registered(fresh);
      Request{IBV_WR_RDMA_WRITE, {source.sge(0, size)}, block.remote()}.post(qp);
      side.expect_completion();
    }
  });
}

}  // namespace
}  // namespace uroce::test
