// Each kind of request at several sizes between two processes, while something is done to either or to its memory.
#pragma once

#include <sys/resource.h>

#include <cstring>

#include "reliability/common.h"
#include "support/habits.h"

namespace uroce::test {

struct Transfer {
  ibv_wr_opcode opcode;
  size_t length;

  bool is_atomic() const { return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP; }
  std::string name() const { return "opcode " + std::to_string(opcode) + ", " + std::to_string(length) + " bytes"; }
};

inline constexpr size_t kTransferBytes = 256 << 10;
inline constexpr auto kTransfers = std::to_array<Transfer>({{IBV_WR_RDMA_WRITE, 8},
                                                            {IBV_WR_RDMA_WRITE, 3000},
                                                            {IBV_WR_RDMA_WRITE, kTransferBytes},
                                                            {IBV_WR_RDMA_READ, 8},
                                                            {IBV_WR_RDMA_READ, 3000},
                                                            {IBV_WR_RDMA_READ, kTransferBytes},
                                                            {IBV_WR_SEND, 8},
                                                            {IBV_WR_SEND, 3000},
                                                            {IBV_WR_SEND, kTransferBytes},
                                                            {IBV_WR_ATOMIC_FETCH_AND_ADD, 8},
                                                            {IBV_WR_ATOMIC_CMP_AND_SWP, 8}});

// What each end's memory holds before a transfer.
inline const Bytes kInitiatorsBytes = pattern(1, kTransferBytes);
inline const Bytes kTargetsBytes = pattern(2, kTransferBytes);

inline uint64_t first_word(const Bytes& bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), sizeof word);
  return word;
}

// An atomic leaves the target's word as a WRITE would.
inline Request request_for(const Link& link, const Transfer& transfer) {
  Request request{transfer.opcode, {link.local.sge(0, transfer.length)}, link.remote};
  const uint64_t before = first_word(kTargetsBytes);
  const uint64_t after = first_word(kInitiatorsBytes);
  if (transfer.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.operands(after - before);
  if (transfer.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) request.operands(before, after);
  return request;
}

inline void expect_holding(const Link& link, const Bytes& own, const Bytes& peers, size_t arrived) {
  Bytes expected = own;
  std::copy_n(peers.begin(), arrived, expected.begin());
  const auto actual = link.local.bytes.first(kTransferBytes);
  if (std::memcmp(actual.data(), expected.data(), kTransferBytes) != 0)
    ADD_FAILURE() << holds(actual, expected).message();
}

// Does something before a transfer, and returns what undoes it afterwards.
using Upset = std::function<Undo(const Link&)>;
inline Undo no_upset(const Link& /*link*/) {
  return [] {};
}

// Each of kTransfers in turn, with its bytes checked at both ends. The other process calls `serve_transfers`.
inline void make_transfers(const Link& link, const Upset& upset = no_upset) {
  for (const Transfer& transfer : kTransfers) {
    SCOPED_TRACE(transfer.name());
    link.local.put(0, kInitiatorsBytes);
    link.meet();
    const Undo undo = upset(link);
    request_for(link, transfer).post(link.qp);
    if (const ibv_wc_status status = link.completion().status; status != IBV_WC_SUCCESS)
      throw std::runtime_error(transfer.name() + ": " + ibv_wc_status_str(status));
    undo();
    const bool fetches = transfer.opcode == IBV_WR_RDMA_READ || transfer.is_atomic();
    expect_holding(link, kInitiatorsBytes, kTargetsBytes, fetches ? transfer.length : 0);
    link.meet();
  }
}

inline void serve_transfers(const Link& link, Habit habit = Habit::kAlternates, const Upset& upset = no_upset) {
  Waiter waiter{link, habit};
  for (const Transfer& transfer : kTransfers) {
    SCOPED_TRACE(transfer.name());
    link.local.put(0, kTargetsBytes);
    if (transfer.opcode == IBV_WR_SEND) receive(link.qp, {link.local.sge(0, kTransferBytes)});
    const Undo undo = upset(link);
    waiter.meet(), waiter.meet();
    if (transfer.opcode == IBV_WR_SEND) {
      const ibv_wc wc = waiter.completion();
      EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
      EXPECT_EQ(wc.byte_len, transfer.length);
    }
    undo();
    expect_holding(link, kTargetsBytes, kInitiatorsBytes, transfer.opcode == IBV_WR_RDMA_READ ? 0 : transfer.length);
  }
}

// Both ends call it, each with its own memory.
inline Link link_over(const Side& side, std::span<uint8_t> memory, const QpOptions& options = {}) {
  Link link{side, side.new_qp(options), side.registered(memory), {}, {}, nullptr};
  link.peer = side.swap(side.address_of(link.qp, options));
  side.connect(link.qp, link.peer, options);
  link.remote = side.swap(link.local.remote());
  return link;
}
inline Link link_over(const Side& side, Memory memory = Memory::kPrivate, const QpOptions& options = {}) {
  return link_over(side, allocate(memory, kTransferBytes), options);
}

// The process under test calls this, and its peer is `be_transfer_peer`.
inline void expect_transfers_both_ways(const Link& link) { make_transfers(link), serve_transfers(link); }
inline void answer_transfers_both_ways(const Link& link) { serve_transfers(link), make_transfers(link); }
inline void be_transfer_peer(const Lines& lines) {
  const Side side{lines};
  answer_transfers_both_ways(link_over(side));
  side.part();
}

// A WRITE from the first half of `buffer` to the second, on a QP that is connected to itself.
inline void expect_loopback(const Side& side, ibv_qp* qp, const Buffer& buffer, uint64_t seed = 1) {
  const size_t half = buffer.bytes.size() / 2;
  buffer.put(0, pattern(seed, half));
  Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, half)}, buffer.remote() + half}.post(qp);
  EXPECT_EQ(side.completion(qp->send_cq).status, IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(buffer.bytes.subspan(half, half), pattern(seed, half)));
}

// For a test whose failure is a call that never returns: SIGALRM then ends the process.
inline void limit_time() { alarm(kPatience.count()); }

// The wait status of a child, which is killed if it outlasts our patience.
inline int status_in_time(pid_t child) {
  int status = -1;
  if (eventually([&] { return waitpid(child, &status, WNOHANG) == child; })) return status;
  kill(child, SIGKILL);
  status_of(child);
  ADD_FAILURE() << "the child did not end";
  return -1;
}

[[noreturn]] inline void exit_with_verdict() {
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

// The wait status of a child that runs `body`.
inline int in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return status_in_time(child);
  EXPECT_NO_THROW(body());
  exit_with_verdict();
}

inline Undo lower_limit(int resource, rlim_t value) {
  rlimit before{};
  getrlimit(resource, &before);
  const rlimit during{value, before.rlim_max};
  MUST(setrlimit(resource, &during));
  return [resource, before] { setrlimit(resource, &before); };
}

inline Undo leave_descriptors(int spare) { return lower_limit(RLIMIT_NOFILE, dup(0) + 1 + spare); }

}  // namespace uroce::test
