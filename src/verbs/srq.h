#pragma once

#include "verbs/cq.h"

namespace uroce::verbs {

// Posts a chain until one is refused, and leaves `wr` there.
inline Status post_receives(engine::ReceiveQueue& queue, ibv_recv_wr*& wr) noexcept {
  for (; wr != nullptr; wr = wr->next) {
    if (const Status status = queue.post(*wr); !status.ok()) [[unlikely]]
      return status;
  }
  return {};
}

class Srq final : public Object, public ibv_srq, public engine::EventHandler {
 public:
  using Public = ibv_srq;
  static constexpr std::string_view kName = "SRQ";
  // Writes the granted sizes back.
  Srq(Context& context, ibv_srq_init_attr_ex& attr);

  engine::ReceiveQueue& queue() { return queue_; }
  const engine::Inbox& inbox() const { return inbox_; }
  bool is_xrc() const { return static_cast<bool>(xrcd_); }
  uint32_t number() const;
  bool inherited() const { return runtime_.inherited(); }

  Status post(ibv_recv_wr*& wr) noexcept {
    const ScopedLock lock{queue_.lock()};
    return post_receives(queue_, wr);
  }
  std::unique_ptr<WorkRings>& ring() { return ring_; }
  void modify(const ibv_srq_attr& attr, int mask);
  ibv_srq_attr query() const;

  // By a fault, or for what its ring holds.
  void fail() { owner().events().push({{.srq = this}, IBV_EVENT_SRQ_ERR}, debt_); }
  void handle_events() override;
  void retire() override;
  int32_t events_owed() const override { return debt_.owed(); }
  bool uses(const Object& other) const override { return other.is_among(pd_, xrcd_, cq_); }

 private:
  Runtime& runtime_;
  Quota quota_;
  Use<Pd> pd_;
  Use<Xrcd> xrcd_;
  Use<Cq> cq_;
  engine::Engine::Entry<SrqId> id_;
  engine::ReceiveQueue queue_;
  engine::Inbox inbox_{};
  std::optional<engine::Engine::XrcEntry> xrc_entry_;
  EventDebt debt_{events_completed};
  std::unique_ptr<WorkRings> ring_;
};

}  // namespace uroce::verbs
