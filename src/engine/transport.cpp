#include "engine/transport.h"

#include "engine/failure.h"
#include "engine/gather.h"
#include "engine/responder.h"
#include "inspect/fault/chaos.h"

namespace uroce::engine {
namespace {

// A SEND or WRITE is complete once TCP has it, so what the peer thinks of it shows only as the end of the connection.
// The local statuses are Chelsio's.
ibv_wc_status as_on_iwarp(ibv_wc_status status, const SendWqe& entry, Status cause) {
  switch (status) {
    case IBV_WC_REM_ACCESS_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_OP_ERR: return entry.info().carries_data() ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR;
    case IBV_WC_RETRY_EXC_ERR: return IBV_WC_WR_FLUSH_ERR;
    case IBV_WC_LOC_PROT_ERR:
      if (cause.broken == &rule::kKeyRange) return IBV_WC_LOC_LEN_ERR;
      return cause.broken == &rule::kKeyRight || cause.broken == &rule::kKeyUnknown ? IBV_WC_LOC_ACCESS_ERR : status;
    default: return status;
  }
}

std::pair<uint32_t, Status> withdraw_key_of(Engine& engine, const QpContext& qp, const SendWqe& entry) {
  if (entry.opcode == IBV_WR_BIND_MW) return {entry.binding.window, engine.keys().begin_bind(entry.binding, qp)};
  if (entry.opcode == kWrConfigureKey) return {entry.key_change.key, engine.keys().begin_change(entry.key_change, qp)};
  return {entry.immediate, invalidate_key(engine.self(), entry.immediate, qp.pd, qp.id, Invalidator::kOwner)};
}

Status copy_locally(const Process& self, const QpContext& qp, SendWqe& entry) {
  const ibv_sge destination{entry.remote.address, entry.length, entry.remote.rkey};
  std::vector<mem::Piece> from;
  std::vector<mem::Piece> to;
  Status status = gather_any(self, qp, entry, {entry.sges(), 1}, kAccessLocalRead, from);
  if (status.ok()) status = gather_any(self, qp, entry, {&destination, 1}, IBV_ACCESS_LOCAL_WRITE, to);
  if (!status.ok()) return status;
  mem::LocalBytes source{from.data(), mem::LocalBytes::Kind::kRegistered};
  mem::LocalBytes sink{to.data(), mem::LocalBytes::Kind::kRegistered};
  std::array<std::byte, 8192> bounce;
  for (size_t left = entry.length; left != 0 && !source.is_gone() && !sink.is_gone();) {
    const size_t bytes = std::min(left, bounce.size());
    source.copy_out(bounce.data(), bytes);
    if (!source.is_gone()) sink.copy_in(bounce.data(), bytes);
    left -= bytes;
  }
  return source.is_gone() || sink.is_gone() ? local_memory_gone() : Status{};
}

}  // namespace

std::optional<LocalOperation::Result> LocalOperation::attempt(Engine& engine, const QpContext& qp, SendWqe& entry) {
  if (entry.opcode == kWrDecided) return Result{static_cast<ibv_wc_status>(entry.status), {}};
  if (entry.opcode == kWrMemcpy) {
    const Status status = copy_locally(engine.self(), qp, entry);
    return Result{status.ok() ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR, status};
  }
  const auto result_of = [](Status status) {
    return Result{status.ok() ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR, status};
  };
  if (!grace_) {
    const auto [key, status] = withdraw_key_of(engine, qp, entry);
    if (!status.ok()) return result_of(status);
    grace_ = engine.begin_grace(Scope::of_key(key));
  }
  if (!grace_->has_ended(entry.info().name)) return std::nullopt;
  grace_.reset();
  if (entry.opcode == IBV_WR_BIND_MW) return result_of(engine.keys().finish_bind(entry.binding, qp));
  if (entry.opcode != kWrConfigureKey) return result_of({});
  const auto* parts = reinterpret_cast<const shm::KeyPart*>(entry.inline_data());
  return result_of(engine.keys().finish_change(entry.key_change, parts, qp));
}

ibv_wc_status fail_send(const Process& self, QpContext& qp, const SendWqe& entry, ibv_wc_status status,
                        Status cause) noexcept {
  if (qp.is_iwarp && entry.opcode != kWrDecided) status = as_on_iwarp(status, entry, cause);
  const bool goes_on = qp.fail_stream && qp.fail_stream(entry);
  if (!goes_on) record_failure(self, qp, cause, true);
  if (!cause.ok()) {
    const diag::ReasonKept reason;
    const bool names_peer =
        !is_datagram_type(qp.type) && qp.route.is_local() && qp.route.to.device != qp.route.from.device;
    diag::note_subject(qp.id);
    explain(qp.origin_of(entry.posted_from),
            reject(*cause.broken,
                   "{}{}{}\n  this is the {}'s first error; the WR_FLUSH_ERR completions after it are only its echo",
                   reason.text(), names_peer ? "\n  its peer is on device " : "",
                   names_peer ? diag::name_of_device(qp.route.to.device) : "", goes_on ? "stream" : "QP"),
            "{} {} on QP {:#x} completed with {}{}", entry.info().name, entry.wr_id, qp.qpn.raw(), name_of(status),
            qp.is_iwarp ? ", and ended its iWARP connection" : "");
  }
  if (goes_on) return status;
  if ((type_bit(qp.type) & kReliableTypes) != 0) {
    fail_qp(self, qp);
    return status;
  }
  // An unreliable QP goes on receiving.
  for (ibv_qp_state state = qp.state; can_receive(state) && !qp.state.change(state, IBV_QPS_SQE); state = qp.state) {
  }
  return status;
}

void warn_of_endless_wait(const QpContext& qp, const SendWqe& entry) noexcept {
  diag::note_subject(qp.id);
  warn(qp.origin_of(entry.posted_from),
       reject(rule::kRnrForever, "QP {:#x} has had no receive posted for {} s, and rnr_retry is 7",
              addressee_of(qp, entry).qpn.raw(), kLongWait.count()),
       "{} {} on QP {:#x} is waiting", entry.info().name, entry.wr_id, qp.qpn.raw());
}

Status out_of_rnr_retries(const QpContext& qp) noexcept {
  if (!qp.cm_origin) {
    return reject(
        rule::kNoReceive,
        "QP {:#x} had no receive posted, and rnr_retry is {}, as ibv_modify_qp set it for RTS\n  fix: post the "
        "receive before the message is sent, or raise this QP's rnr_retry; 7 waits for ever",
        qp.attr.dest_qp_num, qp.attr.rnr_retry);
  }
  // The passive side's QP is made ready before its own answer is known.
  std::array<char, 64> ours{};
  if (!qp.cm_origin->is_passive)
    fmt::format_to(ours.data(), "; the {} that this side passed is for the peer", qp.cm_origin->own_rnr_retry_count);
  return reject(
      rule::kNoReceive,
      "QP {0:#x} had no receive posted, and rnr_retry is {1}, from the rnr_retry_count of the peer's {2}{3}\n  "
      "fix: post the receive before the message is sent, or raise rnr_retry_count in the peer's {2}",
      qp.attr.dest_qp_num, qp.attr.rnr_retry, qp.cm_origin->peers_call(), std::string_view{ours.data()});
}

std::string describe_timeout(const QpContext& qp, Duration least) {
  using Milliseconds = std::chrono::duration<double, std::milli>;
  const Duration each = proto::ack_timeout(qp.attr.timeout);
  std::string text =
      fmt::format("the ACK timeout is {}, which allows each {:.4g} ms", qp.attr.timeout, Milliseconds{each}.count());
  if (least > each) text += fmt::format(" (min_ack_timeout_ms makes that {} ms)", Milliseconds{least}.count());
  return text +
         fmt::format(", and retry_cnt is {}: {:.4g} ms in all{}", qp.attr.retry_cnt,
                     Milliseconds{std::max(each, least)}.count() * (qp.attr.retry_cnt + 1),
                     qp.cm_origin ? "; librdmacm took them from the path, and from rdma_connect's retry_count" : "");
}

void note_overtaking(const QpContext& qp, const SendWqe& earlier, const SendWqe& later) noexcept {
  chaos::note(earlier.info().fetches() ? chaos::Freedom::kReadOvertaken : chaos::Freedom::kWriteOvertaken, qp.id,
              "{} {} overtook {} {} on QP {:#x}", later.info().name, later.wr_id, earlier.info().name, earlier.wr_id,
              qp.qpn.raw());
}

void report_if_drained(const Process& self, QpContext& qp) noexcept {
  if (qp.awaits_drain) [[unlikely]]
    self.signal(qp.id);
  if (qp.state == IBV_QPS_SQD && qp.attr.en_sqd_async_notify != 0)
    raise_event(self, qp.shared, qp.id, IBV_EVENT_SQ_DRAINED);
}

}  // namespace uroce::engine
