// events verbs|tcp pinned|unpinned ROUNDS: two processes that sleep in poll(2) pass 64 bytes back and forth.
// Prints half a round trip in microseconds, and the share of slow rounds. Under scripts/two-hosts, one is on each host.
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <iostream>
#include <vector>

#include "ranks.h"

using namespace rig;

namespace {

constexpr uint32_t kMessageBytes = 64;

void await_readable(int descriptor) {
  pollfd entry{descriptor, POLLIN, 0};
  check(poll(&entry, 1, -1) == 1, "poll");
}

// One CQ for both queues, behind a non-blocking completion channel.
class VerbsEnd {
 public:
  VerbsEnd(size_t rank, Board& board) : qp_(connect_to(2, rank, board, device_, cq_, region_).begin()->second) {
    check(fcntl(channel_->fd, F_SETFL, O_NONBLOCK) == 0 && ibv_req_notify_cq(cq_, 0) == 0, "arming the CQ");
    offer_buffer();
  }

  void send() {
    post(qp_, IBV_WR_SEND, part_of(region_, kMessageBytes, kMessageBytes), {}, ++sent_ % (kDepth / 2) == 0);
  }

  void receive() {
    do await_readable(channel_->fd);
    while (!take_event() || !drain());
  }

 private:
  void offer_buffer() { post_receive(qp_, part_of(region_, 0, kMessageBytes)); }

  bool take_event() {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    if (ibv_get_cq_event(channel_, &cq, &context) != 0) return false;
    ibv_ack_cq_events(cq, 1);
    check(ibv_req_notify_cq(cq, 0) == 0, "ibv_req_notify_cq");
    return true;
  }

  // True if a message came.
  bool drain() {
    bool received = false;
    for (ibv_wc wc{}; ibv_poll_cq(cq_, 1, &wc) > 0;) {
      check(wc.status == IBV_WC_SUCCESS, "a completion");
      if (wc.opcode != IBV_WC_RECV) continue;
      received = true;
      offer_buffer();
    }
    return received;
  }

  Device device_;
  ibv_mr* region_ = device_.region(kPage);
  ibv_comp_channel* channel_ = device_.channel();
  ibv_cq* cq_ = device_.cq(4 * kDepth, channel_);
  ibv_qp* qp_;
  uint32_t sent_ = 0;
};

class TcpEnd {
 public:
  explicit TcpEnd(int socket) : socket_(socket) {
    const int on = 1;
    check(setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "TCP_NODELAY");
  }

  void send() { check(write(socket_, buffer_.data(), kMessageBytes) == kMessageBytes, "write"); }

  void receive() {
    await_readable(socket_);
    check(recv(socket_, buffer_.data(), kMessageBytes, MSG_WAITALL) == kMessageBytes, "recv");
  }

 private:
  int socket_;
  std::array<std::byte, kMessageBytes> buffer_{};
};

// The second end is on host B, if there is one.
std::array<int, 2> tcp_connection() {
  const bool on_two_hosts = std::getenv("HOST_B") != nullptr;
  sockaddr_in address{AF_INET, 0, {inet_addr(on_two_hosts ? "192.0.2.1" : "127.0.0.1")}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  check(bind(listener, generic, size) == 0 && listen(listener, 1) == 0 && getsockname(listener, generic, &size) == 0,
        "listening");
  move_to_other_host();
  const int client = socket(AF_INET, SOCK_STREAM, 0);
  check(connect(client, generic, size) == 0, "connect");
  return {accept(listener, nullptr, nullptr), client};
}

template <class End>
void play(End end, size_t rank, Board& board, int rounds) {
  const auto exchange = [&](int count) {
    constexpr std::chrono::microseconds kSlow{1500};
    int slow = 0;
    for (int done = 0; done < count; ++done) {
      const auto began = Clock::now();
      if (rank == 0) end.send();
      end.receive();
      if (rank == 1) end.send();
      slow += Clock::now() - began > kSlow ? 1 : 0;
    }
    return slow;
  };
  board.meet();
  exchange(rounds / 10 + 1);
  const auto began = Clock::now();
  const int slow = exchange(rounds);
  if (rank != 0) return;
  report("microseconds", seconds_since(began) * 1e6 / 2 / rounds);
  report("slow_share", static_cast<double>(slow) / rounds);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words{argv, argv + argc};
  if (words.size() != 4) throw std::runtime_error("usage: events verbs|tcp pinned|unpinned ROUNDS");
  const bool over_tcp = words[1] == "tcp";
  const int rounds = std::stoi(words[3]);
  const auto sockets = over_tcp ? tcp_connection() : std::array<int, 2>{};
  alarm(100);
  run_ranks(2, [&](size_t rank, Board& board) {
    if (rank == 1) move_to_other_host();
    if (words[2] == "pinned") pin_to_nth_cpu(rank);
    over_tcp ? play(TcpEnd{sockets.at(rank)}, rank, board, rounds) : play(VerbsEnd{rank, board}, rank, board, rounds);
  });
} catch (const std::exception& error) {
  std::cerr << "events: " << error.what() << '\n';
  return 1;
}
