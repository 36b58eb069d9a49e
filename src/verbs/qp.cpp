#include "verbs/qp.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "engine/failure.h"
#include "engine/names.h"
#include "inspect/hooks/tracing.h"
#include "verbs/attributes.h"
#include "verbs/mlx5.h"
#include "verbs/xrc_receive_qp.h"

namespace uroce::verbs {
namespace {

bool receives_messages(const ibv_qp_init_attr_ex& attr) {
  return attr.qp_type != IBV_QPT_XRC_SEND && attr.qp_type != engine::kDci;
}

void check_type(const Profile& profile, ibv_qp_type type) {
  const uint32_t offered = offered_qp_types(profile);
  if ((offered & engine::type_bit(type == IBV_QPT_XRC_RECV ? IBV_QPT_XRC_SEND : type)) != 0) return;
  std::vector<std::string_view> names;
  for (const ibv_qp_type other : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, engine::kSrd}) {
    if ((offered & engine::type_bit(other)) != 0)
      names.push_back(other == IBV_QPT_XRC_SEND ? "XRC" : engine::name_of(other));
  }
  refuse(rule::kUnsupported, "this device has no QPs of type {} ({}); it has {}", static_cast<unsigned>(type),
         engine::name_of(type), fmt::to_string(fmt::join(names, ", ")));
}

uint64_t offered_send_ops(const Profile& profile, ibv_qp_type type) {
  uint64_t flags = 0;
  for (uint32_t opcodes = offered_opcodes(profile, type); opcodes != 0; opcodes &= opcodes - 1)
    flags |= engine::kOpcodes[std::countr_zero(opcodes)].send_op_flag;
  return flags;
}

engine::Shard shard_for(const Pd& pd, const Cq& send_cq) {
  return pd.thread_domain() != nullptr ? pd.thread_domain()->shard() : send_cq.shard();
}

ibv_qp_init_attr_ex with_capacity(ibv_qp_init_attr_ex attr, const ibv_qp_cap& cap) {
  attr.cap = cap;
  return attr;
}

}  // namespace

ibv_qp* create_qp(Context& context, ibv_qp_init_attr_ex& attr, const ExtendedQp& operations,
                  std::optional<VendorQpOptions> vendor) {
  check_supported(
      attr.comp_mask,
      IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
      "comp_mask");
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) != 0) check_supported(attr.create_flags, 0, "create_flags");
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 && !context.profile().offers(OptionalVerb::kBuilders))
    refuse(rule::kUnsupported, "send_ops_flags is set, and this device has no ibv_wr_ calls");
  if (!vendor || !engine::is_dc_type(attr.qp_type)) check_type(context.profile(), attr.qp_type);
  check_ring_memory(context.profile(), "MLX_QP_ALLOC_TYPE");
  if (attr.qp_type == engine::kSrd && !vendor)
    refuse(rule::kUnsupported, "only libefa makes an SRD QP\n  fix: call efadv_create_qp_ex");
  if (attr.qp_type == IBV_QPT_XRC_RECV) return context.objects().create<XrcReceiveQp>(context, attr);
  return context.objects().create<Qp>(context, attr, operations, vendor.value_or(VendorQpOptions{}));
}

Qp::Qp(Context& context, ibv_qp_init_attr_ex& attr, const ExtendedQp& operations, const VendorQpOptions& vendor)
    : QpHandle(context, operations, attr.qp_type, attr.qp_context),
      mlx5dv::QpCalls{},
      runtime_(context.runtime()),
      pd_(&context.objects().find<Pd>((attr.comp_mask & IBV_QP_INIT_ATTR_PD) != 0 ? attr.pd : nullptr, context)),
      send_cq_(&context.objects().find<Cq>(attr.send_cq, context)),
      recv_cq_(receives_messages(attr) ? &context.objects().find<Cq>(attr.recv_cq, context) : nullptr),
      srq_(receives_messages(attr) && attr.srq != nullptr ? &context.objects().find<Srq>(attr.srq, context) : nullptr),
      cap_(qp_capacity(context.profile(), attr, vendor.send_ops)),
      signal_all_(attr.sq_sig_all != 0),
      states_refusing_receives_((context.profile().ignores(rule::kRecvState) ? 0 : 1 << IBV_QPS_RESET) |
                                (context.profile().ignores(rule::kRecvInError) ? 0 : 1 << IBV_QPS_ERR)),
      read_resources_(context.device(), Resource::kReadDepth, 0),
      entry_(context, attr.qp_type,
             runtime_.wire().wire_shard_for(context.device().index(), shard_for(*pd_.get(), *send_cq_.get()))),
      qp_(entry_.context()),
      sender_(context, entry_, *send_cq_.get(), shard_for(*pd_.get(), *send_cq_.get()),
              with_capacity(attr, cap_.usable), vendor) {
  if (srq_ && srq_->is_xrc()) refuse(rule::kBadArgument, "an XRC SRQ cannot be attached to a QP");
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) {
    check_supported(attr.send_ops_flags, offered_send_ops(context.profile(), attr.qp_type),
                    "send_ops_flags on this QP type");
    const bool has_all = context.profile().ignores(rule::kSendBuilderUnasked);
    batch_ = std::make_unique<Batch>(
        (has_all ? offered_send_ops(context.profile(), attr.qp_type) : attr.send_ops_flags) | vendor.send_ops);
  } else if (vendor.send_ops != 0) {
    batch_ = std::make_unique<Batch>(vendor.send_ops);
  }
  engine::Engine& engine = context.engine();
  qp_.pd = pd_->protection();
  qp_.dc_key = vendor.dc_key;
  if (srq_) {
    qp_.inbox = srq_->inbox();
    qp_.receives = &srq_->queue();
  } else if (recv_cq_) {
    qp_.receives = &receives_.emplace(engine.self(), engine.heap(), engine::ReceiveQueue::Order::kAsPosted,
                                      cap_.usable.max_recv_wr, cap_.usable.max_recv_sge);
    qp_.inbox = {receives_->list_offset(), qp_.pd};
  }
  send_cq_->add_wire_shards(roce::shard_set_of(qp_.qpn));
  if (recv_cq_) {
    recv_cq_->add_wire_shards(roce::shard_set_of(qp_.qpn));
    qp_.recv_cq = &recv_cq_->queue();
    qp_.inbox.cq = qp_.recv_cq->address();
  }
  inbox_.resolve(engine.self(), qp_.inbox);
  if (context.device().is_iwarp()) begin_as_iwarp();
  if (qp_.is_efa) begin_as_efa(vendor);
  entry_.publish(*this);

  if (qp_.type != engine::kDct && cap_.reported.max_inline_data < attr.cap.max_inline_data) {
    explain(reject(rule::kInlineNotGranted, "cap.max_inline_data was {}, and {} was written back",
                   attr.cap.max_inline_data, cap_.reported.max_inline_data),
            "QP {:#x} was granted less than was asked", qp_.qpn.raw());
  }
  const ibv_qp_cap asked = std::exchange(attr.cap, cap_.reported);
  qp_base.pd = attr.pd;
  qp_base.send_cq = attr.send_cq;
  qp_base.recv_cq = attr.recv_cq;
  qp_base.srq = attr.srq;
  qp_base.qp_num = qp_.type == engine::kDct ? 0 : qp_.qpn.raw();  // The card makes a DCT only for RTR.
  if (inspect::Audit* audit = runtime_.audit()) audit->add_qp(&qp_base, sender_.queue(), asked);
}

[[gnu::flatten]] Status Qp::post_receives(ibv_recv_wr*& wr, bool is_from_ring) noexcept {
  if (!receives_) [[unlikely]]
    return reject(rule::kRecvQueueAbsent, "QP {:#x} has no receive queue of its own", qp_base.qp_num);
  std::unique_lock lock{receives_->lock()};
  const ibv_qp_state state = qp_.state;
  if ((states_refusing_receives_ >> state & 1) != 0 && !is_from_ring) [[unlikely]] {
    if (state == IBV_QPS_RESET) return reject(rule::kRecvState, "QP {:#x} is in RESET", qp_base.qp_num);
    return reject(rule::kRecvInError, "QP {:#x} is in ERR, where this NIC flushes nothing new", qp_base.qp_num);
  }
  const Status status = verbs::post_receives(*receives_, wr);
  lock.unlock();
  if (state == IBV_QPS_ERR) [[unlikely]]
    flush();
  return status;
}

void Qp::modify(const ibv_qp_attr& attr, int mask) { qp_.is_iwarp ? modify_as_iwarp(attr, mask) : apply(attr, mask); }

void Qp::apply(const ibv_qp_attr& attr, int mask) {
  catch_up();
  const QpChange change{owner(), qp_, attr, mask};
  {
    const ScopedLock lock{sender_.lock()};
    engine::Transport& transport = sender_.transport();
    if (change.from() == IBV_QPS_SQD && change.to() != IBV_QPS_ERR && change.to() != IBV_QPS_RESET &&
        transport.under_way()) {
      refuse(rule::kQpTransition,
             "QP {:#x} is in SQD, and has not finished draining\n  fix: wait for IBV_EVENT_SQ_DRAINED, or until "
             "ibv_query_qp gives sq_draining 0",
             qp_base.qp_num);
    }
    const Profile& profile = owner().profile();
    if (change.has(IBV_QP_MAX_DEST_RD_ATOMIC) && profile.max_res_rd_atom != 0 && !profile.ignores(rule::kReadResources))
      read_resources_.resize(attr.max_dest_rd_atomic);
    change.apply(qp_);
    if (qp_.awaits_first_message && qp_.shared.established == 0) qp_.state.change(IBV_QPS_RTS, IBV_QPS_RTR);
    if (change.has(IBV_QP_SQ_PSN)) transport.start_at(Psn{attr.sq_psn});
    if (change.from() == IBV_QPS_RTS && change.to() == IBV_QPS_SQD && qp_.attr.en_sqd_async_notify != 0 &&
        !transport.under_way()) {
      raise(1U << IBV_EVENT_SQ_DRAINED);
    }
    transport.run();
  }
  qp_base.state = change.to();
  inspect::trace_state(qp_, change.to());
  is_failure_traced_ = change.to() == IBV_QPS_ERR;
  if (change.to() == IBV_QPS_ERR || change.to() == IBV_QPS_RESET)
    owner().engine().synchronize(engine::Scope::of_qp(qp_.id), "ibv_modify_qp");
  if (change.to() == IBV_QPS_ERR) handle_events();
  if (change.to() == IBV_QPS_RESET) discard_work();
  if (change.to() != IBV_QPS_RTR) return;
  qp_base.qp_num = qp_.qpn.raw();
  if (qp_.route.on_wire) sender_.use_wire(runtime_.wire());
  qp_.shared.on_wire = engine::has_many_peers(qp_.type) && runtime_.wire().enabled() ? 1 : 0;
}

void Qp::query(ibv_qp_attr& attr, ibv_qp_init_attr& init_attr) {
  const ScopedLock lock{sender_.lock()};
  attr = current_attributes(qp_);
  if (qp_.is_iwarp) attr.qp_state = attr.cur_qp_state = iwarp_state();
  if (qp_.is_efa) hide_efa_attributes(attr);
  attr.cap = cap_.reported;
  // A NIC that does not write its rounding back still shows it here.
  attr.cap.max_send_wr = cap_.usable.max_send_wr;
  attr.cap.max_recv_wr = cap_.usable.max_recv_wr;
  attr.sq_psn = sender_.transport().next_psn().raw();
  attr.sq_draining = attr.qp_state == IBV_QPS_SQD && sender_.transport().under_way() ? 1 : 0;
  init_attr = {qp_base.qp_context, qp_base.send_cq, qp_base.recv_cq,    qp_base.srq,
               attr.cap,           qp_base.qp_type, signal_all_ ? 1 : 0};
  qp_base.state = attr.qp_state;
}

void Qp::attach(const proto::Gid& group) {
  if (qp_.type != IBV_QPT_UD)
    refuse(rule::kMulticastGroup, "QP {:#x} is {}, not UD", qp_base.qp_num, engine::name_of(qp_.type));
  runtime_.groups().attach(owner(), qp_.id, group);
  recv_cq_->add_wire_shards(roce::kFirstShardOnly);
}

void Qp::retire() {
  if (runtime_.groups().is_attached(qp_.id))
    refuse(rule::kObjectInUse, "QP {:#x} is attached to a multicast group\n  fix: call ibv_detach_mcast first",
           qp_base.qp_num);
  catch_up();
  rings_.reset();
  tell_of_end();
  if (qp_.state == IBV_QPS_ERR && !is_failure_traced_) inspect::trace_state(qp_, IBV_QPS_ERR);
  qp_.state.store(IBV_QPS_RESET);
  owner().engine().synchronize(engine::Scope::of_qp(qp_.id), "ibv_destroy_qp");
  discard_work();
  entry_.withdraw();
  withdraw_events();
}

// Nothing completes: as on ConnectX, even completions that were waiting to be polled are removed.
void Qp::discard_work() {
  look_after_wire();
  runtime_.doorbells().look_now();               // A CQ's ring is the program's to clean.
  if (srq_) owner().engine().reap_dead_peers();  // The SRQ outlives this QP, and would lose what they claimed for it.
  sender_.use_shared_memory();
  const ScopedLock lock{sender_.lock()};
  sender_.transport().stop();
  sender_.transport().start_at(Psn{0});
  send_cq_->queue().purge(qp_.id);
  if (recv_cq_) recv_cq_->queue().purge(qp_.id);
  sender_.forget_requests();
  inspect::trace_emptied_queues(qp_);
  if (inspect::Audit* audit = runtime_.audit()) audit->reset(&qp_base);
  if (receives_) receives_->reset();
  if (unsolicited_writes_) unsolicited_writes_->reset();
  if (rings_) rings_->rewind();
  if (srq_) srq_->queue().drop_orphans(qp_.id);
  if (sender_.has_bound_windows()) owner().engine().keys().unbind_windows_of(qp_.id);
  clear_attributes(qp_);
  read_resources_.resize(0);
  last_receive_reported_ = false;
  before_last_receive_.reset();
}

[[gnu::noinline]] void Qp::flush() {
  const ScopedLock lock{sender_.lock()};
  if (qp_.state != IBV_QPS_ERR) return;
  sender_.run();
  if (receives_) receives_->flush(inbox_, qp_.id);
  if (srq_) srq_->queue().flush_orphans(inbox_, qp_.id);
}

void Qp::follow_addresses() {
  if (!engine::has_many_peers(qp_.type) || !engine::can_receive(qp_.state) ||
      (qp_.shared.on_wire == 0 && qp_.shared.wire_requested == 0))
    return;
  try {
    runtime_.wire().listen_for_datagrams(qp_.qpn, owner().device().ip_addresses(qp_.attr.port_num));
  } catch (const Refusal& refusal) {
    explain(Status{&refusal.rule()}, "QP {:#x} will miss datagrams", qp_base.qp_num);
  }
  qp_.shared.on_wire = 1;
}

void Qp::catch_up() {
  runtime_.doorbells().look_now();
  if (!runtime_.settings().strict && !runtime_.settings().chaos && !qp_.is_efa) return;
  const ScopedLock lock{sender_.lock()};
  sender_.catch_up();
}

// A program may fill its queue so and be done with it, so a jam has to last.
void Qp::look_after_sends() {
  const ScopedLock lock{sender_.lock()};
  const Instant now = Clock::now();
  if (fault::hooks_enabled() || qp_.type == engine::kDci) sender_.run();
  if (qp_.state != IBV_QPS_RTS || rings_ || sender_.queue().depth() == 0 || !sender_.queue().is_jammed())
    return complain_of_jam_at_.reset();
  if (!complain_of_jam_at_) complain_of_jam_at_ = now + 2 * engine::kLongWait;
  if (*complain_of_jam_at_ == kNever) return;
  if (now < *complain_of_jam_at_) return owner().engine().handle_events_by(*complain_of_jam_at_, qp_.id);
  complain_of_jam_at_ = kNever;
  diag::note_subject(qp_.id);
  warn(diag::Origin::posted_from(sender_.queue().past_end(UINT32_MAX).posted_from),
       reject(rule::kSendQueueJammed, "all {} of its slots hold unsignalled requests", sender_.queue().depth()),
       "QP {:#x} can send no more, and no completion will come", qp_base.qp_num);
}

// Receives complete in the order of their posting, but one sender that is stopped must not hold up the others.
void Qp::look_after_receives() {
  if (!engine::is_datagram_type(qp_.type) || !receives_) return;
  engine::Engine& engine = owner().engine();
  const Instant now = Clock::now();
  const auto is_stopped = [&](ProcessId claimer) {
    const engine::Process* process = engine.peers().find(claimer);
    // One that we cannot look at may only be waiting for a core.
    if (process == nullptr || !process->shares_thread_ids()) return now >= awaited_receive_->since + engine::kLongWait;
    return state_of_thread(process->identity().thread) >= ThreadState::kStopped;
  };
  bool holds_back = false;
  recv_cq_->queue().serve_rings();
  recv_cq_->queue().with_receives([&](const auto& report) {
    if (!awaited_receive_ || awaited_receive_->position != receives_->next_due())
      awaited_receive_ = {receives_->next_due(), now};
    receives_->skip_stuck(is_stopped, report);
    holds_back = receives_->holds_back();
  });
  holds_back ? engine.handle_events_by(now + engine::kPatienceWithProducer, qp_.id) : awaited_receive_.reset();
}

void Qp::look_after_wire() {
  if (!qp_.may_have_rings) return;
  const bool has_stopped_as_dct = qp_.type == engine::kDct && !engine::can_receive(qp_.state);
  if (qp_.type != IBV_QPT_UD && !has_stopped_as_dct) return;
  runtime_.wire().for_each([&](roce::WireShard& shard) {
    const ScopedLock lock{shard.lock()};
    has_stopped_as_dct ? shard.connections().close_connections_to(qp_.id)
                       : shard.connections().datagrams().place_waiting();
    shard.finish_turn();
  });
}

// The event promises that no more of the SRQ's receives will complete here.
void Qp::report_last_receive() {
  engine::Engine& engine = owner().engine();
  if (!before_last_receive_) before_last_receive_ = engine.begin_grace(engine::Scope::of_qp(qp_.id));
  if (!before_last_receive_->has_ended("IBV_EVENT_QP_LAST_WQE_REACHED"))
    return engine.handle_events_by(Clock::now() + engine::kStandInDelay, qp_.id);
  last_receive_reported_ = true;
  engine.reap_dead_peers();
  flush();
  runtime_.doorbells().look_now();
  raise(1U << IBV_EVENT_QP_LAST_WQE_REACHED);
}

void Qp::handle_events() {
  runtime_.doorbells().look_now();  // A sender may be waiting for a receive that is still in its ring.
  look_after_wire();
  if (qp_.shared.on_wire == 0) follow_addresses();
  look_after_sends();
  look_after_receives();
  uint32_t events = qp_.shared.events.exchange(0);
  if (qp_.is_iwarp) {
    events &= ~(1U << IBV_EVENT_COMM_EST);
    look_for_first_message();
  }
  engine::explain_failure(owner().engine().self(), qp_, symptom_of(events));
  raise(events);
  if (qp_.state != IBV_QPS_ERR) return;
  if (!std::exchange(is_failure_traced_, true)) inspect::trace_state(qp_, IBV_QPS_ERR);
  flush();
  tell_of_end();
  if (srq_ && !last_receive_reported_) report_last_receive();
}

void Qp::fail(Status cause) {
  engine::record_failure(owner().engine().self(), qp_, cause, true);
  if (engine::fail_qp(owner().engine().self(), qp_)) raise(1U << IBV_EVENT_QP_FATAL);
}

void Qp::fail_on_ring(Status cause, std::string_view ring) {
  diag::note_subject(qp_.id);
  explain(qp_.origin_of(nullptr), cause, "IBV_EVENT_QP_FATAL: QP {:#x} has failed on its {} ring", qp_base.qp_num,
          ring);
  fail(cause);
}

void Qp::fail_if_using(const Cq& cq, Status cause) {
  if (send_cq_.get() == &cq || recv_cq_.get() == &cq) fail(cause);
}

void Qp::fail_if_using(const Srq& srq, Status cause) {
  if (srq_.get() == &srq) fail(cause);
}

}  // namespace uroce::verbs
