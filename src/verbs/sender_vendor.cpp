// The requests that only libmlx5 makes: a DCI's, those on indirect keys, copies, and entries in the card's own format.
#include "verbs/sender.h"

namespace uroce::verbs {
namespace {

ibv_wc_status status_of_entry(Status fault) {
  if (fault.broken == &rule::kKeyUnknown) return IBV_WC_LOC_PROT_ERR;
  const bool is_of_length = fault.broken == &rule::kSendLength || fault.broken == &rule::kAtomicBuffer ||
                            fault.broken == &rule::kDatagramLength;
  return is_of_length ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_QP_OP_ERR;
}

bool is_inline(const ibv_sge& sge) { return sge.lkey == engine::kInlineKey; }

// The entry has room for them.
void copy_data(std::span<const ibv_sge> sges, bool may_be_inline, engine::SendWqe& entry) {
  const bool is_all_inline = may_be_inline && !sges.empty() && std::ranges::all_of(sges, is_inline);
  entry.flags |= is_all_inline ? IBV_SEND_INLINE : 0;
  entry.sge_count = is_all_inline ? 0 : sges.size();
  size_t end = entry.sge_count * sizeof(ibv_sge);
  for (ibv_sge* next = entry.sges(); ibv_sge sge : sges) {
    if (may_be_inline && is_inline(sge)) {
      std::memcpy(entry.inline_data() + end, pointer_to(sge.addr), sge.length);
      sge.addr = std::exchange(end, end + sge.length);
    }
    if (!is_all_inline) *next++ = sge;
  }
}

}  // namespace

bool Sender::post_entry(const WorkRequest& wr) noexcept {
  const ScopedLock lock{*lock_};
  if (is_full(0)) queue_.release_unsignalled();
  if (is_full(0)) return false;
  posted_from_ = nullptr;
  take_entry(wr, *wr.vendor, 0);
  commit(1);
  return true;
}

Status Sender::take_unusual(const ibv_send_wr& wr, Via via, uint32_t ahead) {
  const auto opcode = static_cast<unsigned>(wr.opcode);
  if (dci_ && via < Via::kBuilder)
    return reject(rule::kSendOpcode,
                  "QP {:#x} is a DCI, and ibv_send_wr has no place for its target\n  fix: use the ibv_wr_ calls, with "
                  "mlx5dv_wr_set_dc_addr",
                  qp_.qpn.raw());
  const VendorFields* fields = via >= Via::kBuilder ? static_cast<const WorkRequest&>(wr).vendor : nullptr;
  const bool is_vendors = fields != nullptr && opcode >= engine::kWrConfigureKey && opcode <= engine::kWrDecided;
  if (!is_vendors && (!dci_ || (offered_opcodes_ >> opcode & 1) == 0)) return refuse_opcode(opcode);
  if (is_full(ahead)) return refuse_full_queue(ahead);
  if (opcode == engine::kWrDecided) return take_entry(wr, *fields, ahead), Status{};
  const Status status = is_vendors
                            ? take_vendors(wr, *fields, opcode, {wr.sg_list, static_cast<size_t>(wr.num_sge)}, ahead)
                            : take_offered(wr, via, ahead);
  if (!status.ok()) return status;
  queue_.past_end(ahead).flags |= forced_flags_;
  return take_address(fields, queue_.past_end(ahead));
}

void Sender::take_entry(const ibv_send_wr& wr, const VendorFields& fields, uint32_t ahead) {
  const uint8_t opcode = fields.opcode;
  Status fault =
      fields.fault.ok() ? Status{} : reject(*fields.fault.broken, "{}", std::string_view{fields.fault_reason});
  const bool is_offered = engine::kOpcodes[opcode].qp_types == 0 || (offered_opcodes_ >> opcode & 1) != 0;
  if (fault.ok()) fault = is_offered ? take_vendors(wr, fields, opcode, fields.sges, ahead) : refuse_opcode(opcode);
  engine::SendWqe& entry = queue_.past_end(ahead);
  if (fault.ok()) fault = take_address(&fields, entry);
  if (fault.ok() && entry.info().is_atomic()) fault = check_atomic_buffer(entry), entry.length = sizeof(uint64_t);
  if (!fault.ok()) {
    decide(wr.wr_id, wr.send_flags, ahead, status_of_entry(fault), 0);
    if (dci_ && fields.address) entry.datagram() = *fields.address;
    diag::note_subject(qp_.id);
    if (qp_.state < IBV_QPS_SQE) {  // Else it is flushed.
      explain(qp_.origin_of(posted_from_), fault, "{} {} of QP {:#x} completes with {}",
              (fields.flags & engine::kFromRing) != 0 ? "in the send ring, entry" : "raw WQE", wr.wr_id, qp_.qpn.raw(),
              engine::name_of(status_of_entry(fault)));
    }
  }
  entry.flags |= fields.flags;
}

// The card knows nothing of the QP's max_send_sge and max_inline_data, so the WQE is given the room that it needs.
Status Sender::take_vendors(const ibv_send_wr& wr, const VendorFields& fields, uint8_t opcode,
                            std::span<const ibv_sge> sges, uint32_t ahead) {
  const engine::OpcodeInfo& info = engine::kOpcodes[opcode];
  const bool may_be_inline = fields.flags != 0 && info.carries_data();
  const auto parts = std::as_bytes(std::span{fields.key_parts});
  uint64_t length = 0;
  size_t room = std::max(parts.size(), sges.size_bytes());
  for (const ibv_sge& sge : sges) {
    length += sge.length;
    room += may_be_inline && is_inline(sge) ? sge.length : 0;
  }
  if (length > largest_message_)
    return reject(rule::kSendLength, "its data segments hold {} bytes, max_msg_sz is {}", length, largest_message_);
  queue_.widen(room, ahead);

  engine::SendWqe& entry = queue_.past_end(ahead);
  entry.wr_id = wr.wr_id;
  entry.posted_from = posted_from_;
  entry.opcode = opcode;
  entry.flags = wr.send_flags & engine::kProgramsFlags & ~IBV_SEND_INLINE;
  entry.immediate = wr.imm_data;
  entry.length = static_cast<uint32_t>(length);
  entry.status = IBV_WC_SUCCESS;  // Of a NOP.
  copy_data(sges, may_be_inline, entry);
  const QueueNumber srq{wr.qp_type.xrc.remote_srqn};
  if (opcode == engine::kWrConfigureKey) {
    entry.key_change = fields.key_change;
    std::ranges::copy(parts, entry.inline_data());
  } else if (info.is_atomic()) {
    entry.remote = {wr.wr.atomic.remote_addr, wr.wr.atomic.compare_add, wr.wr.atomic.swap, wr.wr.atomic.rkey, srq};
  } else {
    entry.remote = {wr.wr.rdma.remote_addr, 0, 0, wr.wr.rdma.rkey, srq};
  }
  return {};
}

Status Sender::take_address(const VendorFields* fields, engine::SendWqe& entry) const {
  if (!engine::has_many_peers(qp_.type)) return {};
  const bool has_address = fields != nullptr && fields->address;
  entry.datagram() = has_address ? *fields->address : engine::SendWqe::Datagram{};
  if (has_address || entry.info().is_local()) return {};
  return reject(rule::kSendAh, "{} {} on DCI {:#x} names no target\n  fix: call mlx5dv_wr_set_dc_addr for each request",
                entry.info().name, entry.wr_id, qp_.qpn.raw());
}

}  // namespace uroce::verbs
