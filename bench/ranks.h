// Several processes of one benchmark, and their connections.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <map>

#include "rig.h"

namespace rig {

inline constexpr size_t kMostProcesses = 128;

// In memory that all of the processes share.
struct Board {
  pthread_barrier_t barrier;
  std::array<std::array<Card, kMostProcesses>, kMostProcesses> cards;  // Of the first rank's QP for the second.
  std::atomic<uint64_t> bytes;
  std::atomic<bool> over;

  void meet() { pthread_barrier_wait(&barrier); }
};

inline void run_ranks(size_t count, const std::function<void(size_t, Board&)>& work) {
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
inline std::map<size_t, ibv_qp*> connect_to(size_t end, size_t rank, Board& board, const Device& device, ibv_cq* cq,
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

// Under scripts/two-hosts, and with its capabilities.
inline void move_to_other_host() {
  const char* other_host = std::getenv("HOST_B");
  check(other_host == nullptr || setns(open(other_host, O_RDONLY), CLONE_NEWNET) == 0, "setns");
}

inline void pin_to_nth_cpu(size_t place) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  int cpu = 0;
  while (!CPU_ISSET(cpu, &allowed) || place-- > 0) check(++cpu < CPU_SETSIZE, "looking for a second CPU");
  cpu_set_t one{};
  CPU_SET(cpu, &one);
  check(sched_setaffinity(0, sizeof one, &one) == 0, "sched_setaffinity");
}

}  // namespace rig
