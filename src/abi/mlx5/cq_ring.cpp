#include "abi/mlx5/cq_ring.h"

#include "abi/ibverbs/watched.h"
#include "abi/mlx5/send_entry.h"

namespace uroce::abi::mlx5 {
namespace {

constexpr uint32_t kIndexMask = 0xff'ffff;  // Of the consumer's count, in either doorbell record.
constexpr int kCqeOpcodeShift = 4;

uint8_t syndrome_of(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_LOC_LEN_ERR: return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    case IBV_WC_LOC_PROT_ERR: return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    case IBV_WC_WR_FLUSH_ERR: return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    case IBV_WC_MW_BIND_ERR: return MLX5_CQE_SYNDROME_MW_BIND_ERR;
    case IBV_WC_BAD_RESP_ERR: return MLX5_CQE_SYNDROME_BAD_RESP_ERR;
    case IBV_WC_LOC_ACCESS_ERR: return MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR;
    case IBV_WC_REM_INV_REQ_ERR: return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    case IBV_WC_REM_ACCESS_ERR: return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    case IBV_WC_REM_OP_ERR: return MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
    case IBV_WC_RETRY_EXC_ERR: return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    case IBV_WC_RNR_RETRY_EXC_ERR: return MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
    case IBV_WC_REM_ABORT_ERR: return MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR;
    default: return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
  }
}

// Gives the CQE's opcode.
uint8_t describe_error(const ibv_wc& wc, bool is_receive, mlx5_cqe64& cqe) {
  // UCX takes a message that was cut short for harmless only with this. The card's other codes are not public.
  constexpr uint8_t kSequenceAborted = 0x99;
  mlx5_err_cqe error{};
  error.syndrome = syndrome_of(wc.status);
  error.vendor_err_synd = wc.status == IBV_WC_REM_ABORT_ERR ? kSequenceAborted : 0;
  std::memcpy(&cqe, &error, sizeof cqe);
  return is_receive ? MLX5_CQE_RESP_ERR : MLX5_CQE_REQ_ERR;
}

uint8_t describe_receive(const ibv_wc& wc, mlx5_cqe64& cqe) {
  constexpr uint32_t kGrhInData = 1 << 28;
  cqe.slid = htobe16(wc.slid);
  cqe.flags_rqpn = htobe32(((wc.wc_flags & IBV_WC_GRH) != 0 ? kGrhInData : 0) | (wc.sl & 0xf) << 24 | wc.src_qp);
  cqe.imm_inval_pkey = (wc.wc_flags & IBV_WC_WITH_INV) != 0 ? htobe32(wc.invalidated_rkey) : wc.imm_data;
  if (wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM) return MLX5_CQE_RESP_WR_IMM;
  if ((wc.wc_flags & IBV_WC_WITH_INV) != 0) return MLX5_CQE_RESP_SEND_INV;
  return (wc.wc_flags & IBV_WC_WITH_IMM) != 0 ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND;
}

}  // namespace

CqRing::CqRing(verbs::Cq& cq)
    : cq_(cq), watch_(cq.owner().runtime().doorbells(), *this, progress::DoorbellWatcher::Kind::kOfCq) {
  allocate(cq.cqe);
}

// Completions reach the ring in bursts, and it is the ring that says whether they are too many.
void CqRing::allocate(uint32_t capacity) {
  constexpr uint32_t kLongestBurst = 1 << 15;
  const uint32_t entries = std::bit_ceil(capacity + 1);
  Mapping memory = Mapping::anonymous(size_t{entries} * cq_.entry_bytes());
  Mapping copies = Mapping::anonymous(entries * sizeof(Completion));
  cq_.queue().resize(std::max({entries, kLongestBurst, cq_.queue().capacity()}));
  for (size_t index = 1; index <= entries; ++index)
    memory.data()[index * cq_.entry_bytes() - 1] = std::byte{MLX5_CQE_INVALID << kCqeOpcodeShift};
  entries_ = entries;
  memory_ = std::move(memory);
  copies_ = std::move(copies);
}

void CqRing::describe(mlx5dv_cq& out, bool is_first_version) {
  note_result(&out);
  out = {memory_.data(),
         reinterpret_cast<__be32*>(records_.data()),
         entries_,
         cq_.entry_bytes(),
         is_first_version ? &uar_address_ : uar_address_,
         cq_.id(),
         0};
}

uint32_t CqRing::unconsumed() const {
  return (written_ - be32toh(records_[kConsumed].load(std::memory_order_acquire))) & kIndexMask;
}

bool CqRing::look() {
  const uint32_t before = written_;
  // At most one lap at a time, so that a flood does not keep the engine thread here.
  for (Completion found{}; written_ - before < entries_ && cq_.collect({&found.wc, 1}, &found.detail) != 0;) {
    found.is_receive = engine::is_receive(found.wc);
    if (fault::hooks_enabled()) note_completions(cq_, {&found.wc, 1});
    add(found);
  }
  if (cq_.comp_channel() != nullptr) follow_arming();
  return written_ != before;
}

void CqRing::add(const Completion& completion) {
  if (cq_.ignores_overruns() || unconsumed() < entries_) {
    write(written_++, completion);
    if (completion.detail.is_solicited) solicited_until_ = written_;
    return;
  }
  const Status cause =
      reject(rule::kCqOverflow,
             "by its doorbell record, all {} entries of the ring were still to be read\n  fix: store the "
             "consumer's count there after reading, or make the CQ larger",
             entries_);
  if (cq_.overflow_now(cause))
    explain(diag::Origin::created_at(cq_.created_at()), cause,
            "IBV_EVENT_CQ_ERR: a completion was lost, and the CQ's QPs have failed");
}

// The owner bit is in the last word, so that is stored last. A CQE of 128 bytes has its fields in the second half.
void CqRing::write(uint32_t position, const Completion& completion) {
  const auto& [wc, detail, is_receive] = completion;
  const uint32_t index = position % entries_;
  reinterpret_cast<Completion*>(copies_.data())[index] = completion;
  mlx5_cqe64 cqe{};
  uint8_t opcode = MLX5_CQE_REQ;
  if (wc.status != IBV_WC_SUCCESS) {
    opcode = describe_error(wc, is_receive, cqe);
  } else {
    if (is_receive) opcode = describe_receive(wc, cqe);
    cqe.byte_cnt = htobe32(wc.byte_len);
    const uint64_t time = cq_.queue().address().timestamps ? detail.timestamp : engine::device_time();
    cqe.timestamp = htobe64(cq_.owner().device().ticks_at(time));
  }
  constexpr uint8_t kSolicited = 2;
  cqe.sop_drop_qpn = htobe32((is_receive ? 0 : card_opcode_of(detail.opcode) << 24) | wc.qp_num);
  cqe.wqe_counter = htobe16(static_cast<uint16_t>(detail.wqe_index));
  cqe.op_own = opcode << kCqeOpcodeShift | (detail.is_solicited && wc.status == IBV_WC_SUCCESS ? kSolicited : 0) |
               ((position & entries_) != 0 ? MLX5_CQE_OWNER_MASK : 0);
  const auto words = std::bit_cast<std::array<uint64_t, 8>>(cqe);
  auto* entry = reinterpret_cast<uint64_t*>(memory_.data() + size_t{index + 1} * cq_.entry_bytes()) - words.size();
  std::copy(words.begin(), words.end() - 1, entry);
  std::atomic_ref{entry[words.size() - 1]}.store(words.back(), std::memory_order_release);
}

// An arming holds the consumer's count, and is answered at once if the ring has more.
void CqRing::follow_arming() {
  if (records_[kArming].load(std::memory_order_relaxed) != kNotRung)
    arming_ = be32toh(records_[kArming].exchange(kNotRung));
  if (!arming_) return;
  const uint32_t unseen = (written_ - *arming_) & kIndexMask;
  if (unseen == 0 || ((*arming_ & MLX5_CQ_DB_REQ_NOT_SOL) != 0 && written_ - solicited_until_ >= unseen)) return;
  arming_.reset();
  announced_until_ = written_;
  cq_.queue().arm(false);
  cq_.queue().raise_event();
}

int CqRing::poll(std::span<ibv_wc> completions, engine::CqeDetail* detail) noexcept {
  const verbs::ControlLock lock;
  cq_.owner().runtime().doorbells().look_now();
  if (written_ - polled_ > entries_) {
    polled_ = written_ - entries_;
    explain(reject(rule::kCqOverflow, "all {} entries were waiting to be polled", entries_),
            "the ring of a CQ has been overrun, and completions were lost");
  }
  const size_t count = std::min<size_t>(completions.size(), written_ - polled_);
  for (ibv_wc& wc : completions.first(count)) {
    const Completion& next = reinterpret_cast<Completion*>(copies_.data())[polled_++ % entries_];
    note_result(&wc);
    wc = next.wc;
    if (detail != nullptr) *detail = next.detail;
  }
  if (count != 0) records_[kConsumed] = htobe32(polled_ & kIndexMask);
  return static_cast<int>(count);
}

void CqRing::arm(bool solicited_only) noexcept {
  const verbs::ControlLock lock;
  // Without DEVX, UCX reads the ring itself, arms by this call, and may never store its count. It has read all that
  // came before its last event.
  const uint32_t recorded = be32toh(records_[kConsumed]);
  const uint32_t consumed = (recorded != 0 || !cq_.ignores_overruns() ? recorded : announced_until_) & kIndexMask;
  records_[kArming] = htobe32((solicited_only ? MLX5_CQ_DB_REQ_NOT_SOL : MLX5_CQ_DB_REQ_NOT) | consumed);
  cq_.owner().runtime().doorbells().look_now();
}

bool CqRing::resize(uint32_t capacity) {
  look();
  std::vector<Completion> kept;
  for (uint32_t back = std::min(unconsumed(), entries_); back != 0; --back)
    kept.push_back(reinterpret_cast<Completion*>(copies_.data())[(written_ - back) % entries_]);
  if (kept.size() > capacity) return false;
  allocate(capacity);
  for (uint32_t position = written_ - kept.size(); const Completion& completion : kept) write(position++, completion);
  return true;
}

}  // namespace uroce::abi::mlx5
