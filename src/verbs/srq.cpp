#include "verbs/srq.h"

#include "verbs/capacity.h"
#include "verbs/mlx5.h"

namespace uroce::verbs {
namespace {

ibv_pd* checked_pd(const ibv_srq_init_attr_ex& attr) {
  check_supported(attr.comp_mask,
                  IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                  "comp_mask");
  return (attr.comp_mask & IBV_SRQ_INIT_ATTR_PD) != 0 ? attr.pd : nullptr;
}

}  // namespace

Srq::Srq(Context& context, ibv_srq_init_attr_ex& attr)
    : Object(context),
      ibv_srq{&context.context, attr.srq_context, attr.pd, id(), {}, {}, 0},
      runtime_(context.runtime()),
      quota_(context.device(), Resource::kSrq),
      pd_(&context.objects().find<Pd>(checked_pd(attr), context)),
      id_(context.engine().srqs(), this),
      queue_(context.engine().self(), context.engine().heap(), engine::ReceiveQueue::Order::kAsFinished,
             srq_depth(context.profile(), attr.attr.max_wr), srq_sges(context.profile(), attr.attr.max_sge)) {
  check_ring_memory(context.profile(), "MLX_SRQ_ALLOC_TYPE");
  const auto given = [&](uint32_t field) { return (attr.comp_mask & field) != 0; };
  const ibv_srq_type type = given(IBV_SRQ_INIT_ATTR_TYPE) ? attr.srq_type : IBV_SRQT_BASIC;
  if (type == IBV_SRQT_XRC) {
    xrcd_ = Use{&context.objects().find<Xrcd>(given(IBV_SRQ_INIT_ATTR_XRCD) ? attr.xrcd : nullptr, context)};
    cq_ = Use{&context.objects().find<Cq>(given(IBV_SRQ_INIT_ATTR_CQ) ? attr.cq : nullptr, context)};
  } else if (type != IBV_SRQT_BASIC) {
    refuse(rule::kUnsupported, "srq_type is {}; basic and XRC SRQs are offered", static_cast<unsigned>(type));
  }
  // An XRC SRQ's completions name QPs of other processes, so they cannot be followed.
  if (runtime_.audit() != nullptr && !is_xrc()) runtime_.audit()->add_srq(this, pd_->protection(), queue_, attr.attr);
  if (!context.profile().sge_caps_ignored) attr.attr.max_sge = queue_.max_sge();
  if (context.profile().reports_rounded_depths) attr.attr.max_wr = queue_.max_wr();
  inbox_ = {queue_.list_offset(), pd_->protection(), id_.get()};
  if (!is_xrc()) return;
  cq_->add_wire_shards(roce::kFirstShardOnly);  // That of XRC receive QPs.
  inbox_.cq = cq_->queue().address();
  inbox_.xrc_srq = xrc_entry_.emplace(context.engine(), queue_).number().index();
  xrc_entry_->publish(xrcd_->domain(), inbox_);
}

// A ConnectX numbers every SRQ, and DC's users ask.
uint32_t Srq::number() const {
  if (is_xrc()) return xrc_entry_->number().raw();
  if (!owner().profile().is_connectx()) refuse(rule::kUnsupported, "only an XRC SRQ has a number");
  return id();
}

void Srq::modify(const ibv_srq_attr& attr, int mask) {
  check_flags(mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT, "srq_attr_mask");
  runtime_.doorbells().look_now();
  if ((mask & IBV_SRQ_MAX_WR) != 0 && (owner().profile().device_cap_flags & IBV_DEVICE_SRQ_RESIZE) == 0)
    refuse(
        rule::kSrqLimit,
        "max_wr cannot change: device_cap_flags lacks IBV_DEVICE_SRQ_RESIZE\n  fix: create the SRQ at its full size");
  const uint32_t max_wr = (mask & IBV_SRQ_MAX_WR) != 0 ? srq_depth(owner().profile(), attr.max_wr) : queue_.max_wr();
  const uint32_t limit = (mask & IBV_SRQ_LIMIT) != 0 ? attr.srq_limit : queue_.list().limit.load();
  if (limit > max_wr) refuse(rule::kSrqLimit, "srq_limit is {}, max_wr is {}", limit, max_wr);
  if (!queue_.resize(max_wr))
    refuse(rule::kSrqLimit, "max_wr is to be {}, and more receives than that are posted", max_wr);
  if ((mask & IBV_SRQ_LIMIT) == 0) return;
  if (owner().profile().srq_limit_event) {
    queue_.list().limit = limit;
  } else if (limit != 0) {
    explain(reject(rule::kSrqLimitEvent, "this NIC never raises IBV_EVENT_SRQ_LIMIT_REACHED"),
            "srq_limit {} has no effect", limit);
  }
}

ibv_srq_attr Srq::query() const {
  if (!owner().profile().srq_can_be_queried) {
    refuse(rule::kUnsupported, "this NIC cannot query an SRQ\n  fix: keep the sizes that ibv_create_srq wrote back");
  }
  return {queue_.max_wr(), queue_.max_sge(), queue_.list().limit};
}

void Srq::handle_events() {
  if (queue_.list().limit_reached.exchange(0) != 0)
    owner().events().push({{.srq = this}, IBV_EVENT_SRQ_LIMIT_REACHED}, debt_);
}

void Srq::retire() {
  ring_.reset();
  id_.stop_events();
  if (is_xrc()) {
    xrc_entry_->withdraw();
    owner().engine().synchronize(engine::Scope::of_xrc_srq(inbox_.xrc_srq), "ibv_destroy_srq");
    cq_->queue().purge(queue_);
  }
  owner().events().withdraw(debt_);
}

}  // namespace uroce::verbs
