#pragma once

#include <linux/filter.h>

#include "link/holder/relay.h"
#include "link/port_lease.h"
#include "link/socket_address.h"
#include "link/udp_receiver.h"

namespace uroce::link {

// The sockets of one address, in the kernel's order. The first takes what is for QP1 or for no process.
class Group {
 public:
  explicit Group(const LeaseRequest& request)
      : gid_(request.address), interface_(request.interface), address_(gid_, proto::kRocePort, interface_) {
    bound_udp_socket(address_);  // Fails if the port is taken, even by sockets that we could have joined.
    add_socket();
    steer();  // Before there is a second socket, which would get a share of everything.
  }

  const Fd& own_socket() const { return members_[0].socket; }

  void relay_from(UdpReceiver& receiver, Relay& relay) const {
    std::vector<PeerId> peer_ids;
    for (const Member& member : members_) {
      if (member.client != kNobody) peer_ids.push_back(static_cast<PeerId>(member.peer_id));
    }
    receiver.receive(own_socket(), gid_, [&](Arrival& arrival) { relay.pass_on(arrival, interface_, peer_ids); });
  }

  const Fd& lend(int client, uint32_t peer_id) {
    for (Member& member : members_) {
      if (member.peer_id == peer_id)
        member.client = kNobody;  // The peer id's earlier holder, whose end we have not yet read.
    }
    size_t index = 1;
    while (index < members_.size() && members_[index].client != kNobody) ++index;
    if (index == members_.size()) add_socket();
    Member& member = members_[index];
    for (char byte = 0; recv(member.socket.get(), &byte, 1, 0) >= 0;) {
    }
    member.client = client;
    member.peer_id = peer_id;
    steer();
    return member.socket;
  }

  // True if no client is left.
  bool take_back(int client) {
    for (Member& member : members_) {
      if (member.client == client) member.client = kNobody;
    }
    steer();
    return std::ranges::all_of(members_, [](const Member& member) { return member.client == kNobody; });
  }

 private:
  static constexpr int kNobody = -1;

  struct Member {
    Fd socket;
    int client = kNobody;
    uint32_t peer_id = 0;
  };

  void add_socket() {
    prepare_to_receive(members_.emplace_back(Member{bound_udp_socket(address_, SO_REUSEPORT)}).socket);
  }

  void steer() const {
    constexpr uint32_t kTopByteOfQpn = 5;
    std::vector<sock_filter> code{BPF_STMT(BPF_LD | BPF_B | BPF_ABS, kTopByteOfQpn)};
    for (uint32_t index = 0; index < members_.size(); ++index) {
      if (members_[index].client == kNobody) continue;
      code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, members_[index].peer_id, 0, 1));
      code.push_back(BPF_STMT(BPF_RET, index));
    }
    code.push_back(BPF_STMT(BPF_RET, 0));
    const sock_fprog program{static_cast<uint16_t>(code.size()), code.data()};
    setsockopt(members_[0].socket.get(), SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program);
  }

  proto::Gid gid_;
  unsigned interface_;
  SocketAddress address_;
  std::vector<Member> members_;
};

}  // namespace uroce::link
