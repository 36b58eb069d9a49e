// Completion queues and their channels.
#pragma once

#include "base/efadv_abi.h"
#include "engine/completion_queue.h"
#include "inspect/fault/chaos.h"
#include "verbs/domains.h"
#include "verbs/idling.h"
#include "verbs/vendor_rings.h"
#include "verbs/wakeup_watch.h"

namespace uroce::verbs {

class Cq;

class CompChannel final : public Object, public ibv_comp_channel {
 public:
  using Public = ibv_comp_channel;
  static constexpr std::string_view kName = "completion channel";
  explicit CompChannel(Context& context)
      : Object(context),
        ibv_comp_channel{&context.context, -1, 0},
        runtime_(context.runtime()),
        events_(context.engine()) {
    fd = descriptor();
  }
  engine::CompletionChannel& events() { return events_; }
  bool inherited() const { return runtime_.inherited(); }

  int descriptor() const { return events_.counter().descriptor(); }
  // After reading that record from the descriptor. Empty if the event was withdrawn in between.
  [[gnu::noinline]] std::optional<ibv_cq*> pop(uint64_t record) noexcept;

  // For a CQ that has a ring. Its program may read the descriptor itself, and expects the CQ's address, as Linux gives
  // it.
  void signal_by_address(Cq& cq);
  void withdraw_by_address(Cq& cq);
  bool has_unread_events() const { return events_.counter().has_unread(); }

 private:
  Runtime& runtime_;
  engine::CompletionChannel events_;
  std::mutex mutex_;
  std::set<uint64_t> addresses_;  // That the descriptor may hold.
};

class Cq final : public Object, public ibv_cq_ex, public efadv::CqCalls, public engine::EventHandler {
 public:
  using Public = ibv_cq;
  static constexpr std::string_view kName = "CQ";
  Cq(Context& context, const ibv_cq_init_attr_ex& attr, const ibv_cq_ex& operations,
     std::optional<uint16_t> entry_bytes);
  ~Cq() override;

  ibv_cq* as_public() { return ibv_cq_ex_to_cq(this); }
  static Cq& of(ibv_cq* pointer) { return *static_cast<Cq*>(reinterpret_cast<ibv_cq_ex*>(pointer)); }

  engine::CompletionQueue& queue() { return queue_; }
  engine::Shard shard() const { return shard_.shard(); }
  bool inherited() const { return runtime_.inherited(); }

  int poll(std::span<ibv_wc> completions, engine::CqeDetail* detail = nullptr) noexcept {
    idling_.before_poll([this](Duration longest) { doze(longest); });
    runtime_.engine().shards().drive();
    queue_.serve_rings(completions.size());
    const bool wired =
        (wire_shards_.load(std::memory_order_relaxed) & runtime_.wire().running_shards()) != 0 && reads_sockets();
    if (wired && queue_.looks_empty()) for_each_wire_shard(std::mem_fn(&roce::WireShard::drive));
    const int count = queue_.looks_empty() ? 0 : queue_.take(completions, detail);
    if (wired) for_each_wire_shard([&](roce::WireShard& shard) { shard.note_poll(count != 0); });
    idling_.after_poll(count != 0, wired);
    return count;
  }

  // For the engine thread, on behalf of a program that reads a ring.
  int collect(std::span<ibv_wc> completions, engine::CqeDetail* detail = nullptr) noexcept {
    runtime_.engine().shards().drive();
    queue_.serve_rings(completions.size());
    return queue_.looks_empty() ? 0 : queue_.take(completions, detail);
  }
  std::unique_ptr<CqRing>& ring() { return ring_; }
  // These two are for ConnectX's.
  uint16_t entry_bytes() const { return entry_bytes_; }
  bool ignores_overruns() const { return ignores_overruns_; }
  CompChannel* comp_channel() const { return channel_.get(); }

  Status check_arming(bool solicited_only) const noexcept {
    return is_choosy_about_arming_ ? objection_to_arming(solicited_only) : Status{};
  }
  // The program is about to sleep, so it will neither be reading the sockets nor looking after its requests.
  void arm(bool solicited_only, const void* armed_from) noexcept {
    if (chaos::is_on()) [[unlikely]]
      arm_late();
    queue_.arm(solicited_only);
    if (channel_) wakeup_watch_.on_arming(solicited_only, armed_from);
    idling_.note_pause();
    runtime_.engine().shards().hurry();
    for_each_wire_shard(std::mem_fn(&roce::WireShard::before_sleep));
  }
  // Their packets can lead to completions here.
  void add_wire_shards(roce::ShardSet shards) { wire_shards_ |= shards; }

  // It has what the program is spinning for.
  bool is_about_to_be_polled() const { return idling_.is_spinning() && !queue_.looks_empty(); }
  void note_poller_gone() { idling_.note_pause(); }

  // What ibv_start_poll and ibv_next_poll found.
  struct Cursor {
    Spinlock lock;
    ibv_wc wc{};
    engine::CqeDetail detail{};
    ibv_wc of_engine{};  // On EFA, which tells more than wc holds.
  };
  Cursor& cursor() { return cursor_; }

  void resize(int entries);
  void moderate(const ibv_modify_cq_attr& attr);
  // After a producer has died.
  void recover();
  void count_event() { completion_debt_.add(); }

  // By a fault, or as a ring is overrun. False if it has overflowed already.
  bool overflow_now(Status cause);
  void handle_events() override;
  void retire() override;
  int32_t events_owed() const override {
    return std::max(completion_debt_.owed(), 0) + std::max(async_debt_.owed(), 0);
  }
  bool uses(const Object& other) const override { return other.is_among(channel_, parent_domain_); }

 private:
  // A few polls of an armed CQ are the last before a sleep.
  bool reads_sockets() const { return !queue_.is_armed() || idling_.is_spinning(); }
  template <class Callback>
  void for_each_wire_shard(Callback visit) {
    runtime_.wire().for_each(wire_shards_.load(std::memory_order_relaxed), visit);
  }
  [[gnu::noinline]] void doze(Duration longest) noexcept;
  [[gnu::noinline]] Status objection_to_arming(bool solicited_only) const noexcept;
  [[gnu::cold, gnu::noinline]] void arm_late() noexcept;
  void release_held_back_event();
  void fail(Status cause);

  Runtime& runtime_;
  Use<CompChannel> channel_;
  Use<Pd> parent_domain_;
  Quota quota_;
  engine::CompletionQueue queue_;
  Idling idling_;
  std::atomic<roce::ShardSet> wire_shards_ = 0;
  engine::Shards::Lease shard_;
  Cursor cursor_;
  WakeupWatch wakeup_watch_{runtime_.engine(), queue_};
  std::atomic<uint64_t> armings_ = 0;  // Counted only under --chaos.
  EventDebt completion_debt_{comp_events_completed};
  EventDebt async_debt_{async_events_completed};
  Duration moderation_period_{};
  Instant event_due_ = kNever;
  bool has_failed_ = false;
  bool is_choosy_about_arming_ = false;
  bool ignores_overruns_ = false;
  uint16_t entry_bytes_ = 0;
  std::unique_ptr<CqRing> ring_;
};

}  // namespace uroce::verbs
