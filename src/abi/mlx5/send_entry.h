// Turns a send WQE in ConnectX's format into a work request. Whatever its bytes are, it reads only those.
#pragma once

#include "abi/mlx5/address_vector.h"

namespace uroce::abi::mlx5 {

inline constexpr uint32_t kSegmentBytes = 16;
// In a data segment, a byte_count of 0 stands for this.
inline constexpr uint32_t kBytesForZero = 1U << 31;

// By its control segment, which is always there.
uint32_t bytes_of_entry(const std::byte* control);

// Decodes `fields.bytes` into the rest of `fields` and into `wr`. `index` is its place in a ring, if it is from one.
void decode_send(verbs::Qp& qp, Routes& routes, std::optional<uint16_t> index, ibv_send_wr& wr,
                 verbs::VendorFields& fields) noexcept;

// The opcode of the WQE that a request would have been.
uint8_t card_opcode_of(uint8_t opcode);

}  // namespace uroce::abi::mlx5
