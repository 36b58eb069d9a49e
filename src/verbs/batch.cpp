#include "verbs/batch.h"

namespace uroce::verbs {

void Batch::start() noexcept {
  lock_.lock();
  requests_.clear();
  sges_.clear();
  inline_data_.clear();
  vendor_fields_in_use_ = 0;
  dummy_.vendor = nullptr;
  mistake_ = {};
}

void Batch::spoil(Status status) noexcept {
  if (!mistake_.ok()) return;
  mistake_ = status;
  mistake_reason_ = diag::noted_reason();
}

ibv_send_wr& Batch::add(const ibv_qp_ex& qp, uint8_t opcode) noexcept {
  const engine::OpcodeInfo& info = engine::kOpcodes[opcode];
  if (!has(opcode == engine::kWrDecided ? engine::kWithRawWqe : info.send_op_flag))
    spoil(reject(rule::kSendBuilderUnasked, "send_ops_flags did not include opcode {} {}", opcode, info.name));
  ibv_send_wr& wr = requests_.emplace_back().wr;
  wr.wr_id = qp.wr_id;
  wr.opcode = static_cast<ibv_wr_opcode>(opcode);
  wr.send_flags = qp.wr_flags & ~unsigned{IBV_SEND_INLINE};  // The data setter decides that.
  return wr;
}

ibv_send_wr& Batch::last() noexcept {
  if (!requests_.empty()) return requests_.back().wr;
  spoil(reject(rule::kSendBuilder, "a setter came before any operation"));
  return dummy_;
}

VendorFields& Batch::vendor_fields() noexcept {
  VendorFields*& fields = static_cast<WorkRequest&>(last()).vendor;
  if (fields != nullptr) return *fields;
  if (vendor_fields_in_use_ == vendor_fields_.size()) vendor_fields_.push_back(std::make_unique<VendorFields>());
  fields = vendor_fields_[vendor_fields_in_use_++].get();
  return *fields = {};
}

void Batch::set_sges(std::span<const ibv_sge> sges) noexcept {
  last().num_sge = static_cast<int>(sges.size());
  last().send_flags &= ~unsigned{IBV_SEND_INLINE};
  if (!requests_.empty()) requests_.back().first_sge = sges_.size();
  sges_.insert(sges_.end(), sges.begin(), sges.end());
}

void Batch::set_inline(std::span<const ibv_data_buf> buffers) noexcept {
  constexpr size_t kPastAnyLimit = 1 << 16;
  const size_t offset = inline_data_.size();
  size_t length = 0;
  for (const ibv_data_buf& buffer : buffers) {
    length += std::min(buffer.length, kPastAnyLimit);
    if (length >= kPastAnyLimit)
      return spoil(reject(rule::kSendInlineLimit, "the message is at least {} bytes", kPastAnyLimit));
    const auto* bytes = static_cast<const std::byte*>(buffer.addr);
    inline_data_.insert(inline_data_.end(), bytes, bytes + buffer.length);
  }
  set_sges(std::array{ibv_sge{offset, static_cast<uint32_t>(length), 0}});
  last().send_flags |= IBV_SEND_INLINE;
}

Status Batch::complete(Sender& sender, const void* posted_from) noexcept {
  const std::lock_guard lock{lock_, std::adopt_lock};
  if (!mistake_.ok()) return reject(*mistake_.broken, "{}", std::string_view{mistake_reason_});
  ibv_send_wr* first = nullptr;
  ibv_send_wr** link = &first;
  for (auto& [wr, first_sge] : requests_) {
    wr.sg_list = sges_.data() + first_sge;
    if ((wr.send_flags & IBV_SEND_INLINE) != 0) wr.sg_list->addr += address_of(inline_data_.data());
    *std::exchange(link, &wr.next) = &wr;
  }
  return first == nullptr ? Status{} : sender.post(first, Sender::Via::kBuilder, posted_from);
}

}  // namespace uroce::verbs
