// Who has which port of the connection manager. Each claim is a lock on one far byte of the network namespace's own
// file, so it needs no descriptor, any process can find its holder, and the kernel drops it when that holder dies.
// Each user has their own ports, and every listener also makes itself known to the other users.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "base/ids.h"
#include "base/system.h"
#include "proto/cm_message.h"

namespace uroce::cm {

struct CmBinding {
  uint16_t space;  // An rdma_port_space.
  uint16_t port;
  proto::Gid address;  // :: or 0.0.0.0 for all of that family.
  bool also_ipv4;      // Of ::.

  bool is_wildcard() const;
  bool covers(const proto::Gid& destination) const;
};

class CmPorts : Immovable {
 public:
  // Claims that are all reusable may overlap.
  enum class Use : uint8_t { kExclusive, kListening, kReusable, kOutgoing };

  class Claim : Immovable {
   public:
    explicit Claim(CmPorts& ports) : ports_(ports) {}
    ~Claim() { release(); }

    // Replaces what was claimed before. False, with nothing changed, if the port is taken.
    bool take(const CmBinding& binding, Use use);
    // Each gives the port, or nothing if none is left.
    std::optional<uint16_t> take_any(CmBinding binding, Use use);
    // For one end of an outgoing connection. Cheap, since processes take these ports in blocks.
    std::optional<uint16_t> take_outgoing(CmBinding binding);
    void release();

   private:
    CmPorts& ports_;
    std::vector<uint64_t> offsets_;
    bool locked_ = false;
  };

  explicit CmPorts(PeerId peer_id);

  // The process that listens for this request, or PeerId::kNone.
  PeerId listener_for(const proto::CmMessage& request) const;
  // Those of any user that say they do. Any process can claim that for any peer id.
  std::vector<PeerId> listeners_on_host(const proto::CmMessage& request) const;
  // Whether a process of this user has the port, perhaps without listening yet.
  bool is_bound(const proto::CmMessage& request) const;

 private:
  struct Range {
    uint64_t first;
    uint64_t size;
  };
  std::optional<uint64_t> others_claim_in(Range range) const;
  void list_claimers(Range whole, std::vector<PeerId>& found) const;
  std::optional<uint64_t> own_claim_in(Range range) const;
  static std::vector<Range> rivals_of(const CmBinding& binding, Use use);
  void set_lock(uint64_t offset, short type) const;
  void add(const std::vector<uint64_t>& offsets, bool locked);
  void remove(const std::vector<uint64_t>& offsets, bool locked);
  std::vector<uint64_t> offsets_of(const CmBinding& binding, Use use) const;
  bool take_block();

  PeerId peer_id_;
  Fd file_;
  std::multiset<uint64_t> own_;
  std::vector<uint16_t> outgoing_ports_;
  size_t next_outgoing_ = 0;
};

}  // namespace uroce::cm
