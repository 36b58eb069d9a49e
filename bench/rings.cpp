// rings efa|mlx5 ROUNDS: two processes pass 8 bytes back and forth through their device's rings, each spinning on a CPU
// of its own. Prints half a round trip in microseconds, and then the share of a core that one uses while it sleeps.
#include <iostream>
#include <thread>

#include "efa_rings.h"
#include "mlx5_rings.h"

using namespace rig;

namespace {

double cpu_seconds() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

template <class End>
void play(size_t rank, Board& board, int rounds) {
  End end{rank, board, 8};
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
  std::this_thread::sleep_for(std::chrono::milliseconds{500});
  const double before = cpu_seconds();
  std::this_thread::sleep_for(std::chrono::seconds{1});
  report("idle_share", cpu_seconds() - before);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: rings efa|mlx5 ROUNDS");
  const bool is_efa = std::string_view{argv[1]} == "efa";
  const int rounds = std::stoi(argv[2]);
  alarm(100);
  run_ranks(2, [&](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    is_efa ? play<EfaEnd>(rank, board, rounds) : play<Mlx5End>(rank, board, rounds);
  });
} catch (const std::exception& error) {
  std::cerr << "rings: " << error.what() << '\n';
  return 1;
}
