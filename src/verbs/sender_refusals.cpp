// The cold side of posting: the checks that only some NICs make, and what becomes of a request that fails one.
#include <fmt/format.h>

#include "engine/gather.h"
#include "engine/names.h"
#include "proto/timers.h"
#include "verbs/sender.h"

namespace uroce::verbs {

Sender::Quirks::Quirks(const Profile& profile, const VendorQpOptions& vendor)
    : checks_keys(!profile.ignores(rule::kSendLocalKey) || !profile.ignores(rule::kSendLocalRange)),
      checks_alignment(profile.outcome(rule::kAtomicAlignment).when != Outcome::When::kInCompletion),
      checks_datagrams(profile.outcome(rule::kDatagramLength).when != Outcome::When::kInCompletion),
      checks_solicited(!profile.ignores(rule::kSendSolicited)),
      is_efa(profile.is_efa()),
      inline_writes(vendor.inline_writes) {}

// What is accepted before RTS waits in the queue.
Status Sender::objection_to_state(ibv_qp_state state, const ibv_send_wr* first) {
  if (state == IBV_QPS_ERR)
    return reject(rule::kSendInError, "QP {:#x} is in ERR, where this NIC flushes nothing new", qp_.qpn.raw());
  if (qp_.awaits_first_message) {
    const auto opcode = static_cast<unsigned>(first != nullptr ? first->opcode : IBV_WR_SEND);
    const bool is_send =
        opcode < engine::kOpcodes.size() && engine::kOpcodes[opcode].operation == engine::Operation::kSend;
    if (qp_.shared.established != 0 || (!is_send && queue_.occupied() == 0)) {
      qp_.state.change(IBV_QPS_RTR, IBV_QPS_RTS);
    } else {
      engine_.self().signal(qp_.id);
    }
    return {};
  }
  if (profile_.ignores(rule::kSendState)) return {};
  constexpr auto kMissing = std::to_array<std::string_view>({"INIT, RTR and RTS", "RTR and RTS", "RTS"});
  return reject(rule::kSendState, "QP {:#x} is in {}; it has yet to be moved to {}", qp_.qpn.raw(),
                engine::name_of(state), kMissing.at(state));
}

Status Sender::objection_to_ah(const ibv_ah* ah) const {
  if (ah == nullptr) return reject(rule::kSendAh, "wr.ud.ah is NULL on QP {:#x}", qp_.qpn.raw());
  if (profile_.ignores(rule::kSendAhDomain)) return {};
  return reject(rule::kSendAhDomain, "wr.ud.ah is of another PD than QP {:#x}", qp_.qpn.raw());
}

Status Sender::refuse_opcode(unsigned opcode) const {
  if (opcode >= engine::kOpcodes.size() || engine::kOpcodes[opcode].qp_types == 0)
    return reject(rule::kSendOpcode, "this device has no opcode {}", opcode);
  const engine::OpcodeInfo& info = engine::kOpcodes[opcode];
  if ((info.qp_types & engine::type_bit(qp_.type)) == 0)
    return reject(rule::kSendOpcodeForType, "a {} QP cannot do {}", engine::name_of(qp_.type), info.name);
  if ((offered_opcodes_ >> opcode & 1) != 0)
    return reject(rule::kSendOpcode, "{} exists only among the ibv_wr_ calls", info.name);
  if (info.is_atomic()) return reject(rule::kSendAtomic, "{} is not offered: atomic_cap is NONE", info.name);
  if (info.operation == engine::Operation::kBind && profile_.max_mw == 0)
    return reject(rule::kSendOpcode, "{} is not offered: max_mw is 0", info.name);
  return reject(rule::kSendOpcode, "{} is not offered by this {}device, and no query says so", info.name,
                profile_.transport == Fabric::kIwarp ? "iWARP " : "");
}

Status Sender::refuse_full_queue(uint32_t ahead) {
  // Some programs post until they are refused, again and again.
  if (!diag::would_show(rule::kSendQueueFull)) return {&rule::kSendQueueFull};
  std::array<uint32_t, engine::kOpcodes.size()> by_opcode{};
  uint32_t unsignalled = 0;
  for (uint32_t back = 1; back <= queue_.depth(); ++back) {
    const engine::SendWqe& entry = queue_.past_end(ahead - back);
    ++by_opcode.at(entry.opcode);
    if (!entry.has(IBV_SEND_SIGNALED)) ++unsignalled;
  }
  fmt::basic_memory_buffer<char, diag::kReasonBytes> census;
  for (size_t opcode = 0; opcode < by_opcode.size(); ++opcode) {
    if (by_opcode[opcode] != 0 && !engine::kOpcodes[opcode].name.empty())
      fmt::format_to(fmt::appender{census}, ", {} {}", by_opcode[opcode], engine::kOpcodes[opcode].name);
  }
  return reject(rule::kSendQueueFull,
                "all {} slots of QP {:#x} are taken{}: {} are unsignalled, {} are unfinished, and {} completions wait "
                "to be polled",
                queue_.depth(), qp_.qpn.raw(), std::string_view{census.data(), census.size()}, unsignalled,
                queue_.unfinished() + ahead, queue_.unpolled());
}

Status Sender::check_atomic_buffer(engine::SendWqe& entry) const {
  if (profile_.atomic_buffer == AtomicBuffer::kFirstAligned && entry.sge_count != 0) {
    const ibv_sge& first = *entry.sges();
    if (first.length >= sizeof(uint64_t) && first.addr % sizeof(uint64_t) == 0) return {};
    return reject(rule::kAtomicBuffer, "its first SGE is {} bytes at {:#x}; this NIC needs 8 there, aligned",
                  first.length, first.addr);
  }
  const bool may_be_longer = profile_.atomic_buffer != AtomicBuffer::kExact;
  if (entry.length == sizeof(uint64_t) || (may_be_longer && entry.length > sizeof(uint64_t))) return {};
  return reject(rule::kAtomicBuffer, "its SGEs hold {} bytes, and an atomic fetches 8", entry.length);
}

Status Sender::check_for_efa(const engine::SendWqe& entry) const {
  if (!entry.has(IBV_SEND_SIGNALED)) [[unlikely]]
    return reject(rule::kSendUnsignalled, "request {} lacks IBV_SEND_SIGNALED, and QP {:#x} lacks sq_sig_all",
                  entry.wr_id, qp_.qpn.raw());
  if ((entry.flags & ~(IBV_SEND_SIGNALED | IBV_SEND_INLINE)) != 0) [[unlikely]] {
    return reject(rule::kSendFlags, "send_flags has IBV_SEND_{}",
                  entry.has(IBV_SEND_FENCE) ? "FENCE" : (entry.has(IBV_SEND_SOLICITED) ? "SOLICITED" : "IP_CSUM"));
  }
  if (entry.info().operation != engine::Operation::kWrite) return {};
  if (entry.has(IBV_SEND_INLINE) && !quirks_.inline_writes) [[unlikely]] {
    return reject(rule::kSendInlineOpcode,
                  "a WRITE is inline, and QP {:#x} lacks EFADV_QP_FLAGS_INLINE_WRITE\n  fix: create the QP with that "
                  "flag, or give the WRITE an SGE",
                  qp_.qpn.raw());
  }
  if (entry.has(IBV_SEND_INLINE) || entry.sge_count <= 1) return {};
  return reject(rule::kSendSgeLimit, "the WRITE has {} SGEs, and EFA allows 1\n  fix: post a WRITE for each",
                entry.sge_count);
}

Status Sender::check_early(engine::SendWqe& entry) const {
  if (const Status status = quirks_.is_efa ? check_for_efa(entry) : Status{}; !status.ok()) return status;
  if (quirks_.checks_datagrams && qp_.type == IBV_QPT_UD && entry.length > proto::mtu_bytes(qp_.attr.path_mtu)) {
    return reject(rule::kDatagramLength, "the message is {} bytes, the port's active_mtu is {}", entry.length,
                  proto::mtu_bytes(qp_.attr.path_mtu));
  }
  if (quirks_.checks_alignment && entry.info().is_atomic() && entry.remote.address % sizeof(uint64_t) != 0)
    return reject(rule::kAtomicAlignment, "address {:#x} is not a multiple of 8", entry.remote.address);
  if (quirks_.checks_solicited && entry.has(IBV_SEND_SOLICITED) && entry.info().remote_right != 0 &&
      !entry.info().immediate)
    return reject(rule::kSendSolicited, "send_flags of this {} has IBV_SEND_SOLICITED", entry.info().name);
  if (!quirks_.checks_keys) return {};
  engine::Pieces pieces;
  const Status status = engine::gather(engine_.self().initiator(on_wire_ ? engine::wire_shard_of(qp_.qpn) : shard_),
                                       qp_, entry, pieces.data());
  if (status.ok()) return {};
  const Rule& broken = status.broken == &rule::kKeyRange ? rule::kSendLocalRange : rule::kSendLocalKey;
  return profile_.ignores(broken) ? Status{} : Status{&broken};  // With the reason that the key's check noted.
}

void Sender::decide(uint64_t wr_id, unsigned flags, uint32_t ahead, uint8_t status, uint8_t vendor_error) {
  engine::SendWqe& entry = queue_.past_end(ahead);
  entry.wr_id = wr_id;
  entry.posted_from = posted_from_;
  entry.opcode = engine::kWrDecided;
  entry.flags = static_cast<uint8_t>((flags | forced_flags_) & IBV_SEND_SIGNALED);
  entry.length = 0;
  entry.status = status;
  entry.vendor_error = vendor_error;
  if (dci_) entry.datagram() = {};
}

bool Sender::post_failure(uint64_t wr_id, proto::EfaStatus status, Status cause) noexcept {
  const ScopedLock lock{*lock_};
  if (is_full(0)) return false;
  posted_from_ = nullptr;
  decide(wr_id, IBV_SEND_SIGNALED, 0, proto::wc_status_of(status), static_cast<uint8_t>(status));
  diag::note_subject(qp_.id);
  explain(qp_.origin_of(nullptr), cause, "request {} in the send ring of QP {:#x} completes with {} (vendor_err {})",
          wr_id, qp_.qpn.raw(), engine::name_of(proto::wc_status_of(status)), static_cast<unsigned>(status));
  commit(1);
  return true;
}

Status Sender::accept_to_fail(const ibv_send_wr& wr, uint32_t ahead, Status cause) {
  const auto [when, status] = profile_.outcome(*cause.broken);
  const bool dropped = when == Outcome::When::kNever && cause.broken == &rule::kDatagramLength;
  if (when != Outcome::When::kInCompletion && !dropped) return cause;
  if (is_full(ahead)) return refuse_full_queue(ahead);
  decide(wr.wr_id, wr.send_flags, ahead, static_cast<uint8_t>(status), 0);
  if (dropped) {
    warn(cause, "a datagram from QP {:#x} was not delivered", qp_.qpn.raw());
  } else {
    explain(cause, "request {} on QP {:#x} was accepted, and completes with {}", wr.wr_id, qp_.qpn.raw(),
            engine::name_of(static_cast<ibv_wc_status>(status)));
  }
  return {};
}

}  // namespace uroce::verbs
