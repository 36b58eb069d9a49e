// Works through a send queue in order: retries and their limits, window operations, errors and flushes.
#pragma once

#include <optional>
#include <string>

#include "direct/backlog.h"
#include "direct/connection.h"
#include "direct/datagrams.h"

namespace uroce::direct {

class Requester final : public nic::Transport, Immovable {
 public:
  Requester(nic::Nic& nic, Backlog& backlog, nic::DatagramWire& wire, nic::QpContext& qp, nic::SendQueue& queue,
            nic::Stripe stripe);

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
    nic::LocalOperation local;
  };

  Step attempt(nic::SendEntry& entry);
  Step run_locally(const nic::SendEntry& entry);
  Step wait(Step step);
  Step wait_for_receive(Instant now);
  Step wait_for_timeout(Instant now);
  Hold& hold();

  void end_hold();

  nic::Nic& nic_;
  Backlog& backlog_;
  nic::QpContext& qp_;
  nic::SendQueue& queue_;
  nic::Stripe stripe_;
  Connection connection_;
  Datagrams datagrams_;
  std::optional<Hold> hold_;
  Backlog::Ticket ticket_{this};
};

}  // namespace uroce::direct
