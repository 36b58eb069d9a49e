// A DCI: an RC requester that is connected to the target of its first request, and goes on to the next target once all
// requests for this one have finished. Either requester sees only those. Needs the lock of the QP's wire shard.
#pragma once

#include <set>

#include "transport/local/requester.h"
#include "transport/roce/wire.h"

namespace uroce::dc {

class Initiator final : public engine::Transport, engine::Task {
 public:
  // The QP fails with the last of `streams_to_fail` streams.
  Initiator(engine::Engine& engine, roce::Wire& wire, engine::QpContext& qp, engine::SendQueue& queue,
            local::Requester& local, uint32_t streams_to_fail);

  void run() noexcept override;
  void stop() noexcept override;
  bool under_way() const override {
    return on_wire_ != nullptr ? on_wire_->requester->under_way() : local_.under_way();
  }
  Psn next_psn() const override { return on_wire_ != nullptr ? on_wire_->requester->next_psn() : local_.next_psn(); }
  void start_at(Psn /*psn*/) override {}  // Each connection begins at 0.
  // False if it has not failed.
  bool reset_stream(uint16_t stream) { return failed_streams_.erase(stream) != 0; }

 private:
  uint32_t admitted() const { return std::max(static_cast<int32_t>(admitted_until_ - queue_.finished()), 0); }
  bool admit();
  bool suits_connection(const engine::SendWqe& entry) const;
  bool connect_for(engine::SendWqe& entry);
  void disconnect();
  void run_requester();
  bool fail_stream(const engine::SendWqe& entry);
  roce::WireShard& wire_shard() { return wire_.shard_of(qp_.qpn); }

  engine::Engine& engine_;
  roce::Wire& wire_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  local::Requester& local_;
  engine::Shard shard_ = engine::wire_shard_of(qp_.qpn);
  uint32_t streams_to_fail_;
  std::set<uint16_t> failed_streams_;
  uint32_t admitted_until_ = 0;  // A position in the queue.
  uint16_t stream_ = 0;          // Of the requests that are admitted.
  bool is_connected_ = false;
  roce::Connections::Connection* on_wire_ = nullptr;
  Instant last_on_wire_at_{};
};

}  // namespace uroce::dc
