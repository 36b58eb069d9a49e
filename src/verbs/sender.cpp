#include "verbs/sender.h"

#include "verbs/ah.h"
#include "verbs/attributes.h"

namespace uroce::verbs {
namespace {

using engine::Operation;

// ibv_send_wr has no fields for these.
constexpr uint32_t kBuilderOnly = 1U << kWrFlush | 1U << kWrAtomicWrite;
constexpr uint32_t kSends = 1U << IBV_WR_SEND | 1U << IBV_WR_SEND_WITH_IMM;
constexpr uint8_t kStatesBeforeRts = (1 << IBV_QPS_RTS) - 1;

constexpr std::string_view kReadDepthOfCm =
    ", as librdmacm settled it\n  fix: pass initiator_depth on this side and responder_resources on the other, both "
    "above 0, to "
    "rdma_connect and rdma_accept";

// The ibv_wr_ calls give inline data no key, so there the flag always counts.
uint8_t heeded_flags(const Profile& profile, const ibv_qp_init_attr_ex& attr) {
  const bool ignored = profile.inline_flag_ignored && (attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) == 0;
  return engine::kProgramsFlags & ~(ignored ? IBV_SEND_INLINE : 0);
}

engine::Initiator& own_initiator(engine::Engine& engine, engine::Shard shard) {
  const ScopedLock lock{engine.lock_of(shard)};
  return engine.self().initiator(shard);
}

bool goes_by_srd(const engine::QpContext& qp) { return qp.is_efa && engine::is_datagram_type(qp.type); }

}  // namespace

Sender::Sender(Context& context, QpEntry& entry, Cq& cq, engine::Shard shard, const ibv_qp_init_attr_ex& attr,
               const VendorQpOptions& vendor)
    : context_(context),
      engine_(context.engine()),
      shard_(goes_by_srd(entry.context()) || attr.qp_type == engine::kDci ? engine::wire_shard_of(entry.context().qpn)
                                                                          : shard),
      lock_(&engine_.lock_of(shard_)),
      qp_(entry.context()),
      profile_(context.profile()),
      cap_(attr.cap),
      offered_opcodes_(offered_opcodes(profile_, attr.qp_type)),
      opcodes_of_builders_(attr.qp_type == engine::kDci ? 0 : offered_opcodes_),
      opcodes_of_post_send_(opcodes_of_builders_ & (goes_by_srd(qp_) ? kSends : ~kBuilderOnly)),
      largest_message_(goes_by_srd(qp_) ? kMessageCeiling : std::min(profile_.max_msg_sz, kMessageCeiling)),
      most_read_sges_(profile_.max_sge_rd != 0 ? profile_.max_sge_rd : kSgeCeiling),
      unready_states_(kStatesBeforeRts | (profile_.ignores(rule::kSendInError) ? 0 : 1 << IBV_QPS_ERR)),
      heeded_flags_(heeded_flags(profile_, attr)),
      forced_flags_(attr.sq_sig_all != 0 ? IBV_SEND_SIGNALED : 0),
      quirks_(profile_, vendor),
      queue_(engine_.self(), qp_, cq.queue(), cap_, entry.counters()),
      local_(engine_, context.runtime().wire(), qp_, queue_, own_initiator(engine_, shard_)),
      srd_(goes_by_srd(qp_) ? std::make_unique<srd::Requester>(
                                  context.runtime().srd(), qp_, queue_, own_initiator(engine_, shard_),
                                  srd::Limits{profile_.max_msg_sz, profile_.max_rdma_size}, profile_.reorder_one_in)
                            : nullptr),
      dci_(qp_.type == engine::kDci ? std::make_unique<dc::Initiator>(engine_, context.runtime().wire(), qp_, queue_,
                                                                      local_, vendor.streams_to_fail)
                                    : nullptr) {}

void Sender::move_to(engine::Shard shard) {
  if (interceptor_) {
    const ScopedLock lock{*lock_};
    interceptor_->unschedule();
  }
  shard_in_use_ = shard;
  lock_ = &engine_.lock_of(shard);
}

void Sender::use_wire(roce::Wire& wire) {
  move_to(engine::wire_shard_of(qp_.qpn));
  transport_ = &on_wire_.emplace(wire, qp_, &queue_);
}

void Sender::use_shared_memory() {
  move_to(shard_);
  transport_ = &home_transport();
  on_wire_.reset();
}

void Sender::commit(uint32_t count) {
  if (fault::hooks_enabled()) [[unlikely]]
    return commit_with_hooks(count);
  queue_.commit(count);
  transport_->run();
}

void Sender::commit_with_hooks(uint32_t count) {
  if (!interceptor_) interceptor_ = std::make_unique<Interceptor>(context_, qp_, queue_, shard_in_use_, transport_);
  interceptor_->admit(count);
}

void Sender::run() {
  if (interceptor_) interceptor_->release(Clock::now(), false);
  transport_->run();
}

void Sender::catch_up() {
  if (interceptor_) {
    interceptor_->release(Clock::now(), true);
    transport_->run();
  }
  if (srd_) srd_->catch_up();
  if (interceptor_) interceptor_->release(Clock::now(), true);  // Their completions.
}

void Sender::forget_requests() {
  if (interceptor_) interceptor_->forget();
  queue_.reset();
}

[[gnu::flatten]] Status Sender::post(ibv_send_wr*& wr, Via via, const void* posted_from) noexcept {
  const ScopedLock lock{*lock_};
  posted_from_ = posted_from;
  if (const ibv_qp_state state = qp_.state; (unready_states_ >> state & 1) != 0 && via != Via::kRing) [[unlikely]] {
    if (const Status objection = objection_to_state(state, wr); !objection.ok()) return objection;
  }
  Status status;
  uint32_t accepted = 0;
  for (; wr != nullptr && (status = accept(*wr, via, accepted)).ok(); wr = wr->next) ++accepted;
  if (!status.ok()) [[unlikely]] {
    if (via != Via::kBuilder) commit_before_refused(accepted);
    return status;
  }
  commit(accepted);
  return {};
}

void Sender::commit_before_refused(uint32_t count) {
  const diag::ReasonKept while_they_run;
  commit(count);
}

Status Sender::accept(const ibv_send_wr& wr, Via via, uint32_t ahead) {
  const Status status = take(wr, via, ahead);
  if (status.ok()) [[likely]]
    return {};
  return accept_to_fail(wr, ahead, status);
}

Status Sender::take(const ibv_send_wr& wr, Via via, uint32_t ahead) {
  const auto opcode = static_cast<unsigned>(wr.opcode);
  const uint32_t offered = via >= Via::kBuilder ? opcodes_of_builders_ : opcodes_of_post_send_;
  if (opcode >= engine::kOpcodes.size() || (offered >> opcode & 1) == 0) [[unlikely]]
    return take_unusual(wr, via, ahead);
  return take_offered(wr, via, ahead);
}

Status Sender::take_offered(const ibv_send_wr& wr, Via via, uint32_t ahead) {
  if (is_full(ahead)) [[unlikely]]
    return refuse_full_queue(ahead);
  engine::SendWqe& entry = queue_.past_end(ahead);
  entry.wr_id = wr.wr_id;
  entry.posted_from = posted_from_;
  entry.opcode = static_cast<uint8_t>(wr.opcode);
  entry.flags = static_cast<uint8_t>((wr.send_flags & heeded_flags_) | forced_flags_);
  entry.immediate = wr.imm_data;
  const Status status = engine::specialised_by_opcode(entry.opcode, [&](uint8_t known) {
    const engine::OpcodeInfo& info = engine::kOpcodes[known];
    const Status data = specialised<1>(static_cast<uint32_t>(wr.num_sge),
                                       [&](uint32_t count) { return take_data(wr, info, count, entry); });
    return data.ok() ? take_target(wr, info, via, entry) : data;
  });
  if (quirks_.any && status.ok()) [[unlikely]]
    return check_early(entry);
  return status;
}

Status Sender::take_data(const ibv_send_wr& wr, const engine::OpcodeInfo& info, uint32_t sge_count,
                         engine::SendWqe& entry) const {
  if (sge_count > cap_.max_send_sge) [[unlikely]]  // A negative count fails too.
    return reject(rule::kSendSgeLimit,
                  "wr.num_sge is {}, QP {:#x} allows {} (max_send_sge); the send queue is not full ({} of {})",
                  wr.num_sge, qp_.qpn.raw(), cap_.max_send_sge, queue_.occupied(), queue_.depth());
  const std::span sges{wr.sg_list, info.carries_data() || info.fetches() ? sge_count : 0};
  uint64_t length = 0;
  for (const ibv_sge& sge : sges) length += sge.length;
  if (length > largest_message_) [[unlikely]]
    return reject(rule::kSendLength, "the message is {} bytes, {} is {}", length,
                  largest_message_ == profile_.max_msg_sz ? "max_msg_sz" : "uroce's own ceiling", largest_message_);
  entry.length = static_cast<uint32_t>(length);

  if (entry.has(IBV_SEND_INLINE)) {
    if (info.fetches()) [[unlikely]]
      return reject(rule::kSendInlineOpcode, "{} has no data to carry", info.name);
    if (length > cap_.max_inline_data) [[unlikely]]
      return reject(rule::kSendInlineLimit, "the message is {} bytes, QP {:#x} allows {} inline (max_inline_data)",
                    length, qp_.qpn.raw(), cap_.max_inline_data);
    std::byte* end = entry.inline_data();
    for (const ibv_sge& sge : sges)
      mem::copy_tail_last(std::exchange(end, end + sge.length), pointer_to(sge.addr), sge.length);
    return {};
  }
  uint8_t count = 0;
  for (const ibv_sge& sge : sges) {
    if (sge.length != 0) entry.sges()[count++] = sge;
  }
  entry.sge_count = count;
  if (info.operation == Operation::kRead && count > most_read_sges_) [[unlikely]]
    return reject(rule::kSendSgeLimit,
                  "the READ has {} SGEs, max_sge_rd is {}\n  fix: split the READ; this limit is the device's", count,
                  profile_.max_sge_rd);
  return {};
}

Status Sender::take_target(const ibv_send_wr& wr, const engine::OpcodeInfo& info, Via via, engine::SendWqe& entry) {
  if (engine::is_datagram_type(qp_.type)) {
    const auto* ah = static_cast<const Ah*>(wr.wr.ud.ah);
    if (ah == nullptr || ah->protection() != qp_.pd) [[unlikely]] {
      if (const Status objection = objection_to_ah(ah); !objection.ok()) return objection;
    }
    const uint32_t qpn = qp_.is_efa ? static_cast<uint16_t>(wr.wr.ud.remote_qpn) : wr.wr.ud.remote_qpn;
    entry.datagram() = {ah->route(), QueueNumber{qpn}, wr.wr.ud.remote_qkey, ah->number()};
    if (qp_.is_efa)
      entry.remote = info.remote_right != 0 ? engine::SendWqe::Remote{wr.bind_mw.bind_info.addr, 0, 0, wr.bind_mw.rkey}
                                            : engine::SendWqe::Remote{};
    return {};
  }
  const QueueNumber srq{wr.qp_type.xrc.remote_srqn};
  if (info.needs_read_depth() && qp_.attr.max_rd_atomic == 0 && qp_.state >= IBV_QPS_RTS &&
      !profile_.ignores(rule::kSendReadDepth)) [[unlikely]]
    return reject(rule::kSendReadDepth, "{} needs a read depth, and max_rd_atomic of QP {:#x} is 0{}", info.name,
                  qp_.qpn.raw(), qp_.cm_origin ? kReadDepthOfCm : "");
  switch (info.operation) {
    case Operation::kSend:
    case Operation::kWrite:
    case Operation::kRead: entry.remote = {wr.wr.rdma.remote_addr, 0, 0, wr.wr.rdma.rkey, srq}; break;
    case Operation::kCompareSwap:
    case Operation::kFetchAdd:
      if (const Status status = check_atomic_buffer(entry); !status.ok()) return status;
      [[fallthrough]];
    case Operation::kAtomicWrite:
    case Operation::kFlush:
      entry.remote = {wr.wr.atomic.remote_addr, wr.wr.atomic.compare_add, wr.wr.atomic.swap, wr.wr.atomic.rkey, srq};
      entry.length =
          info.operation == Operation::kFlush ? static_cast<uint32_t>(wr.wr.atomic.compare_add) : sizeof(uint64_t);
      break;
    case Operation::kBind: {
      const auto& [window, new_key, bind] = wr.bind_mw;
      if (window == nullptr || (bind.mr == nullptr && bind.length != 0))
        return reject(rule::kBadArgument, "bind_mw.{} is NULL", window == nullptr ? "mw" : "bind_info.mr");
      entry.binding = {window->rkey,
                       new_key,
                       bind.mr == nullptr ? 0 : bind.mr->lkey,
                       bind.mw_access_flags,
                       bind.addr,
                       bind.length,
                       via == Via::kBindMw ? engine::KeyKind::kWindow1 : engine::KeyKind::kWindow2};
      has_bound_windows_ = true;
      break;
    }
    case Operation::kInvalidate:
    case Operation::kConfigureKey:
    case Operation::kMemcpy:
    case Operation::kDecided: break;
  }
  return {};
}

}  // namespace uroce::verbs
