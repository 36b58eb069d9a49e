#include "transport/dc/initiator.h"

namespace uroce::dc {

Initiator::Initiator(engine::Engine& engine, roce::Wire& wire, engine::QpContext& qp, engine::SendQueue& queue,
                     local::Requester& local, uint32_t streams_to_fail)
    : engine_(engine), wire_(wire), qp_(qp), queue_(queue), local_(local), streams_to_fail_(streams_to_fail) {
  qp.dc_connection = static_cast<uint32_t>(random_bits());
  qp.fail_stream = [this](const engine::SendWqe& entry) { return fail_stream(entry); };
}

void Initiator::run() noexcept {
  qp_.awaits_drain = false;
  for (bool may_go_on = true; may_go_on;) {
    queue_.hide(0);
    may_go_on = qp_.state == IBV_QPS_RTS && admit();
    run_requester();
    may_go_on = may_go_on && queue_.unfinished() == 0 && queue_.hidden() != 0;
  }
  qp_.awaits_drain = queue_.hidden() != 0;
  qp_.awaits_drain ? engine_.shards().retry_soon(shard_, *this, Clock::now() + engine::kStandInDelay)
                   : engine_.shards().remove(shard_, *this);
}

// Hides the requests that have to wait for another connection. False if the first has to wait for contact.
bool Initiator::admit() {
  while (admitted() == 0 && queue_.unfinished() != 0 && failed_streams_.contains(queue_.front().datagram().stream))
    queue_.finish_front(IBV_WC_WR_FLUSH_ERR);
  const uint32_t waiting = queue_.unfinished();
  uint32_t count = admitted();
  if (count == 0 && waiting != 0) {
    if (on_wire_ != nullptr && Clock::now() > last_on_wire_at_ + roce::kDcMemory / 10) is_connected_ = false;
    stream_ = queue_.front().datagram().stream;
    if (!is_connected_) disconnect();
    if (!suits_connection(queue_.front()) && !connect_for(queue_.front())) {
      queue_.hide(waiting);
      return false;
    }
  }
  while (count < waiting && suits_connection(queue_.behind_front(count))) ++count;
  admitted_until_ = queue_.finished() + count;
  queue_.hide(waiting - count);
  return true;
}

bool Initiator::suits_connection(const engine::SendWqe& entry) const {
  const engine::SendWqe::Datagram& to = entry.datagram();
  if (to.stream != stream_ || failed_streams_.contains(to.stream)) return false;
  if (entry.info().is_local()) return true;
  const proto::NetworkHeader& header = to.route.header;
  return is_connected_ && to.qpn.raw() == qp_.attr.dest_qp_num && to.dc_key == qp_.dc_key &&
         header.destination == qp_.route.header.destination && header.source == qp_.route.header.source &&
         header.is_grh == qp_.route.header.is_grh;
}

bool Initiator::connect_for(engine::SendWqe& entry) {
  using enum engine::DatagramWire::Choice;
  engine::SendWqe::Datagram& to = entry.datagram();
  const engine::Contact contact = to.route.is_local() && !wire_.is_other_users(to.qpn.peer_id())
                                      ? engine_.peers().reach(to.qpn.peer_id())
                                      : engine::Contact{};
  if (contact.process == nullptr && contact.pending) return false;
  const auto way = wire_.choose_unpaced(qp_, to, contact.process);
  if (way == kNotYet) return false;

  disconnect();
  const Endpoint own_port = qp_.route.from;
  qp_.route = to.route;
  qp_.route.from = own_port;
  qp_.route.on_wire = way == kWire;
  qp_.attr.dest_qp_num = to.qpn.raw();
  qp_.attr.sq_psn = 0;
  qp_.dc_key = to.dc_key;
  ++qp_.dc_connection;
  ++qp_.revision;
  if (way == kWire) on_wire_ = &wire_shard().connections().open(qp_, &queue_);
  is_connected_ = true;
  return true;
}

void Initiator::disconnect() {
  is_connected_ = false;
  local_.stop();
  local_.start_at(Psn{0});
  if (on_wire_ == nullptr) return;
  wire_shard().connections().close(*std::exchange(on_wire_, nullptr), Clock::now());
  wire_shard().finish_turn();
}

void Initiator::run_requester() {
  if (on_wire_ == nullptr) return local_.run();
  if (queue_.unfinished() != 0) last_on_wire_at_ = Clock::now();
  wire_shard().run(*on_wire_);
}

// The requester is in the middle of its work, so the rest is left to our next run.
bool Initiator::fail_stream(const engine::SendWqe& entry) {
  failed_streams_.insert(entry.datagram().stream);
  if (failed_streams_.size() >= streams_to_fail_) return false;
  is_connected_ = false;
  admitted_until_ = queue_.finished() + 1;
  queue_.hide(queue_.unfinished() + queue_.hidden() - 1);
  engine_.self().signal(qp_.id);
  return true;
}

void Initiator::stop() noexcept {
  disconnect();
  engine_.shards().remove(shard_, *this);
  failed_streams_.clear();
  admitted_until_ = 0;
  qp_.awaits_drain = false;
}

}  // namespace uroce::dc
