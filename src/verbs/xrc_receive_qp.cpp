#include "verbs/xrc_receive_qp.h"

#include "engine/failure.h"
#include "verbs/qp_entry.h"

namespace uroce::verbs {
namespace {

// Owns itself, since the last handle may be in another process.
class Home final : public engine::EventHandler {
 public:
  Home(Context& context, XrcdId domain) : runtime_(context.runtime()), entry_(context, IBV_QPT_XRC_RECV) {
    entry_.shared().xrcd = domain;
    entry_.shared().handles = 1;
    entry_.publish(*this);
  }
  QueueNumber number() const { return entry_.number(); }

  void handle_events() override {
    if (const uint32_t events = entry_.shared().events.exchange(0); events != 0) {
      engine::explain_failure(runtime_.engine().shared(), number().index(), symptom_of(events));
      runtime_.objects().for_each<XrcReceiveQp>([&](XrcReceiveQp& handle) {
        if (handle.qp_base.qp_num == number().raw()) handle.raise(events);
      });
    }
    engine::QpContext& qp = entry_.shared();
    if (qp.handles == 0) entry_.stop();
    if (!engine::can_receive(qp.state) || !qp.route.on_wire)
      on_wire_.reset();
    else if (!on_wire_)
      on_wire_.emplace(runtime_.wire(), qp, nullptr);
    if (qp.handles != 0) return;
    entry_.withdraw();
    delete this;
  }

 private:
  Runtime& runtime_;
  QpEntry entry_;
  std::optional<roce::Wire::Attachment> on_wire_;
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
  context.runtime().await_contact(std::array{number_.peer_id()});
  engine::QpContext* qp = locate();
  uint32_t handles = qp == nullptr ? 0 : qp->handles.load();
  while (handles != 0 && !qp->handles.compare_exchange_weak(handles, handles + 1)) {
  }
  if (handles == 0) refuse(rule::kXrcDomain, "the domain has no receive QP {:#x}", attr.qp_num);
  qp_base.qp_num = number_.raw();
  qp_base.state = qp->state;
}

engine::QpContext* XrcReceiveQp::locate() const {
  const engine::Process* process = owner().engine().peers().reach(number_.peer_id()).process;
  if (process == nullptr) return nullptr;
  engine::QpContext& qp = process->shared().qps[number_.index()];
  return qp.qpn == number_ && qp.xrcd == xrcd_->domain() ? &qp : nullptr;
}

engine::QpContext& XrcReceiveQp::shared() const {
  engine::QpContext* qp = locate();
  if (qp == nullptr) refuse(rule::kStaleObject, "the process that created QP {:#x} has ended", number_.raw());
  return *qp;
}

void XrcReceiveQp::tell_home() const {
  const engine::Process* process = owner().engine().peers().reach(number_.peer_id()).process;
  if (process != nullptr)
    process->is_ours() ? shared().handler->handle_events() : process->signal(engine::Subject::kQp, number_.index());
}

void XrcReceiveQp::modify(const ibv_qp_attr& attr, int mask) {
  const QpChange change{owner(), shared(), attr, mask};
  change.apply();
  tell_home();
  if (!engine::can_receive(change.to())) owner().engine().quiesce();
  if (change.to() == IBV_QPS_RESET) clear_attributes(shared());
  qp_base.state = change.to();
}

void XrcReceiveQp::query(ibv_qp_attr& attr, ibv_qp_init_attr& init_attr) {
  attr = current_attributes(shared());
  init_attr = {qp_base.qp_context, nullptr, nullptr, nullptr, {}, IBV_QPT_XRC_RECV, 0};
  qp_base.state = attr.qp_state;
}

void XrcReceiveQp::retire() {
  if (engine::QpContext* qp = locate(); qp != nullptr && --qp->handles == 0) tell_home();
  withdraw_events();
}

}  // namespace uroce::verbs
