// What both ends of a copy ring know of its entries.
#pragma once

#include "engine/qp_context.h"

namespace uroce::engine {

using shm::CopyRing;
using shm::RingEntry;
using RingFields = RingEntry::Fields;

// Short data shares the entry's line. Longer data begins on a line of its own, which makes both copies faster.
constexpr uint32_t lead_for(uint32_t length) {
  return length <= 2 * kCacheLine - sizeof(RingEntry) ? sizeof(RingEntry) : kCacheLine;
}
constexpr uint32_t ring_lines_for(uint32_t length) {
  return static_cast<uint32_t>(shm::lines_for(lead_for(length) + length));
}

inline RingEntry& entry_at(CopyRing& ring, uint32_t position) {
  return *reinterpret_cast<RingEntry*>(&ring.bytes[position % CopyRing::kLines * kCacheLine]);
}
inline std::byte* data_of(RingEntry& entry, uint32_t length) {
  return reinterpret_cast<std::byte*>(&entry) + lead_for(length);
}

inline uint64_t stamp_for(const RingFields& fields, uint32_t position) {
  return uint64_t{Checksum{position}.add_all(fields).narrow()} << 32 | position;
}

// Not 0, so that a line of zeros is no entry.
inline constexpr uint32_t kFirstRingPosition = CopyRing::kLines;

// Positions wrap.
constexpr bool is_before(uint32_t position, uint32_t other) { return static_cast<int32_t>(position - other) < 0; }

constexpr bool completes_receive(const RingFields& fields) { return fields.kind >= RingEntry::kSend; }

inline shm::ReceiveCqe cqe_for(const RingFields& fields, bool placed) {
  const bool is_send = fields.kind == RingEntry::kSend;
  return {
      .qp = fields.qp,
      .byte_len = static_cast<uint32_t>(fields.byte_len),
      .immediate = fields.immediate,
      .source_qpn = static_cast<uint32_t>(fields.source_qpn),
      .source_lid = static_cast<uint16_t>(fields.source_lid),
      .status = static_cast<uint8_t>(placed ? IBV_WC_SUCCESS : (is_send ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_ACCESS_ERR)),
      .opcode = static_cast<uint8_t>(is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM),
      .wc_flags = static_cast<uint8_t>(fields.wc_flags),
      .service_level = static_cast<uint8_t>(fields.service_level)};
}

// Whoever finds the entry's memory gone fails its QP, as the responder would have. Notes the reason.
[[gnu::cold, gnu::noinline]] Status refuse_entry(const Process& process, const RingFields& fields) noexcept;

}  // namespace uroce::engine
