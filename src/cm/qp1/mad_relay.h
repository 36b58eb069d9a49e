// Carries QP1's packets among the processes of one host. The holder of port 4791 takes part as PeerId::kNone.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <unordered_map>

#include "base/system.h"
#include "proto/cm_message.h"
#include "proto/frame.h"

namespace uroce::cm {

// A change to this needs a new name for the relays' sockets, and for the holder.
struct LocalMad {
  // A kernel closes the connections of a process that dies. Here each process hands the closing MAD to one that
  // will outlive it: a kAtDeath is delivered only when its sender is gone, and replaces the last one of that key.
  // To another user, a process first says what its peer id is, in the top byte of the key of a kIntroduction.
  enum class Kind : uint32_t { kLocal, kFromWire, kAtDeath, kRevocation, kIntroduction };
  Kind kind;
  proto::CommId key;
  uint32_t interface;
  proto::Envelope envelope;
  uint32_t size;
  std::array<std::byte, proto::kMadPacketBytes> bytes;
};
static_assert(std::has_unique_object_representations_v<LocalMad>);

class MadRelay : Immovable {
 public:
  using Handler = std::function<void(LocalMad&, OtherUser sender)>;

  explicit MadRelay(PeerId peer_id);

  // Never blocks. False if that process has no MAD relay.
  bool post(PeerId to, const LocalMad& local_mad, OtherUser user = OtherUser::kNone);
  // Readable while serve() has work.
  const Fd& readiness() const { return poller_; }
  void serve(const Handler& handle);

 private:
  struct Outbound {
    Fd socket;
    std::deque<LocalMad> waiting;
  };
  struct Inbound {
    Fd socket;
    uid_t caller;
    bool is_trusted;
    OtherUser user = OtherUser::kNone;  // Once it has introduced itself.
    std::unordered_map<proto::CommId, LocalMad> mads_at_death{};
  };

  void watch(int operation, const Fd& socket, uint32_t events) const;
  bool send_waiting(Outbound& link) const;
  void accept();
  static bool admit(Inbound& link, const LocalMad& local_mad);
  void read(Inbound& link, const Handler& handle);

  PeerId peer_id_;
  Fd poller_;
  Fd listener_;
  std::map<std::pair<PeerId, OtherUser>, Outbound> outbound_;
  std::map<int, Inbound> inbound_;
};

}  // namespace uroce::cm
