#include "verbs/xrc_receive_qp.h"

#include "engine/failure.h"
#include "verbs/qp_entry.h"

namespace uroce::verbs {
namespace {

using SharedAttributes = shm::Sealed<engine::QpAttributes>;

// Owns itself, since the last handle may be in another process.
class Home final : public engine::EventHandler {
 public:
  Home(Context& context, XrcdId domain)
      : runtime_(context.runtime()),
        attributes_(context.engine().heap().allocate(sizeof(SharedAttributes))),
        entry_(context, IBV_QPT_XRC_RECV),
        qp_(entry_.context()) {
    qp_.xrcd = domain;
    qp_.shared.handles = 1;
    qp_.extension = attributes_.offset();
    attributes_.as<SharedAttributes>()->write(qp_);
    entry_.publish(*this);
  }
  QueueNumber number() const { return qp_.qpn; }

  void handle_events() override {
    engine::Engine& engine = runtime_.engine();
    if (const uint32_t events = qp_.shared.events.exchange(0); events != 0) {
      engine::explain_failure(engine.self(), qp_, symptom_of(events));
      runtime_.objects().for_each<XrcReceiveQp>([&](XrcReceiveQp& handle) {
        if (uroce::qp_id(handle.owner().device().index(), QueueNumber{handle.qp_base.qp_num}) == qp_.id)
          handle.raise(events);
      });
    }
    if (qp_.shared.handles == 0 && !before_end_) {
      qp_.state.store(IBV_QPS_RESET);
      before_end_ = engine.begin_grace(engine::Scope::of_qp(qp_.id));
    }
    follow_changes();
    if (!before_end_) return;
    if (!before_end_->has_ended("the end of an XRC receive QP"))
      return engine.handle_events_by(Clock::now() + engine::kStandInDelay, qp_.id);
    delete this;
  }

 private:
  void follow_changes() {
    const bool receives = engine::can_receive(qp_.state);
    if (!receives) on_wire_.reset();
    if (engine::QpAttributes attributes{};
        attributes_.as<SharedAttributes>()->read(attributes) == shm::Reading::kSound) {
      const ScopedLock lock{runtime_.engine().lock_of(engine::wire_shard_of(qp_.qpn))};
      static_cast<engine::QpAttributes&>(qp_) = attributes;
    }
    if (receives && qp_.route.on_wire && !on_wire_) on_wire_.emplace(runtime_.wire(), qp_, nullptr);
  }

  Runtime& runtime_;
  shm::Heap::Block attributes_;
  QpEntry entry_;
  engine::QpContext& qp_;
  std::optional<roce::Wire::Attachment> on_wire_;
  std::optional<engine::Grace> before_end_;
};

}  // namespace

XrcReceiveQp::XrcReceiveQp(Context& context, ibv_qp_init_attr_ex& attr)
    : QpHandle(context, {}, IBV_QPT_XRC_RECV, attr.qp_context),
      xrcd_(
          &context.objects().find<Xrcd>((attr.comp_mask & IBV_QP_INIT_ATTR_XRCD) != 0 ? attr.xrcd : nullptr, context)),
      number_((new Home{context, xrcd_->domain()})->number()) {
  qp_base.qp_num = number_.raw();
  attr.cap = {};
}

XrcReceiveQp::XrcReceiveQp(Context& context, const ibv_qp_open_attr& attr)
    : QpHandle(context, {}, IBV_QPT_XRC_RECV,
               (attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT) != 0 ? attr.qp_context : nullptr),
      number_(attr.qp_num) {
  constexpr uint32_t kRequired = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
  check_supported(attr.comp_mask, kRequired | IBV_QP_OPEN_ATTR_CONTEXT, "comp_mask");
  if ((attr.comp_mask & kRequired) != kRequired || attr.qp_type != IBV_QPT_XRC_RECV) {
    refuse(rule::kBadArgument, "opening a QP needs its number, its XRC domain and the type IBV_QPT_XRC_RECV");
  }
  xrcd_ = Use{&context.objects().find<Xrcd>(attr.xrcd, context)};
  context.engine().await_contact(number_.peer_id());
  const std::optional<Found> found = locate();
  uint32_t handles = found ? found->qp->shared.handles.load() : 0;
  while (handles != 0 && !found->qp->shared.handles.compare_exchange_weak(handles, handles + 1)) {
  }
  if (handles == 0) refuse(rule::kXrcDomain, "the domain has no receive QP {:#x}", attr.qp_num);
  qp_base.qp_num = number_.raw();
  qp_base.state = found->qp->state;
}

std::optional<XrcReceiveQp::Found> XrcReceiveQp::locate() const {
  const engine::Process* home = owner().engine().peers().reach(number_.peer_id()).process;
  // Another handle's process may be changing it.
  for (Backoff backoff; home != nullptr && !backoff.has_yielded(); backoff.pause()) {
    engine::QpView view{};
    const shm::Reading reading = view.read(*home, qp_id());
    if (reading == shm::Reading::kChanging) continue;
    auto* attributes = home->shared().at<SharedAttributes>(view.extension);
    if (reading != shm::Reading::kSound || view.xrcd != xrcd_->domain() || attributes == nullptr) break;
    auto qp = std::make_unique<engine::QpContext>(view.id, view.type, *view.shared);
    if (attributes->read(*qp) != shm::Reading::kSound) continue;
    qp->xrcd = view.xrcd;
    qp->failure = view.failure;
    qp->extension = view.extension;
    qp->unplugged = view.unplugged;
    qp->revision = view.generation;
    return Found{*home, *attributes, std::move(qp)};
  }
  return std::nullopt;
}

XrcReceiveQp::Found XrcReceiveQp::find() const {
  std::optional<Found> found = locate();
  if (!found) refuse(rule::kStaleObject, "the process that created QP {:#x} has ended", number_.raw());
  return std::move(*found);
}

void XrcReceiveQp::tell(const engine::Process& home) const {
  if (!home.is_ours()) return home.signal(qp_id());
  if (const engine::QpContext* qp = owner().engine().qps().find(qp_id())) qp->handler->handle_events();
}

void XrcReceiveQp::modify(const ibv_qp_attr& attr, int mask) {
  const QpChange change{owner(), *find().qp, attr, mask};
  const Found found = find();
  change.apply(*found.qp);
  if (change.to() == IBV_QPS_RESET) clear_attributes(*found.qp);
  found.attributes.write(*found.qp);
  qp_base.state = change.to();
  tell(found.home);
  if (!engine::can_receive(change.to())) owner().engine().synchronize(engine::Scope::of_qp(qp_id()), "ibv_modify_qp");
}

void XrcReceiveQp::query(ibv_qp_attr& attr, ibv_qp_init_attr& init_attr) {
  attr = current_attributes(*find().qp);
  init_attr = {qp_base.qp_context, nullptr, nullptr, nullptr, {}, IBV_QPT_XRC_RECV, 0};
  qp_base.state = attr.qp_state;
}

void XrcReceiveQp::retire() {
  if (const std::optional<Found> found = locate(); found && --found->qp->shared.handles == 0) tell(found->home);
  withdraw_events();
}

}  // namespace uroce::verbs
