#pragma once

#include "mem/shareable_buffer.h"
#include "verbs/context.h"

namespace uroce::verbs {

// Memory that the program reaches only through copies and zero-based regions.
class DeviceMemory final : public Object, public ibv_dm {
 public:
  using Public = ibv_dm;
  static constexpr std::string_view kName = "device memory";
  DeviceMemory(Context& context, const ibv_alloc_dm_attr& attr, const ibv_dm& operations);

  std::span<std::byte> bytes(uint64_t offset, size_t length) const;
  std::span<std::byte> all_bytes() const { return bytes(0, memory_.size()); }
  std::span<std::byte> bytes_to_copy(uint64_t offset, size_t length) const;

 private:
  Quota quota_;
  mem::ShareableBuffer memory_;
};

}  // namespace uroce::verbs
