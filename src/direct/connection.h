// Carries an RC, UC or XRC request to its target, and fails it wherever the wire would.
#pragma once

#include "direct/express.h"
#include "direct/step.h"
#include "nic/errands.h"
#include "nic/gather.h"
#include "nic/nic.h"
#include "nic/responder.h"

namespace uroce::direct {

class Connection {
 public:
  Connection(nic::Nic& nic, nic::QpContext& qp, nic::Visitor visitor)
      : nic_(nic), qp_(qp), visitor_(visitor), express_(nic, qp, visitor, next_psn) {}

  Step attempt(nic::SendEntry& entry) noexcept;

  // Requests that are posted together would be in flight together.
  void begin_burst() {
    reads_in_flight_ = 0;
    express_.close();
  }
  Express& express() { return express_; }
  // Gives up the request that is under way.
  void abandon() noexcept { errand_.abandon(); }

  // As if it had refused a request with this status.
  [[gnu::cold]] void fail_peer(ibv_wc_status status) noexcept;

  Psn next_psn{0};
  uint8_t peers_rnr_timer() const { return peers_rnr_timer_; }

 private:
  Step deliver(nic::Node& node, nic::SendEntry& entry, memory::LocalBytes& data);
  Step deliver_to_srq(nic::Node& node, nic::QpContext& peer, nic::SendEntry& entry, memory::LocalBytes& data);
  Step submit(const nic::Target& target, nic::SendEntry& entry, memory::LocalBytes& data);
  Status check_reverse_path(const nic::QpContext& peer) const;
  Status check_read_depth(const nic::QpContext& peer, const nic::SendEntry& entry);
  Step collect_errand(const nic::SendEntry& entry, memory::LocalBytes& data);
  Step lost(Status cause) const;
  Step refused(nic::Reply reply) const;
  QueueNumber peer_qpn() const { return QueueNumber{qp_.attr.dest_qp_num}; }
  bool reliable() const { return qp_.type != IBV_QPT_UC; }

  nic::Nic& nic_;
  nic::QpContext& qp_;
  nic::Visitor visitor_;
  Express express_;
  uint8_t peers_rnr_timer_ = 0;
  uint32_t reads_in_flight_ = 0;
  nic::PendingErrand errand_;
  nic::ReceiveEntry* arriving_ = nullptr;  // Always null, since messages arrive whole.
};

}  // namespace uroce::direct
