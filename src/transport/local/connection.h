// Carries an RC, UC or XRC request to its target, and fails it wherever the wire would.
#pragma once

#include "engine/engine.h"
#include "engine/errands.h"
#include "engine/gather.h"
#include "engine/responder.h"
#include "transport/local/express.h"
#include "transport/local/step.h"

namespace uroce::local {

class Connection {
 public:
  Connection(engine::Engine& engine, engine::QpContext& qp, engine::Initiator initiator)
      : engine_(engine), qp_(qp), initiator_(initiator), express_(engine, qp, initiator, next_psn) {}

  Step attempt(engine::SendWqe& entry) noexcept;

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
  Step deliver(engine::Process& process, engine::SendWqe& entry, mem::LocalBytes& data);
  Step deliver_to_srq(engine::Process& process, engine::QpContext& peer, engine::SendWqe& entry, mem::LocalBytes& data);
  Step submit(const engine::Target& target, engine::SendWqe& entry, mem::LocalBytes& data);
  Status check_reverse_path(const engine::QpContext& peer) const;
  Status check_read_depth(const engine::QpContext& peer, const engine::SendWqe& entry);
  Step collect_errand(const engine::SendWqe& entry, mem::LocalBytes& data);
  Step lost(Status cause) const;
  Step refused(engine::Reply reply) const;
  QueueNumber peer_qpn() const { return QueueNumber{qp_.attr.dest_qp_num}; }
  bool reliable() const { return qp_.type != IBV_QPT_UC; }

  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::Initiator initiator_;
  Express express_;
  uint8_t peers_rnr_timer_ = 0;
  uint32_t reads_in_flight_ = 0;
  engine::PendingErrand errand_;
  engine::RecvWqe* arriving_ = nullptr;  // Always null, since messages arrive whole.
};

}  // namespace uroce::local
