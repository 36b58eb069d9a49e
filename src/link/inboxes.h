// The sockets at which one wire shard takes packets. They come out with their ICRC checked.
#pragma once

#include <list>

#include "engine/engine.h"
#include "link/counters.h"
#include "link/port_lease.h"
#include "link/raw_link.h"
#include "link/trains.h"
#include "link/udp_receiver.h"
#include "proto/icrc.h"

namespace uroce::link {

class Inboxes : Immovable {
 public:
  // Changes need the control lock and take the shard's themselves. Receiving needs the shard's.
  Inboxes(engine::Engine& engine, engine::Shard shard, unsigned interface, Counters& counters, uint32_t longest_run);

  void listen_at(const proto::Gid& address);
  void open_raw_link(bool with_vlan);
  // Takes the packets for this peer id's QPs too.
  void add_peer_id(PeerId peer_id);
  void add_user(std::shared_ptr<const Fd> socket, OtherUser user) {
    add({Kind::kUser, std::move(socket), {}, {}, user});
  }
  void join(const proto::Gid& group, const proto::Gid& source);
  void leave(const proto::Gid& group);

  // Readable while any socket is.
  const Fd& readiness() const { return poller_; }
  const std::optional<RawLink>& raw_link() const { return raw_; }

  // One batch. Returns the number of packets.
  size_t receive(const ArrivalHandler& handle);
  // Counts a single packet, and explains why if it is not sound.
  bool check(Arrival& arrival);

 private:
  enum class Kind : uint8_t { kLent, kRelayed, kGroup, kUser };
  struct Inbox {
    Kind kind;
    std::shared_ptr<const Fd> socket;
    proto::Gid address;
    proto::Gid group{};  // As the program names it.
    OtherUser user = OtherUser::kNone;
  };

  std::vector<QpBlock> raw_blocks(const std::vector<PeerId>& peer_ids) const;
  void add(Inbox inbox);
  void remove_if(const std::function<bool(const Inbox&)>& is_unwanted);
  void borrow(const proto::Gid& carrier, PeerId peer_id);
  void borrow_again();
  void watch(const Fd& socket, const Inbox* inbox);
  size_t read(const Inbox* inbox, const ArrivalHandler& handle);
  bool is_sealed(const Arrival& arrival);
  void pass_on_if_sound(Arrival& arrival, const ArrivalHandler& handle);

  engine::Engine& engine_;
  engine::Shard shard_;
  Spinlock& lock_;
  unsigned interface_;
  Counters& counters_;
  uint32_t longest_run_;
  Fd poller_;
  std::optional<PortLease> lease_;
  std::vector<proto::Gid> carriers_;
  std::list<Inbox> inboxes_;
  std::optional<RawLink> raw_;
  UdpReceiver datagrams_;
  TrainReader trains_;
  proto::FlowIcrc icrc_;
};

// An IPv4 group is the last four bytes of its GID.
inline proto::Gid ip_group(const proto::Gid& group, const proto::Gid& source) {
  return source.is_ipv4() ? proto::Gid::from_ipv4(group.ipv4()) : group;
}

}  // namespace uroce::link
