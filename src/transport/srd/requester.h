// Works through the send queue of an EFA's SRD or UD QP. A request that cannot be finished at once is set aside, and
// those behind it go on. Everything needs the lock of the QP's wire shard, which is also the QP's own.
#pragma once

#include <deque>

#include "engine/transport.h"
#include "transport/srd/delivery.h"
#include "transport/srd/wire_requester.h"

namespace uroce::srd {

class Requester final : public engine::Transport, AnswerListener, Immovable {
 public:
  // One request in `reorder_one_in` lets others overtake it; with 0, none does without need.
  // These two take the lock themselves.
  Requester(Service& service, engine::QpContext& qp, engine::SendQueue& queue, engine::Initiator& own, Limits limits,
            uint32_t reorder_one_in);
  ~Requester();

  void run() noexcept override;
  void stop() noexcept override;
  bool under_way() const override { return set_aside_ != 0; }
  Psn next_psn() const override { return first_psn_; }
  void start_at(Psn psn) override { first_psn_ = psn; }

  const engine::QpContext& qp() const { return qp_; }
  // Sends what is only being held back, since a card would have by now.
  void catch_up() noexcept;
  void fail_requests_to(AhNumber ah) noexcept;
  void on_response(const proto::Packet& packet, const engine::Route& from, Instant now) noexcept;

 private:
  class Retry final : public engine::Task {
   public:
    explicit Retry(Requester& requester) : requester_(requester) {}
    void run() noexcept override { requester_.retry(); }
    void hurry() noexcept override { requester_.catch_up(); }

   private:
    Requester& requester_;
  };

  bool is_sending() const { return qp_.state.is(IBV_QPS_RTS) || qp_.state.is(IBV_QPS_SQD); }
  void start(engine::SendWqe& wqe);
  [[gnu::noinline]] bool holds_back(const engine::SendWqe& wqe);
  void release_held();
  Request& spare();
  [[gnu::noinline]] void add_spare();
  [[gnu::noinline]] void set_aside(Request& request, const engine::SendWqe& wqe);
  [[gnu::noinline]] bool resume(Request& request);
  [[gnu::noinline]] bool follow(Request& request, Answer answer);
  bool may_wait_for_receive(Request& request, Instant now);
  bool may_wait_for_answer(Request& request, Instant now);
  [[gnu::noinline]] void send_packets(Request& request);
  void on_answer(Request& request, Answer answer, const std::byte* fetched) noexcept override;
  void withdraw(Request& request);
  void finish(Request& request, Answer answer);
  void complete(const engine::SendWqe& wqe, uint32_t posted_at, Answer answer);
  [[gnu::cold, gnu::noinline]] void complete_in_error(const engine::SendWqe& wqe, Answer answer);
  [[gnu::cold, gnu::noinline]] void complete_as_decided(const engine::SendWqe& wqe, uint32_t posted_at);
  [[gnu::noinline]] void retry() noexcept;
  void retry_waiting(size_t most_in_vain);
  void settle_rings();
  [[gnu::noinline]] void flush();
  [[gnu::noinline]] void flush_packets();
  void end_turn();

  Service& service_;
  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  engine::Initiator& own_;
  Delivery delivery_;
  uint32_t reorder_one_in_;
  Psn first_psn_{0};
  Retry retry_{*this};

  uint32_t set_aside_ = 0;  // The slots of so many requests at the queue's front are free.
  std::deque<Request> requests_;
  std::vector<Request*> free_;
  std::deque<Request*> waiting_;
  uint64_t chances_to_hold_ = 0;
  uint64_t until_next_hold_ = 1;
  Request* held_ = nullptr;
  int32_t held_for_ = 0;  // A poll takes one off, and a request that overtakes it several.
  std::optional<WireRequester> wire_;
  bool has_packets_to_flush_ = false;
  bool polls_drive_us_ = false;
};

}  // namespace uroce::srd
