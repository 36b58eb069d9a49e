// Works through a send queue in order: retries and their limits, window operations, errors and flushes.
#pragma once

#include <optional>
#include <string>

#include "transport/local/backlog.h"
#include "transport/local/connection.h"
#include "transport/local/datagrams.h"

namespace uroce::local {

class Requester final : public engine::Transport, Immovable {
 public:
  Requester(engine::Engine& engine, Backlog& backlog, engine::DatagramWire& wire, engine::QpContext& qp,
            engine::SendQueue& queue, engine::Shard shard);

  void run() noexcept override;
  void stop() noexcept override;
  bool under_way() const override { return hold_.has_value(); }
  Psn next_psn() const override { return connection_.next_psn; }
  void start_at(Psn psn) override { connection_.next_psn = psn; }
  // Each run() closes it, since the QP may have changed.
  Express& express() { return connection_.express(); }

 private:
  // Exists while the first request has been tried and is not finished.
  struct Hold {
    std::optional<Instant> rnr_deadline;
    std::optional<Instant> timeout_at;
    Instant complain_at = kNever;
    uint8_t retries_left;
    Status silence;
    std::string silence_reason;
    engine::LocalOperation local;
  };

  Step attempt(engine::SendWqe& entry);
  Step run_locally(const engine::SendWqe& entry);
  Step wait(Step step);
  Step wait_for_receive(Instant now);
  Step wait_for_timeout(Instant now);
  Hold& hold();

  void end_hold();

  engine::Engine& engine_;
  Backlog& backlog_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  engine::Shard shard_;
  Connection connection_;
  Datagrams datagrams_;
  std::optional<Hold> hold_;
  Backlog::Ticket ticket_{this};
};

}  // namespace uroce::local
