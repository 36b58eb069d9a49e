// Works through a send queue in order: retries, window operations, errors and flushes.
#pragma once

#include <optional>
#include <string>

#include "transport/local/connection.h"
#include "transport/local/datagrams.h"

namespace uroce::local {

class Requester final : public engine::Transport, public engine::Task, engine::RingWaiter {
 public:
  // `own` is the initiator in this process of the QP's shard.
  Requester(engine::Engine& engine, engine::DatagramWire& wire, engine::QpContext& qp, engine::SendQueue& queue,
            engine::Initiator& own);

  void run() noexcept override;
  void stop() noexcept override;
  bool under_way() const override { return hold_.has_value() || in_ring_ != 0; }
  Psn next_psn() const override { return connection_.next_psn; }
  void start_at(Psn psn) override { connection_.next_psn = psn; }

 private:
  // Exists while the first request has been tried and is not finished.
  struct Hold {
    engine::RetryPolicy retries;
    bool is_unanswered = false;
    bool was_not_ready = false;
    Status silence{};
    std::string silence_reason{};
    engine::LocalOperation local{};
  };

  bool may_go_on();
  Step attempt(engine::SendWqe& wqe, engine::EpochGuard& epoch);
  [[gnu::cold, gnu::noinline]] Step let_others_overtake(engine::SendWqe& wqe);
  bool may_overtake(engine::SendWqe& later, engine::SendWqe& earlier) const;
  std::optional<Step> check_timers();
  Step run_locally(engine::SendWqe& wqe);
  Step wait(Step step);
  Step wait_for_receive(Instant now);
  void finish_front(Step step);
  Hold& hold();
  void end_hold();

  void on_copy_ended(Outcome outcome, Status cause, const std::byte* fetched) noexcept override;
  bool settle_before(const engine::SendWqe& wqe);

  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  engine::Shard shard_;
  uint32_t in_ring_ = 0;  // The requests at the front whose copies the target has yet to make.
  engine::RingWriter* ring_ = nullptr;
  Connection connection_;
  std::optional<Hold> hold_;
  std::unique_ptr<Datagrams> datagrams_;  // Of a UD QP.
};

}  // namespace uroce::local
