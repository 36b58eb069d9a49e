#include "abi/efa/completion_ring.h"

#include "abi/ibverbs/watched.h"
#include "verbs/efa.h"

namespace uroce::abi::efa {
namespace {

RingOpcode ring_opcode_of(ibv_wc_opcode opcode) {
  if (opcode == IBV_WC_RDMA_READ) return RingOpcode::kRead;
  return opcode == IBV_WC_RDMA_WRITE || opcode == IBV_WC_RECV_RDMA_WITH_IMM ? RingOpcode::kWrite : RingOpcode::kSend;
}

// It lacks its phase.
CompletionDescriptor descriptor_of(verbs::Cq& cq, const ibv_wc& of_engine) {
  ibv_wc wc = of_engine;
  verbs::report_as_efa(wc);
  const RingOpcode opcode = ring_opcode_of(of_engine.opcode);
  const bool is_receive = engine::is_receive(wc);
  CompletionDescriptor descriptor{
      .request_id = static_cast<uint16_t>(wc.wr_id),
      .status = static_cast<uint8_t>(wc.vendor_err),
      .flags = static_cast<uint8_t>(static_cast<int>(opcode) << CompletionDescriptor::kOpcodeShift |
                                    (is_receive ? CompletionDescriptor::kOfReceive : CompletionDescriptor::kOfSend)),
      .qpn = static_cast<uint16_t>(wc.qp_num)};
  if (!is_receive) return descriptor;
  if ((wc.wc_flags & IBV_WC_WITH_IMM) != 0) descriptor.flags |= CompletionDescriptor::kHasImmediate;
  if (verbs::is_unsolicited(of_engine)) descriptor.flags |= CompletionDescriptor::kUnsolicited;
  descriptor.length = static_cast<uint16_t>(wc.byte_len);
  descriptor.ah = wc.slid;
  descriptor.source_qpn = static_cast<uint16_t>(wc.src_qp);
  descriptor.immediate = be32toh(wc.imm_data);
  if (opcode == RingOpcode::kWrite) {
    descriptor.source_gid = {static_cast<uint8_t>(wc.byte_len >> 16), static_cast<uint8_t>(wc.byte_len >> 24)};
  } else if (cq.wc_read_sgid != nullptr && wc.status == IBV_WC_SUCCESS) {
    descriptor.source_gid = verbs::unknown_sender_of(cq.owner().runtime(), of_engine).value_or(proto::Gid{}).bytes;
  }
  return descriptor;
}

}  // namespace

CompletionRing::CompletionRing(verbs::Cq& cq)
    : cq_(cq),
      entries_(cq.queue().capacity()),
      memory_(Mapping::anonymous(entries_ * sizeof(CompletionDescriptor))),
      watch_(cq.owner().runtime().doorbells(), *this, progress::DoorbellWatcher::Kind::kOfCq) {
  copies_.reserve(entries_);
}

CompletionRing::~CompletionRing() {
  if (verbs::CompChannel* channel = cq_.comp_channel()) channel->withdraw_by_address(cq_);
}

efadv::CqAttr CompletionRing::describe() const {
  return {.buffer = reinterpret_cast<uint8_t*>(memory_.data()),
          .entry_size = sizeof(CompletionDescriptor),
          .num_entries = entries_,
          .doorbell = reinterpret_cast<uint32_t*>(&doorbell_)};
}

bool CompletionRing::look() {
  const uint32_t before = written_;
  std::array<ibv_wc, 16> room;
  // At most one lap at a time, so that a flood does not keep the engine thread here.
  for (size_t found = room.size(); found == room.size() && written_ - before < entries_;) {
    found = cq_.collect(room);
    const std::span completions = std::span{room}.first(found);
    if (fault::hooks_enabled() && found != 0) note_completions(cq_, completions);
    for (const ibv_wc& wc : completions) write(wc);
  }
  if (cq_.comp_channel() != nullptr) follow_doorbell();
  return written_ != before;
}

// The phase is in the first word, so that is stored last. It is 1 on the first lap.
void CompletionRing::write(const ibv_wc& wc) {
  CompletionDescriptor descriptor = descriptor_of(cq_, wc);
  if (written_ / entries_ % 2 == 0) descriptor.flags |= CompletionDescriptor::kPhase;
  const uint32_t index = written_++ % entries_;
  index < copies_.size() ? void(copies_[index] = wc) : copies_.push_back(wc);
  const auto words = std::bit_cast<std::array<uint64_t, 4>>(descriptor);
  auto* entry = reinterpret_cast<uint64_t*>(memory_.data()) + index * words.size();
  std::copy(words.begin() + 1, words.end(), entry + 1);
  std::atomic_ref{*entry}.store(words[0], std::memory_order_release);
}

// The card sees every store, and we see only the last. One that does not arm may have covered one that did, so it
// counts too. That can raise an event which the card would not, but never more than one unread.
void CompletionRing::follow_doorbell() {
  if (doorbell_.load(std::memory_order_relaxed) != kNotRung)
    arming_ = doorbell_.exchange(kNotRung) | (arming_.value_or(0) & kCqDoorbellArms);
  if (!arming_ || static_cast<uint16_t>(*arming_) == static_cast<uint16_t>(written_)) return;
  verbs::CompChannel& channel = *cq_.comp_channel();
  if ((*std::exchange(arming_, std::nullopt) & kCqDoorbellArms) != 0 || !channel.has_unread_events())
    channel.signal_by_address(cq_);
}

int CompletionRing::poll(std::span<ibv_wc> completions, engine::CqeDetail* /*detail*/) noexcept {
  const verbs::ControlLock lock;
  cq_.owner().runtime().doorbells().look_now();
  if (written_ - polled_ > entries_) {
    polled_ = written_ - entries_;
    const Status cause = reject(rule::kCqOverflow, "all {} entries were waiting to be polled", entries_);
    explain(cause, "the ring of a CQ has been overrun, and completions were lost");
  }
  const size_t count = std::min<size_t>(completions.size(), written_ - polled_);
  for (ibv_wc& wc : completions.first(count)) wc = copies_[polled_++ % entries_];
  return static_cast<int>(count);
}

void CompletionRing::arm(bool /*solicited_only*/) noexcept {
  const verbs::ControlLock lock;
  doorbell_ = kCqDoorbellArms | static_cast<uint16_t>(polled_);
  cq_.owner().runtime().doorbells().look_now();
}

}  // namespace uroce::abi::efa
