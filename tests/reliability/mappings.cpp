// A card pins pages and leaves the program's mappings as they are. So must we, unless the user asks otherwise.
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <ucontext.h>

#include <sstream>

#include "reliability/transfers.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

// The kernel's account of each mapping in that range: extent, rights, file and flags.
std::string describe_mappings(std::span<uint8_t> range) {
  const auto first = reinterpret_cast<uintptr_t>(range.data());
  const uintptr_t last = first + range.size();
  std::ifstream smaps{"/proc/self/smaps"};
  std::ostringstream text;
  bool inside = false;
  for (std::string line; std::getline(smaps, line);) {
    if (inside && line.starts_with("VmFlags:")) text << line << '\n';
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string rest;
    std::istringstream words{line};
    if (!std::getline(words >> std::hex >> begin >> dash >> end, rest) || dash != '-') continue;
    inside = begin < last && first < end;
    if (inside) text << std::max(begin, first) - first << '-' << std::min(end, last) - first << rest << '\n';
  }
  return text.str();
}

size_t count_mappings() {
  std::ifstream maps{"/proc/self/maps"};
  return std::count(std::istreambuf_iterator<char>{maps}, {}, '\n');
}

std::span<uint8_t> map_file(int file, size_t size, int flags) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  must(pages == MAP_FAILED ? -1 : 0, "mmap");
  return {static_cast<uint8_t*>(pages), size};
}

int new_disk_file(size_t size) {
  const int file = fileno(MUST(std::tmpfile()));
  MUST(ftruncate(file, static_cast<off_t>(size)));
  return file;
}

std::span<uint8_t> attach_segment() {
  const int id = shmget(IPC_PRIVATE, kTransferBytes, 0600);
  if (id < 0) skip("there is no System V shared memory here");
  auto* segment = static_cast<uint8_t*>(shmat(id, nullptr, 0));
  MUST(shmctl(id, IPC_RMID, nullptr));
  return {segment, kTransferBytes};
}

void with_a_peer(const SideBody& body) {
  run_processes({[&](const Lines& lines) {
                   Side side{lines};
                   body(side);
                   side.part();
                 },
                 be_transfer_peer});
}

void with_one_thread_and_with_two(const SideBody& body) {
  alone(body);
  alone([&](Side& side) { add_idle_thread(), body(side); });
}

TEST(Mappings, OfEveryKindAreTheSameBeforeDuringAndAfterUse) {
  static std::array<uint8_t, kTransferBytes> in_static_data;
  std::array<uint8_t, kTransferBytes> on_stack{};
  const std::map<std::string, std::function<std::span<uint8_t>()>> kinds{
      {"anonymous", [] { return map_pages(kTransferBytes); }},
      {"heap", [] { return std::span{*new Bytes(kTransferBytes)}; }},
      {"static", [] { return std::span{in_static_data}; }},
      {"stack", [&] { return std::span{on_stack}; }},
      {"shared anonymous", [] { return map_file(-1, kTransferBytes, MAP_SHARED | MAP_ANONYMOUS); }},
      {"memfd", [] { return allocate(Memory::kMemfd, kTransferBytes); }},
      {"private memfd", [] { return map_file(new_memfd(kTransferBytes), kTransferBytes, MAP_PRIVATE); }},
      {"private file", [] { return map_file(new_disk_file(kTransferBytes), kTransferBytes, MAP_PRIVATE); }},
      {"System V", attach_segment}};
  for (const auto& kind : kinds) {
    SCOPED_TRACE(kind.first);
    with_a_peer([&](Side& side) {
      const auto memory = kind.second();
      std::ranges::fill(memory, 1);
      const std::string before = describe_mappings(memory);
      ASSERT_THAT(before, testing::HasSubstr("VmFlags"));
      const Link link = link_over(side, memory);
      expect_transfers_both_ways(link);
      EXPECT_EQ(describe_mappings(memory), before);
      MUST(ibv_dereg_mr(link.local.mr));
      EXPECT_EQ(describe_mappings(memory), before);
    });
  }
}

TEST(Mappings, DoNotMultiplyWithRegions) {
  alone([](Side& side) {
    constexpr size_t kRegions = 200;
    const auto pool = map_pages(kRegions * 4 * kPage);
    std::ranges::fill(pool, 1);
    const size_t before = count_mappings();
    std::vector<Buffer> regions;
    while (regions.size() < kRegions)
      regions.push_back(side.registered(pool.subspan(regions.size() * 4 * kPage, 2 * kPage)));
    add_idle_thread();
    EXPECT_LT(count_mappings(), before + kRegions / 4);
    for (const Buffer& region : regions) MUST(ibv_dereg_mr(region.mr));
    EXPECT_LT(count_mappings(), before + kRegions / 4);
  });
}

TEST(Mappings, KeepTheirLockAndTheirAdvice) {
  with_one_thread_and_with_two([](Side& side) {
    const auto memory = map_apart(8 * kPage);
    std::ranges::fill(memory, 1);
    MUST(mlock(memory.data(), memory.size()));
    for (const int advice : {MADV_DONTDUMP, MADV_WIPEONFORK, MADV_RANDOM})
      MUST(madvise(memory.data(), memory.size(), advice));
    const std::string before = describe_mappings(memory);
    const auto expect_kept = [&] {
      EXPECT_EQ(describe_mappings(memory), before);
      EXPECT_EQ(in_child([&] { EXPECT_TRUE(holds(memory, Bytes(memory.size()))); }), 0);
    };
    ibv_mr* region = side.registered(memory).mr;
    expect_kept();
    MUST(ibv_dereg_mr(region));
    expect_kept();
  });
}

TEST(Mappings, GrowAndMoveByMremapWhileRegisteredAndAfter) {
  for (const bool deregisters_first : {false, true}) {
    with_one_thread_and_with_two([&](Side& side) {
      const Buffer buffer = side.registered(map_apart(kTransferBytes));
      buffer.put(0, kTargetsBytes);
      if (deregisters_first) add_idle_thread(), MUST(ibv_dereg_mr(buffer.mr));
      ASSERT_EQ(mremap(buffer.bytes.data(), kTransferBytes, 2 * kTransferBytes, 0), buffer.bytes.data());
      const auto moved = map_apart(4 * kTransferBytes);
      ASSERT_EQ(
          mremap(buffer.bytes.data(), 2 * kTransferBytes, moved.size(), MREMAP_MAYMOVE | MREMAP_FIXED, moved.data()),
          moved.data());
      if (!deregisters_first) MUST(ibv_dereg_mr(buffer.mr));
      Bytes expected = kTargetsBytes;
      expected.resize(moved.size());
      EXPECT_TRUE(holds(moved, expected));
    });
  }
}

// MADV_FREE never takes a pinned page, and the next store cancels it.
TEST(Mappings, ServeTransfersAfterMadvFreeAndAStore) {
  with_a_peer([](Side& side) {
    const Link link = link_over(side);
    link.local.put(0, kTargetsBytes);
    MUST(madvise(link.local.bytes.data(), kTransferBytes, MADV_FREE));
    expect_transfers_both_ways(link);
  });
}

// Allocators and runtimes make their own system calls, which no preloaded library sees.
TEST(Mappings, AreOrdinaryToRawSystemCallsAfterDeregistration) {
  alone([](Side& side) {
    const Buffer buffer = side.registered(map_pages(kTransferBytes));
    buffer.put(0, kTargetsBytes);
    add_idle_thread();
    MUST(ibv_dereg_mr(buffer.mr));
    const auto child = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
    if (child == 0) buffer.put(0, kInitiatorsBytes), syscall(SYS_exit_group, 0);
    EXPECT_EQ(status_in_time(child), 0);
    EXPECT_TRUE(holds(buffer.bytes, kTargetsBytes));
    ASSERT_EQ(syscall(SYS_madvise, buffer.bytes.data(), kTransferBytes, MADV_DONTNEED), 0);
    EXPECT_TRUE(holds(buffer.bytes, Bytes(kTransferBytes)));
  });
}

// A child that saw later stores of another thread would find its heap torn.
TEST(Mappings, AreFrozenForTheChildAtTheMomentOfAFork) {
  for (const bool deregisters : {false, true}) {
    alone([&](Side& side) {
      const Buffer buffer = side.registered(map_pages(kTransferBytes));
      buffer.put(0, Bytes(kTransferBytes));
      const auto first = buffer.word(0);
      const auto last = buffer.word(kTransferBytes - 8);
      const std::jthread counter{[&](const std::stop_token& stop) {
        while (!stop.stop_requested()) ++first, ++last;
      }};
      if (deregisters) MUST(ibv_dereg_mr(buffer.mr));
      for (int round = 0; round < 10; ++round) ASSERT_EQ(in_child([&] { EXPECT_LE(first - last, 1U); }), 0);
    });
  }
}

TEST(Mappings, AreCopiedForAChildThoughNoDescriptorIsFree) {
  with_one_thread_and_with_two([](Side& side) {
    const Buffer buffer = side.registered(map_pages(kTransferBytes));
    buffer.put(0, kTargetsBytes);
    const Undo relieve = leave_descriptors(0);
    EXPECT_EQ(in_child([&] {
                EXPECT_TRUE(holds(buffer.bytes, kTargetsBytes));
                buffer.put(0, kInitiatorsBytes);
              }),
              0);
    relieve();
    EXPECT_TRUE(holds(buffer.bytes, kTargetsBytes));
  });
}

// Calls `begin` and `end` around a registration, and then around a deregistration.
void across_registration(const Side& side, std::span<uint8_t> memory, const Undo& begin, const Undo& end) {
  begin();
  ibv_mr* region = side.registered(memory).mr;
  end();
  begin();
  MUST(ibv_dereg_mr(region));
  end();
}

// A pipe holds the page that vmsplice gave it, as a disk holds the pages of a transfer.
TEST(Mappings, KeepPagesThatTheKernelHolds) {
  alone([](Side& side) {
    const auto page = map_pages(kPage);
    std::array<int, 2> ends{};
    MUST(pipe2(ends.data(), O_NONBLOCK));
    const iovec vector{page.data(), kPage};
    across_registration(
        side, page,
        [&] {
          std::ranges::fill(page, 1);
          ASSERT_EQ(vmsplice(ends[1], &vector, 1, 0), static_cast<ssize_t>(kPage));
        },
        [&] {
          std::ranges::fill(page, 2);
          Bytes held(kPage);
          ASSERT_EQ(read(ends[0], held.data(), kPage), static_cast<ssize_t>(kPage));
          EXPECT_TRUE(holds(page, held));
        });
  });
}

TEST(Mappings, LoseNothingOfADirectReadInFlight) {
  alone([](Side& side) {
    constexpr size_t kSize = 8 << 20;
    const int file = open(".", O_TMPFILE | O_RDWR | O_DIRECT, 0600);
    aio_context_t queue = 0;
    if (file < 0 || syscall(SYS_io_setup, 1, &queue) != 0) skip("there is no asynchronous direct I/O in this folder");
    const auto memory = map_pages(kSize);
    const Bytes on_disk = pattern(1, kSize);
    std::ranges::copy(on_disk, memory.begin());
    ASSERT_EQ(write(file, memory.data(), kSize), static_cast<ssize_t>(kSize));
    iocb request{.aio_lio_opcode = IOCB_CMD_PREAD,
                 .aio_fildes = static_cast<uint32_t>(file),
                 .aio_buf = reinterpret_cast<uintptr_t>(memory.data()),
                 .aio_nbytes = kSize};
    across_registration(
        side, memory.last(kTransferBytes),
        [&] {
          std::ranges::fill(memory, 0xee);
          ASSERT_EQ(syscall(SYS_io_submit, queue, 1, std::array{&request}.data()), 1);
        },
        [&] {
          io_event event{};
          timespec patience{kPatience.count(), 0};
          ASSERT_EQ(syscall(SYS_io_getevents, queue, 1, 1, &event, &patience), 1);
          EXPECT_EQ(event.res, static_cast<int64_t>(kSize));
          EXPECT_TRUE(holds(memory, on_disk));
        });
  });
}

void on_fiber(std::span<uint8_t> stack, const std::function<void()>& body) {
  static const std::function<void()>* running;
  running = &body;
  ucontext_t scheduler{};
  ucontext_t fiber{};
  MUST(getcontext(&fiber));
  fiber.uc_stack = {stack.data(), 0, stack.size()};
  fiber.uc_link = &scheduler;
  makecontext(
      &fiber, [] { EXPECT_NO_THROW((*running)()); }, 0);
  MUST(swapcontext(&scheduler, &fiber));
}

TEST(Mappings, MayHoldTheStackOfTheFiberThatRegistersAndDeregistersThem) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer cannot follow a change of stack";
  with_one_thread_and_with_two([](Side& side) {
    const auto pool = map_pages(4 * kTransferBytes);
    const auto stack = pool.subspan(kTransferBytes, kTransferBytes);
    ibv_qp* qp = connected_to_itself(side);
    Buffer region = side.registered(pool);
    on_fiber(stack, [&] { EXPECT_EQ(ibv_dereg_mr(region.mr), 0); });
    on_fiber(stack, [&] { region = side.registered(pool); });
    on_fiber(stack, [&] {
      std::array<uint8_t, 2000> local{};
      expect_loopback(side, qp, {local, region.mr});
    });
    EXPECT_EQ(ibv_dereg_mr(region.mr), 0);
  });
}

// The kernel cannot pin a page that the file does not have.
void expect_refusal_past_the_end(const Side& side) {
  for (const int file : {new_memfd(kPage + 1), new_disk_file(kPage + 1)}) {
    for (const int flags : {MAP_SHARED, MAP_PRIVATE}) {
      const auto pages = map_file(file, 64 * kPage, flags);
      const auto error_of = [&](size_t offset, size_t length) {
        return refusal(ibv_reg_mr(side.pd, &pages[offset], length, IBV_ACCESS_REMOTE_READ));
      };
      EXPECT_EQ(error_of(0, 2 * kPage), 0);
      EXPECT_EQ(error_of(0, 2 * kPage + 1), EFAULT);
      EXPECT_EQ(error_of(0, pages.size()), EFAULT);
      EXPECT_EQ(error_of(9 * kPage + 8, 8), EFAULT);
    }
  }
}

TEST(Mappings, PastTheEndOfAFileCannotBeRegistered) { alone(expect_refusal_past_the_end); }

// The kernel numbers segments and memfds apart, but shows both on one device.
TEST(Mappings, OfASegmentAreNotTakenForAMemfdWithTheSameNumber) {
  with_a_peer([](Side& side) {
    const int file = new_memfd(kTransferBytes);
    struct stat status {};
    MUST(fstat(file, &status));
    if (unshare(CLONE_NEWIPC) != 0 || !(std::ofstream{"/proc/sys/kernel/shm_next_id"} << status.st_ino << std::flush))
      skip("the number of a segment cannot be chosen here");
    const auto segment = attach_segment();
    const Buffer bystander = side.registered(map_apart(kTransferBytes, file));
    expect_transfers_both_ways(link_over(side, segment));
    EXPECT_TRUE(holds(bystander.bytes, Bytes(kTransferBytes)));
  });
}

// As Linux answers before 6.11.
void forbid_procmap_query() {
  constexpr uint32_t kProcmapQuery = 0xc068'6611;
  filter_calls({BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_ioctl, 0, 3),
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args) + sizeof(uint64_t)),
                BPF_JUMP(BPF_JMP | BPF_JEQ, kProcmapQuery, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOTTY)});
}

TEST(Mappings, ServeTransfersWithoutProcmapQuery) {
  for (const Memory memory : {Memory::kPartOfAPage, Memory::kPrivate, Memory::kMemfd}) {
    run_processes({[&](const Lines& lines) {
                     forbid_procmap_query();
                     const Side side{lines};
                     expect_transfers_both_ways(link_over(side, memory));
                     side.part();
                   },
                   be_transfer_peer});
  }
}

// Every registration may then read the list of mappings, so that list must not grow with the regions.
TEST(Mappings, CostNoMoreToCheckAsRegionsAccumulateWithoutProcmapQuery) {
  run_processes({[](const Lines& lines) {
    constexpr size_t kBatch = 100;
    const auto bytes_read = [] {
      std::string name;
      size_t count = 0;
      if (!(std::ifstream{"/proc/thread-self/io"} >> name >> count)) skip("the kernel does not count what is read");
      return count;
    };
    forbid_procmap_query();
    const Side side{lines};
    auto pool = map_pages(5 * kBatch * 3 * kPage);
    std::vector<size_t> costs;
    while (!pool.empty()) {
      const size_t before = bytes_read();
      for (size_t count = 0; count < kBatch; ++count, pool = pool.subspan(3 * kPage))
        side.registered(pool.first(2 * kPage));
      costs.push_back(bytes_read() - before);
    }
    EXPECT_LT(costs.back(), 2 * costs.front());
  }});
}

TEST(Mappings, AreCheckedAfreshAtEachRegistrationWithoutProcmapQuery) {
  run_processes({[](const Lines& lines) {
    forbid_procmap_query();
    const Side side{lines};
    const auto pages = map_apart(3 * kPage);
    const auto error_of = [&](unsigned access) {
      return refusal(ibv_reg_mr(side.pd, pages.data(), pages.size(), access));
    };
    EXPECT_EQ(error_of(kAllRights), 0);
    MUST(mprotect(&pages[kPage], kPage, PROT_READ));
    EXPECT_EQ(error_of(kAllRights), EFAULT);
    EXPECT_EQ(error_of(IBV_ACCESS_REMOTE_READ), 0);
    MUST(munmap(&pages[kPage], kPage));
    EXPECT_EQ(error_of(IBV_ACCESS_REMOTE_READ), EFAULT);
    expect_refusal_past_the_end(side);
  }});
}

}  // namespace
}  // namespace uroce::test
