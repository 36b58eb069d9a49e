// rings ROUNDS: two processes pass 8 bytes back and forth through their device's rings, each spinning on a CPU of its
// own. Prints half a round trip in microseconds, and then the share of a core that one uses while it sleeps.
#include <iostream>
#include <thread>

#include "efa_rings.h"

using namespace rig;

namespace {

double cpu_seconds() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

template <class End>
void play(End& end, size_t rank, int rounds) {
  const auto exchange = [&](int count) {
    for (int done = 0; done < count; ++done) {
      if (rank == 0) end.send();
      end.receive();
      if (rank == 1) end.send();
    }
  };
  exchange(rounds / 10 + 1);
  const auto began = Clock::now();
  exchange(rounds);
  if (rank != 0) return;
  report("microseconds", seconds_since(began) * 1e6 / 2 / rounds);
  std::this_thread::sleep_for(std::chrono::milliseconds{200});
  const double before = cpu_seconds();
  std::this_thread::sleep_for(std::chrono::seconds{1});
  report("idle_share", cpu_seconds() - before);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: rings ROUNDS");
  const int rounds = std::stoi(argv[1]);
  alarm(100);
  run_ranks(2, [&](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    EfaEnd end{rank, board, 8};
    play(end, rank, rounds);
  });
} catch (const std::exception& error) {
  std::cerr << "rings: " << error.what() << '\n';
  return 1;
}
