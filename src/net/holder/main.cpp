// uroce-port-holder: see net/port_lease.h. Started on first use; ends soon after its last client.
#include <fcntl.h>
#include <linux/filter.h>
#include <poll.h>
#include <sys/resource.h>

#include <list>
#include <map>

#include "host/local_socket.h"
#include "net/holder/relay.h"
#include "net/port_lease.h"
#include "net/socket_address.h"
#include "net/udp_receiver.h"
#include "wire/packet.h"

namespace uroce::net {
namespace {

constexpr int kIdleMs = 500;
constexpr int kNobody = -1;

// The sockets of one address, in the kernel's order. The first takes what is for QP1 or for no process.
class Group {
 public:
  explicit Group(const LeaseRequest& request)
      : gid_(request.address), interface_(request.interface), address_(gid_, wire::kRocePort, interface_) {
    bound_udp_socket(address_);  // Fails if the port is taken, even by sockets that we could have joined.
    add_socket();
  }

  const Fd& own_socket() const { return members_[0].socket; }

  void relay_from(UdpReceiver& receiver, Relay& relay) const {
    std::vector<Slot> slots;
    for (const Member& member : members_) {
      if (member.client != kNobody) slots.push_back(static_cast<Slot>(member.slot));
    }
    receiver.receive(own_socket(), gid_, [&](Arrival& arrival) { relay.pass_on(arrival, interface_, slots); });
  }

  const Fd& lend(int client, uint32_t slot) {
    for (Member& member : members_) {
      if (member.slot == slot) member.client = kNobody;  // The slot's earlier holder, whose end we have not yet read.
    }
    size_t index = 1;
    while (index < members_.size() && members_[index].client != kNobody) ++index;
    if (index == members_.size()) add_socket();
    Member& member = members_[index];
    for (char byte = 0; recv(member.socket.get(), &byte, 1, 0) >= 0;) {
    }
    member.client = client;
    member.slot = slot;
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
  struct Member {
    Fd socket;
    int client = kNobody;
    uint32_t slot = 0;
  };

  void add_socket() {
    prepare_to_receive(members_.emplace_back(Member{bound_udp_socket(address_, SO_REUSEPORT)}).socket);
  }

  void steer() const {
    constexpr uint32_t kTopByteOfQpn = 5;
    std::vector<sock_filter> code{BPF_STMT(BPF_LD | BPF_B | BPF_ABS, kTopByteOfQpn)};
    for (uint32_t index = 0; index < members_.size(); ++index) {
      if (members_[index].client == kNobody) continue;
      code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, members_[index].slot, 0, 1));
      code.push_back(BPF_STMT(BPF_RET, index));
    }
    code.push_back(BPF_STMT(BPF_RET, 0));
    const sock_fprog program{static_cast<uint16_t>(code.size()), code.data()};
    setsockopt(members_[0].socket.get(), SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program);
  }

  wire::Gid gid_;
  unsigned interface_;
  SocketAddress address_;
  std::vector<Member> members_;
};

class Holder {
 public:
  void serve(const Fd& listener) {
    for (;;) {
      std::vector<pollfd> watched{{listener.get(), POLLIN, 0}, {relay_.readiness().get(), POLLIN, 0}};
      for (const auto& [key, group] : groups_) watched.push_back({group.own_socket().get(), POLLIN, 0});
      for (const Fd& client : clients_) watched.push_back({client.get(), POLLIN, 0});
      if (poll(watched.data(), watched.size(), clients_.empty() ? kIdleMs : -1) == 0) return;
      auto state = watched.begin() + 1;
      if (state->revents != 0) relay_.serve();
      for (const auto& [key, group] : groups_) {
        if ((++state)->revents != 0) group.relay_from(receiver_, relay_);
      }
      clients_.remove_if([&](const Fd& client) { return (++state)->revents != 0 && !answer(client); });
      if (watched[0].revents == 0) continue;
      const LeaseReply welcome{};
      if (Fd client = host::accept_own_user(listener); client && host::send_message(client, host::bytes_of(welcome)))
        clients_.push_back(std::move(client));
    }
  }

 private:
  // False once the client is gone.
  bool answer(const Fd& client) {
    LeaseRequest request{};
    if (!host::receive_message(client, host::bytes_of(request))) {
      for (auto group = groups_.begin(); group != groups_.end();)
        group = group->second.take_back(client.get()) ? groups_.erase(group) : std::next(group);
      return false;
    }
    std::vector<int> files;
    int error = 0;
    try {
      const std::pair key{request.address.bytes, request.address.is_link_local() ? request.interface : 0};
      Group& group = groups_.try_emplace(key, request).first->second;
      files.push_back(group.lend(client.get(), request.slot).get());
    } catch (const std::system_error& failure) {
      error = failure.code().value();
    }
    const LeaseReply reply{error};
    host::send_message(client, host::bytes_of(reply), files);
    return true;
  }

  Relay relay_;
  UdpReceiver receiver_;
  std::list<Fd> clients_;
  std::map<std::pair<std::array<uint8_t, 16>, uint32_t>, Group> groups_;
};

// It must keep nothing of the program that happened to start it: not its files, its signals or its limits.
void let_go_of_parent() {
  close_range(0, ~0U, 0);
  for (int standard = 0; standard < 3; ++standard) open("/dev/null", O_RDWR);
  sigset_t none{};
  sigprocmask(SIG_SETMASK, &none, nullptr);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace
}  // namespace uroce::net

int main() try {
  uroce::net::let_go_of_parent();
  const uroce::Fd listener = uroce::host::listen_as(uroce::net::kHolderName);
  if (!listener) return 0;
  uroce::net::Holder holder;
  if (daemon(0, 1) == 0) holder.serve(listener);
} catch (const std::exception&) {
  return 1;
}
