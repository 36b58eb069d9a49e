// instructions CALLS: under callgrind with --collect-atstart=no, leaves a named dump for that many calls of each kind.
#include <unistd.h>
#include <valgrind/callgrind.h>

#include <iostream>

#include "rig.h"

using namespace rig;

namespace {

template <class Call>
void counted(int expected, Call call) {
  CALLGRIND_TOGGLE_COLLECT;
  const int result = call();
  CALLGRIND_TOGGLE_COLLECT;
  check(result == expected, "a counted call");
}

void count_all(int calls) {
  const Device device;
  const ibv_mr* region = device.region(2 * kPage);
  const Pair pair{device, device.cq(), region};
  ibv_sge from = part_of(region, kPage, 8);
  ibv_sge into = part_of(region, 0, 8);
  ibv_wc wc{};

  const auto repeat = [&](const char* name, auto round) {
    round();  // The first may map something.
    CALLGRIND_ZERO_STATS;
    for (int done = 0; done < calls; ++done) round();
    CALLGRIND_DUMP_STATS_AT(name);
  };
  const auto counted_post = [&](ibv_wr_opcode opcode, bool signalled) {
    ibv_send_wr wr = request(opcode, from, pair.target, signalled);
    ibv_send_wr* refused = nullptr;
    counted(0, [&] { return ibv_post_send(pair.near, &wr, &refused); });
  };
  const auto counted_poll = [&](int expected) { counted(expected, [&] { return ibv_poll_cq(pair.cq, 1, &wc); }); };
  const auto write = [&] { post(pair.near, IBV_WR_RDMA_WRITE, from, pair.target); };
  const auto send = [&] { post(pair.near, IBV_WR_SEND, from, pair.target); };
  const auto await_both = [&] { await(pair.cq), await(pair.cq); };

  repeat("nothing", [] { counted(0, [] { return 0; }); });
  repeat("`ibv_post_send`, WRITE", [&] { counted_post(IBV_WR_RDMA_WRITE, false), write(), await(pair.cq); });
  repeat("`ibv_post_send`, signalled WRITE", [&] { counted_post(IBV_WR_RDMA_WRITE, true), await(pair.cq); });
  repeat("`ibv_post_send`, signalled READ", [&] { counted_post(IBV_WR_RDMA_READ, true), await(pair.cq); });
  repeat("`ibv_post_send`, signalled SEND",
         [&] { post_receive(pair.far, into), counted_post(IBV_WR_SEND, true), await_both(); });
  repeat("`ibv_post_recv`", [&] {
    ibv_recv_wr wr{0, nullptr, &into, 1};
    ibv_recv_wr* refused = nullptr;
    counted(0, [&] { return ibv_post_recv(pair.far, &wr, &refused); });
    send(), await_both();
  });
  repeat("`ibv_poll_cq`, a send", [&] { write(), counted_poll(1); });
  repeat("`ibv_poll_cq`, a receive", [&] { post_receive(pair.far, into), send(), counted_poll(1), await(pair.cq); });
  repeat("`ibv_poll_cq`, empty", [&] { counted_poll(0); });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: instructions CALLS");
  alarm(100);
  count_all(std::stoi(argv[1]));
} catch (const std::exception& error) {
  std::cerr << "instructions: " << error.what() << '\n';
  return 1;
}
