// crowd WHAT AMOUNT: measurements that take several processes. Prints a name and a figure on each line.
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <span>
#include <thread>
#include <vector>

#include "rig.h"

using namespace rig;

namespace {

constexpr size_t kMostProcesses = 128;
constexpr uint32_t kMessageBytes = 65536;

// In memory that all of the processes share.
struct Board {
  pthread_barrier_t barrier;
  std::array<std::array<Card, kMostProcesses>, kMostProcesses> cards;  // Of the first rank's QP for the second.
  std::atomic<uint64_t> bytes;
  std::atomic<bool> over;

  void meet() { pthread_barrier_wait(&barrier); }
};

void run_ranks(size_t count, const std::function<void(size_t, Board&)>& work) {
  if (count < 2 || count > kMostProcesses) throw std::runtime_error("2 to 128 processes can take part");
  Board& board = *new (pages(sizeof(Board), MAP_SHARED)) Board{};
  pthread_barrierattr_t attr;
  pthread_barrierattr_init(&attr);
  pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board.barrier, &attr, count);
  for (size_t rank = 0; rank < count; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    work(rank, board);
    board.meet();
    std::exit(0);
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) throw std::runtime_error("a process failed");
  }
}

// Makes and connects a QP for each of the ranks below `end`.
std::map<size_t, ibv_qp*> connect_to(size_t end, size_t rank, Board& board, const Device& device, ibv_cq* cq,
                                     const ibv_mr* region) {
  std::map<size_t, ibv_qp*> qps;
  for (size_t peer = 0; peer < end; ++peer) {
    if (peer != rank) board.cards[rank][peer] = device.card(qps[peer] = device.qp(cq, cq), region);
  }
  board.meet();
  for (const auto& [peer, qp] : qps) device.connect(qp, board.cards[peer][rank]);
  board.meet();
  return qps;
}

void all_to_all(size_t count) {
  constexpr int kRounds = 200;
  const auto began = Clock::now();
  run_ranks(count, [&](size_t rank, Board& board) {
    const Device device;
    const ibv_mr* region = device.region(2 * kPage);
    ibv_cq* cq = device.cq(4 * kMostProcesses);
    const auto qps = connect_to(count, rank, board, device, cq, region);
    const auto connected = Clock::now();
    if (rank == 0) report("connect_milliseconds", seconds_since(began) * 1e3);
    for (int round = 0; round < kRounds; ++round) {
      for (const auto& [peer, qp] : qps) post_receive(qp, part_of(region, kPage + peer * 8, 8));
      board.meet();
      for (const auto& [peer, qp] : qps) post(qp, IBV_WR_SEND, part_of(region, 0, 8), {});
      board.meet();
      for (size_t left = 2 * qps.size(); left > 0; --left) await(cq);
    }
    board.meet();
    if (rank != 0) return;
    report("messages_a_second", static_cast<double>(count * qps.size()) * kRounds / seconds_since(connected));
    report("descriptors", static_cast<double>(std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {})));
  });
}

// Under scripts/two-hosts. The senders are on host B.
void into_one(size_t senders) {
  constexpr std::chrono::seconds kTime{2};
  constexpr int kInFlight = 16;
  run_ranks(senders + 1, [&](size_t rank, Board& board) {
    const char* other_host = made(std::getenv("HOST_B"), "HOST_B");
    check(rank == 0 || setns(open(other_host, O_RDONLY), CLONE_NEWNET) == 0, "setns");
    const Device device;
    const ibv_mr* region = device.region(kMessageBytes);
    ibv_cq* cq = device.cq();
    const auto qps = connect_to(rank == 0 ? senders + 1 : 1, rank, board, device, cq, region);
    if (rank == 0) {
      std::this_thread::sleep_for(kTime / 4);
      const uint64_t before = board.bytes;
      const auto began = Clock::now();
      std::this_thread::sleep_for(kTime);
      report("bytes_a_second", static_cast<double>(board.bytes - before) / seconds_since(began));
      board.over = true;
      return;
    }
    const auto write = [&] {
      post(qps.at(0), IBV_WR_RDMA_WRITE, part_of(region, 0, kMessageBytes), board.cards[0][rank]);
    };
    for (int posted = 0; posted < kInFlight; ++posted) write();
    for (; !board.over; board.bytes += kMessageBytes) await(cq), write();
    for (int left = kInFlight; left > 0; --left) await(cq);
  });
}

void pin_to_nth_cpu(size_t place) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  int cpu = 0;
  while (!CPU_ISSET(cpu, &allowed) || place-- > 0) check(++cpu < CPU_SETSIZE, "looking for a second CPU");
  cpu_set_t one{};
  CPU_SET(cpu, &one);
  check(sched_setaffinity(0, sizeof one, &one) == 0, "sched_setaffinity");
}

// SENDs to a receiver that adds up every byte before it posts the buffer again.
void to_a_reader(size_t messages) {
  constexpr size_t kBuffers = 8;
  run_ranks(2, [&](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    const Device device;
    const ibv_mr* region = device.region(kBuffers * kMessageBytes);
    ibv_cq* cq = device.cq();
    ibv_qp* qp = connect_to(2, rank, board, device, cq, region).begin()->second;
    if (rank == 1) {
      for (size_t sent = 0; sent < messages; ++sent)
        post(qp, IBV_WR_SEND, part_of(region, 0, kMessageBytes), {}), await(cq);
      return;
    }
    const auto offer = [&](size_t buffer) {
      post_receive(qp, part_of(region, buffer * kMessageBytes, kMessageBytes), buffer);
    };
    const auto began = Clock::now();
    for (size_t buffer = 0; buffer < kBuffers; ++buffer) offer(buffer);
    for (size_t received = 0; received < messages; ++received) {
      constexpr size_t kWords = kMessageBytes / sizeof(uint64_t);
      const size_t buffer = await(cq).wr_id;
      const std::span words{static_cast<const uint64_t*>(region->addr) + buffer * kWords, kWords};
      check(std::reduce(words.begin(), words.end()) == 0x0101'0101'0101'0101 * kWords, "the message's sum");
      offer(buffer);
    }
    report("bytes_a_second", static_cast<double>(messages * kMessageBytes) / seconds_since(began));
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(size_t)> measurements{
      {"mesh", all_to_all}, {"incast", into_one}, {"reader", to_a_reader}};
  if (argc != 3 || !measurements.contains(argv[1])) throw std::runtime_error("usage: crowd mesh|incast|reader AMOUNT");
  alarm(100);
  measurements.at(argv[1])(std::stoul(argv[2]));
} catch (const std::exception& error) {
  std::cerr << "crowd: " << error.what() << '\n';
  return 1;
}
