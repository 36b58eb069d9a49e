// How a message is cut into SRD's packets.
#pragma once

#include "engine/gather.h"

namespace uroce::srd {

// By one READ packet.
inline constexpr uint32_t kMostSegmentsAsked = 64;

// An empty message has one.
constexpr uint32_t segments_in(uint32_t length, uint32_t segment_bytes) {
  return length == 0 ? 1 : (length - 1) / segment_bytes + 1;
}
constexpr uint32_t bytes_in_segment(uint32_t length, uint32_t segment_bytes, uint32_t segment) {
  return std::min(segment_bytes, length - segment * segment_bytes);
}

// Puts a part of what a READ has found into its buffers.
inline Status place_fetched(engine::Initiator& own, const engine::QpContext& qp, engine::SendWqe& wqe, size_t offset,
                            std::span<const std::byte> bytes) noexcept {
  engine::Pieces pieces;
  if (const Status local = engine::gather(own, qp, wqe, pieces.data()); !local.ok()) return local;
  mem::LocalBytes data = engine::bytes_of(wqe, pieces.data());
  data.skip(offset);
  data.copy_in(bytes.data(), bytes.size());
  return data.is_gone() ? engine::local_memory_gone() : Status{};
}

}  // namespace uroce::srd
