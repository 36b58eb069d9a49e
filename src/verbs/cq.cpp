#include "verbs/cq.h"

#include "verbs/capacity.h"
#include "verbs/mlx5.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

constexpr uint64_t kTimestamps = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

uint64_t offered_wc_flags(const Profile& profile) {
  if (profile.completion_timestamp_mask == 0) return IBV_WC_STANDARD_FLAGS;
  return IBV_WC_STANDARD_FLAGS |
         (profile.hca_core_clock != 0 ? kTimestamps : uint64_t{IBV_WC_EX_WITH_COMPLETION_TIMESTAMP});
}

}  // namespace

std::optional<ibv_cq*> CompChannel::pop(uint64_t record) noexcept {
  if (record != EventCounter::kOne) {
    const std::lock_guard lock{mutex_};
    if (!addresses_.contains(record)) return std::nullopt;
    auto* named = reinterpret_cast<ibv_cq*>(pointer_to(record));
    Cq::of(named).count_event();
    return named;
  }
  std::optional<ibv_cq*> found;
  events_.take_event([&](engine::CompletionQueue& queue) {
    Cq& cq = *static_cast<Cq*>(queue.handler());
    cq.count_event();
    found = cq.as_public();
  });
  return found;
}

void CompChannel::signal_by_address(Cq& cq) {
  const std::lock_guard lock{mutex_};
  events_.counter().add(*addresses_.insert(address_of(cq.as_public())).first);
}

void CompChannel::withdraw_by_address(Cq& cq) {
  const std::lock_guard lock{mutex_};
  if (addresses_.erase(address_of(cq.as_public())) == 0) return;
  while (events_.counter().take_back(address_of(cq.as_public()))) {
  }
}

Cq::Cq(Context& context, const ibv_cq_init_attr_ex& attr, const ibv_cq_ex& operations,
       std::optional<uint16_t> entry_bytes)
    : Object(context),
      ibv_cq_ex(operations),
      efadv::CqCalls{},
      runtime_(context.runtime()),
      channel_(attr.channel == nullptr ? nullptr : &context.objects().find<CompChannel>(attr.channel, context)),
      parent_domain_((attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) == 0
                         ? nullptr
                         : &context.objects().find<Pd>(attr.parent_domain, context)),
      quota_(context.device(), Resource::kCq),
      queue_(context.engine(), cq_capacity(context.profile(), static_cast<int32_t>(attr.cqe)),
             (attr.wc_flags & kTimestamps) != 0, channel_ ? &channel_->events() : nullptr, this),
      shard_(context.engine().shards()) {
  check_flags(attr.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD, "comp_mask");
  check_supported(attr.wc_flags, offered_wc_flags(context.profile()), "wc_flags");
  const uint32_t flags = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? attr.flags : 0;
  check_supported(
      flags,
      IBV_CREATE_CQ_ATTR_SINGLE_THREADED | (context.profile().serves_libmlx5() ? IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN : 0),
      "flags");
  ignores_overruns_ = (flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0;
  entry_bytes_ = cqe_bytes(context.profile(), entry_bytes);
  check_ring_memory(context.profile(), "MLX_CQ_ALLOC_TYPE");
  if (attr.comp_vector >= context.profile().num_comp_vectors) {
    refuse(rule::kCompVector, "comp_vector is {}, num_comp_vectors is {}", static_cast<int>(attr.comp_vector),
           context.profile().num_comp_vectors);
  }
  this->context = &context.context;
  channel = attr.channel;
  cq_context = attr.cq_context;
  handle = id();
  cqe = static_cast<int>(queue_.capacity());
  is_choosy_about_arming_ = !objection_to_arming(true).ok();
  if (channel_) ++channel_->refcnt;
  if (inspect::Audit* audit = runtime_.audit()) audit->add_cq(as_public(), attr.cqe);
}

Cq::~Cq() {
  if (channel_) --channel_->refcnt;
}

Status Cq::objection_to_arming(bool solicited_only) const noexcept {
  const Profile& profile = owner().profile();
  if (solicited_only && !profile.ignores(rule::kArmSolicited))
    return reject(rule::kArmSolicited, "solicited_only is set, and this NIC raises its event for every completion");
  if (!channel_ && !profile.ignores(rule::kArmChannel))
    return reject(rule::kArmChannel, "the CQ was created with a NULL channel");
  return {};
}

void Cq::doze(Duration longest) noexcept {
  if (queue_.looks_empty()) runtime_.wire().await_answers(wire_shards_, Clock::now() + longest);
}

// Whatever is on its way completes between the program's last poll and the arming.
void Cq::arm_late() noexcept {
  using namespace std::chrono_literals;
  chaos::Choice choice{chaos::Freedom::kLateArming, id(), ++armings_};
  if (!channel_ || choice.one_in(2)) return;
  const auto delay = choice.delay(400us);
  choice.take(QpId::kNone, "the arming of CQ {} took effect {} us after its call", id(), delay.count());
  for (const Instant end = Clock::now() + delay; Clock::now() < end;) {
    chaos::pause();
    runtime_.engine().shards().drive();
    if (runtime_.wire().active()) for_each_wire_shard(std::mem_fn(&roce::WireShard::drive));
  }
}

void Cq::retire() {
  ring_.reset();
  queue_.retire();
  owner().events().withdraw(async_debt_);
}

void Cq::resize(int entries) {
  check_offered(owner().profile(), OptionalVerb::kResizeCq);
  const uint32_t capacity = cq_capacity(owner().profile(), entries);
  if (!(ring_ ? ring_->resize(capacity) : queue_.resize(capacity)))
    refuse(rule::kCqSize, "cqe is {}, and the CQ holds more completions than that\n  fix: poll them first", entries);
  cqe = static_cast<int>(capacity);
}

void Cq::moderate(const ibv_modify_cq_attr& attr) {
  const Profile& profile = owner().profile();
  if (profile.max_cq_count == 0)
    refuse(rule::kUnsupported, "cq_mod_caps.max_cq_count is 0: this device has no CQ moderation");
  check_flags(attr.attr_mask, IBV_CQ_ATTR_MODERATE, "attr_mask");
  if (attr.attr_mask == 0) return;
  const auto [count, period] = attr.moderate;
  if (period > profile.max_cq_period)
    refuse(rule::kBadArgument, "cq_period is {}, max_cq_period is {}", period, profile.max_cq_period);
  if (count > profile.max_cq_count)
    refuse(rule::kBadArgument, "cq_count is {}, max_cq_count is {}", count, profile.max_cq_count);
  moderation_period_ = std::chrono::microseconds{period};
  queue_.shared().moderation = period == 0 ? 0 : count;
}

void Cq::handle_events() {
  release_held_back_event();
  queue_.look_after_events(false);
  if (channel_) wakeup_watch_.look(channel_->descriptor());
  const uint32_t failure = queue_.shared().failure;
  if (failure == 0 || has_failed_) return;
  const Status cause = failure == engine::SharedCq::kOverflowed
                           ? reject(rule::kCqOverflow, "all {} entries were waiting to be polled", cqe)
                           : runtime_.engine().self().garbled("a CQ");
  diag::note_subject(owner().device().index());
  if (ignores_overruns_ && failure == engine::SharedCq::kOverflowed) {
    has_failed_ = true;
    return explain(diag::Origin::created_at(created_at()), cause,
                   "completions are being lost, and with IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN no event says so");
  }
  explain(diag::Origin::created_at(created_at()), cause,
          "IBV_EVENT_CQ_ERR: a completion was lost, and the CQ's QPs have failed");
  fail(cause);
}

void Cq::release_held_back_event() {
  const Instant now = Clock::now();
  if (queue_.shared().held_back == 0) {
    event_due_ = kNever;
  } else if (event_due_ == kNever) {
    event_due_ = now + moderation_period_;
    runtime_.engine().remind(queue_.address().id, event_due_);
  } else if (event_due_ <= now) {
    event_due_ = kNever;
    queue_.raise_event();
  }
}

bool Cq::overflow_now(Status cause) {
  if (queue_.shared().failure.exchange(engine::SharedCq::kOverflowed) != 0) return false;
  fail(cause);
  return true;
}

void Cq::fail(Status cause) {
  has_failed_ = true;
  owner().events().push({{.cq = as_public()}, IBV_EVENT_CQ_ERR}, async_debt_);
  owner().objects().for_each<Qp>([&](Qp& qp) { qp.fail_if_using(*this, cause); });
}

void Cq::recover() {
  queue_.with_receives([](const auto&) {});
  queue_.look_after_events(true);
  if (!queue_.looks_empty()) queue_.raise_event();
}

}  // namespace uroce::verbs
