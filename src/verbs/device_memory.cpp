#include "verbs/device_memory.h"

namespace uroce::verbs {
namespace {

size_t checked_length(const Profile& profile, const ibv_alloc_dm_attr& attr) {
  check_flags(attr.comp_mask, 0, "comp_mask");
  if (profile.max_dm_size != 0 && (attr.length == 0 || attr.length > profile.max_dm_size)) {
    refuse(rule::kDeviceMemoryRange, "the length is {}, max_dm_size is {}", attr.length, profile.max_dm_size);
  }
  if (attr.log_align_req > static_cast<unsigned>(std::countr_zero(page_size()))) {
    refuse(rule::kDeviceMemoryRange, "log_align_req is {}, which is more than a page", attr.log_align_req);
  }
  return std::max<size_t>(attr.length, 1);
}

}  // namespace

DeviceMemory::DeviceMemory(Context& context, const ibv_alloc_dm_attr& attr, const ibv_dm& operations)
    : Object(context),
      ibv_dm{&context.context, operations.memcpy_to_dm, operations.memcpy_from_dm},
      quota_(context.device(), Resource::kDeviceMemory, checked_length(context.profile(), attr)),
      memory_(attr.length) {
  set_handle(*this, id());
}

std::span<std::byte> DeviceMemory::bytes(uint64_t offset, size_t length) const {
  if (offset > memory_.size() || length > memory_.size() - offset) {
    refuse(rule::kDeviceMemoryRange, "{} bytes at offset {} are not inside the {} allocated", length, offset,
           memory_.size());
  }
  return {memory_.data() + offset, length};
}

std::span<std::byte> DeviceMemory::bytes_to_copy(uint64_t offset, size_t length) const {
  if (offset % 4 != 0 || length % 4 != 0)
    refuse(rule::kDeviceMemoryRange, "offset {} and length {} must be multiples of 4", offset, length);
  return bytes(offset, length);
}

}  // namespace uroce::verbs
