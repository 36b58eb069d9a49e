// Works through a send queue in order: retries and their limits, window operations, errors and flushes.
#pragma once

#include <optional>
#include <string>

#include "direct/backlog.h"
#include "direct/connection.h"
#include "direct/datagrams.h"

namespace uroce::direct {

// Every call needs the stripe's lock.
class Requester : Immovable {
 public:
  Requester(nic::Nic& nic, Backlog& backlog, nic::QpContext& qp, nic::SendQueue& queue, nic::Stripe stripe);

  // Does all that can be done now, and arranges to be called again for the rest.
  void run() noexcept;
  // Forgets the request that is under way. Must precede destruction.
  void stop() noexcept;

  bool under_way() const { return hold_.has_value(); }
  Psn& next_psn() { return connection_.next_psn; }

 private:
  // Exists while the first request has been tried and is not finished.
  struct Hold {
    std::optional<Instant> rnr_deadline;
    std::optional<Instant> timeout_at;
    uint8_t retries_left = 0;
    Status silence;
    std::string silence_reason;
    std::optional<nic::Visitors::Snapshot> revoked;
  };

  Step attempt(nic::SendEntry& entry);
  Step run_locally(const nic::SendEntry& entry);
  Step wait(Step step);
  Step wait_for_receive(Instant now);
  Step wait_for_timeout(Instant now);
  Hold& hold();
  void fail(const nic::SendEntry& entry, Step step);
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
