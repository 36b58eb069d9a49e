#pragma once

#include <linux/filter.h>

#include "link/holder/relay.h"
#include "link/port_lease.h"
#include "link/socket_address.h"
#include "link/trains.h"
#include "link/udp_receiver.h"

namespace uroce::link {

// The sockets of one address, in the kernel's order. The first takes what is for QP1 or for no process. Where the
// kernel cannot steer, as under gVisor, it takes everything, and the others are Unix sockets that we pass packets to.
class Group {
 public:
  explicit Group(const LeaseRequest& request)
      : gid_(request.address), interface_(request.interface), address_(gid_, roce_udp_port(interface_), interface_) {
    bound_udp_socket(address_);  // Fails if the port is taken, even by sockets that we could have joined.
    members_.push_back({udp_socket()});
    is_steered_ = steer();  // Before there is a second socket, which would get a share of everything.
  }

  const Fd& own_socket() const { return members_[0].socket; }
  bool is_steered() const { return is_steered_; }

  void relay_from(UdpReceiver& receiver, Relay& relay) {
    std::vector<PeerId> peer_ids;
    for (const Member& member : members_) {
      if (member.client != kNobody && std::ranges::find(peer_ids, peer_id_of(member.block)) == peer_ids.end())
        peer_ids.push_back(peer_id_of(member.block));
    }
    receiver.receive(own_socket(), gid_, is_steered_ ? 1 : proto::kLongestRun, [&](Arrival& arrival) {
      if (!pass_to_member(arrival) && arrival.count == 1) relay.pass_on(arrival, interface_, peer_ids);
    });
  }

  const Fd& lend(int client, QpBlock block) {
    for (Member& member : members_) {
      if (member.block == block) member.client = kNobody;  // Its earlier holder, whose end we have not yet read.
    }
    size_t index = 1;
    while (index < members_.size() && members_[index].client != kNobody) ++index;
    if (index == members_.size()) members_.push_back(is_steered_ ? Member{udp_socket()} : relayed_member());
    Member& member = members_[index];
    for (char byte = 0; recv(member.socket.get(), &byte, 1, 0) >= 0;) {
    }
    member.client = client;
    member.block = block;
    if (is_steered_ && !steer()) {
      member.client = kNobody;
      checked(-1, "steering");
    }
    return member.socket;
  }

  // True if no client is left.
  bool take_back(int client) {
    for (Member& member : members_) {
      if (member.client == client) member.client = kNobody;
    }
    if (is_steered_)
      steer();  // Failing that, packets for the dead wait in a socket that is emptied before its next loan.
    return std::ranges::all_of(members_, [](const Member& member) { return member.client == kNobody; });
  }

 private:
  static constexpr int kNobody = -1;

  struct Member {
    Fd socket;
    Fd inlet{};  // The other end of a Unix one.
    int client = kNobody;
    QpBlock block = QpBlock::kOfQp1;
  };

  Fd udp_socket() const {
    Fd socket = bound_udp_socket(address_, SO_REUSEPORT);
    prepare_to_receive(socket);
    return socket;
  }

  static Member relayed_member() {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
    Member member{Fd{ends[0]}, Fd{ends[1]}};
    set_option(member.inlet, SOL_SOCKET, SO_SNDBUF, kSocketBufferBytes);
    return member;
  }

  bool pass_to_member(const Arrival& arrival) {
    const size_t size = arrival.packet.size() / arrival.count;
    if (is_steered_ || !proto::is_packet_size(size)) return false;
    const auto member = std::ranges::find(members_, proto::destination_of(arrival.packet).block(), &Member::block);
    if (member == members_.end() || member->client == kNobody) return false;
    for (std::span left = arrival.packet; !left.empty(); left = left.subspan(size)) {
      std::ranges::copy(left.first(size),
                        trains_.reserve({arrival.envelope, static_cast<uint16_t>(size), 0, 1}).begin());
      trains_.commit();
    }
    trains_.send_to(member->inlet);
    trains_.clear();
    return true;
  }

  bool steer() const {
    // A block is in the first two bytes of a QP number, or in the last two of a short one.
    static_assert(kShortQpBlockShift == kQpBlockShift - 8);
    std::vector<sock_filter> code{BPF_STMT(BPF_LD | BPF_H | BPF_ABS, proto::kDestinationAt),
                                  BPF_JUMP(BPF_JMP | BPF_JGT, UINT8_MAX, 1, 0),
                                  BPF_STMT(BPF_LD | BPF_H | BPF_ABS, proto::kDestinationAt + 1),
                                  BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, kShortQpBlockShift)};
    for (uint32_t index = 0; index < members_.size(); ++index) {
      if (members_[index].client == kNobody) continue;
      code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, static_cast<uint32_t>(members_[index].block), 0, 1));
      code.push_back(BPF_STMT(BPF_RET, index));
    }
    code.push_back(BPF_STMT(BPF_RET, 0));
    const sock_fprog program{static_cast<uint16_t>(code.size()), code.data()};
    return setsockopt(own_socket().get(), SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program) == 0;
  }

  proto::Gid gid_;
  unsigned interface_;
  SocketAddress address_;
  std::vector<Member> members_;
  bool is_steered_ = false;
  TrainWriter trains_;
};

}  // namespace uroce::link
