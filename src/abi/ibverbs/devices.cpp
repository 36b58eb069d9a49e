// Listing, opening and querying devices.
#include <endian.h>
#include <net/if.h>

#include "abi/ibverbs/boundary.h"
#include "engine/completion_ring.h"
#include "verbs/attributes.h"

#undef ibv_query_port

using namespace uroce;
using namespace uroce::abi;
using verbs::Context;
using verbs::Device;

namespace {

Device& device_of(const ibv_context* context) { return Context::find(context).device(); }

int query_port(ibv_context* context, uint8_t port, ibv_port_attr* attr, size_t size) {
  return zero_or_errno("ibv_query_port", [&] {
    const Context& open = Context::find(context);
    copy_out(attr, size,
             verbs::describe_port(open.device(), port, open.engine().header().ports[open.device().index()][port]));
  });
}

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* input, ibv_device_attr_ex* attr,
                    size_t size) {
  return zero_or_errno("ibv_query_device_ex", [&] {
    if (input != nullptr) verbs::check_flags(input->comp_mask, 0, "comp_mask");
    copy_out(attr, size, verbs::describe_device(device_of(context)));
    set_port_count(attr, size, device_of(context).profile().phys_port_cnt);
  });
}

int query_rt_values(ibv_context* context, ibv_values_ex* values) {
  note_result(values);
  return zero_or_errno("ibv_query_rt_values_ex", [&] {
    const Device& device = device_of(context);
    if (device.profile().hca_core_clock == 0)
      refuse(rule::kUnsupported, "hca_core_clock is 0: this device has no clock to read");
    verbs::check_flags(values->comp_mask, IBV_VALUES_MASK_RAW_CLOCK, "comp_mask");
    values->raw_clock = {
        0, static_cast<long>(device.ticks_at(engine::device_time()))};  // Ticks go in tv_nsec, as on ConnectX.
  });
}

std::optional<ibv_gid_entry> gid_entry(const Device& device, uint32_t port, uint32_t index) {
  const auto gid = device.gid(port, index);
  if (!gid) return std::nullopt;
  if (!device.is_roce()) return ibv_gid_entry{std::bit_cast<ibv_gid>(gid->gid), index, port, IBV_GID_TYPE_IB, 0};
  return ibv_gid_entry{std::bit_cast<ibv_gid>(gid->gid), index, port,
                       gid->roce_v1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2,
                       if_nametoindex(device.netdev_name(port).c_str())};
}

}  // namespace

void uroce::abi::add_device_operations(verbs_context& table) {
  table.query_port = query_port;
  table.query_device_ex = query_device_ex;
  table.query_rt_values = query_rt_values;
}

UROCE_EXPORT ibv_device** ibv_get_device_list(int* num_devices) {
  note_result(num_devices);
  return pointer_or_null(__func__, [&] {
    if (num_devices != nullptr) *num_devices = 0;
    auto& devices = verbs::devices();
    auto** list = new ibv_device* [devices.size() + 1] {};
    std::ranges::transform(devices, list, [](Device& device) { return &device; });
    if (num_devices != nullptr) *num_devices = static_cast<int>(devices.size());
    return list;
  });
}

UROCE_EXPORT void ibv_free_device_list(ibv_device** list) { delete[] list; }
UROCE_EXPORT const char* ibv_get_device_name(ibv_device* device) { return device->name; }
UROCE_EXPORT __be64 ibv_get_device_guid(ibv_device* device) { return htobe64(static_cast<Device*>(device)->guid()); }

// The kernel does not know this device, and a valid index would send programs to RDMA netlink.
UROCE_EXPORT int ibv_get_device_index(ibv_device* /*device*/) { return -1; }

Device& uroce::abi::find_device(const ibv_device* device) {
  auto& devices = verbs::devices();
  const auto found = std::ranges::find_if(devices, [&](const Device& ours) { return &ours == device; });
  if (found == devices.end()) refuse(rule::kBadArgument, "the device is not from ibv_get_device_list");
  return *found;
}

UROCE_EXPORT ibv_context* ibv_open_device(ibv_device* device) {
  return pointer_or_null(__func__, [&] { return &Context::open(find_device(device), operations()).context; });
}

UROCE_EXPORT ibv_context* ibv_import_device(int cmd_fd) {
  return pointer_or_null(__func__, [&] { return &Context::import(cmd_fd, operations()).context; });
}

UROCE_EXPORT int ibv_close_device(ibv_context* context) {
  return zero_or_minus_one(__func__, [&] { Context::find(context).close(); });
}

UROCE_EXPORT int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  note_result(device_attr);
  return zero_or_errno(__func__, [&] { *device_attr = verbs::describe_device(device_of(context)).orig_attr; });
}

// Programs that call this directly have the structure of 2013.
UROCE_EXPORT int ibv_query_port(ibv_context* context, uint8_t port_num, _compat_ibv_port_attr* port_attr) {
  return query_port(context, port_num, reinterpret_cast<ibv_port_attr*>(port_attr),
                    offsetof(ibv_port_attr, port_cap_flags2));
}

UROCE_EXPORT int ibv_query_port_speed(ibv_context* context, uint32_t port_num, uint64_t* port_speed) {
  note_result(port_speed);
  return zero_or_errno(__func__, [&] {
    device_of(context).check_port(port_num);
    *port_speed = verbs::link_rate(device_of(context).profile()).hundred_megabits;
  });
}

UROCE_EXPORT int ibv_query_gid(ibv_context* context, uint8_t port_num, int index, ibv_gid* gid) {
  note_result(gid);
  return zero_or_minus_one(__func__, [&] {
    *gid = std::bit_cast<ibv_gid>(device_of(context).gid(port_num, index).value_or(verbs::GidEntry{}).gid);
  });
}

UROCE_EXPORT int _ibv_query_gid_ex(ibv_context* context, uint32_t port_num, uint32_t gid_index, ibv_gid_entry* entry,
                                   uint32_t flags, size_t entry_size) {
  bool empty = false;
  const int error = zero_or_errno("ibv_query_gid_ex", [&] {
    verbs::check_flags(flags, 0, "flags");
    const auto found = gid_entry(device_of(context), port_num, gid_index);
    empty = !found;
    if (found) copy_out(entry, entry_size, *found);
  });
  return empty ? errno = ENODATA : error;  // An answer: it is how programs scan the table.
}

UROCE_EXPORT ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t max_entries,
                                          uint32_t flags, size_t entry_size) {
  size_t count = 0;
  const int error = zero_or_errno("ibv_query_gid_table", [&] {
    verbs::check_flags(flags, 0, "flags");
    const Device& device = device_of(context);
    for (uint32_t port = 1; port <= device.profile().phys_port_cnt; ++port) {
      for (uint32_t index = 0; index < device.profile().gid_tbl_len; ++index) {
        const auto found = gid_entry(device, port, index);
        if (!found) continue;
        if (count == max_entries)
          refuse(rule::kBadArgument, "the device has more than max_entries ({}) GIDs", max_entries);
        copy_out(reinterpret_cast<std::byte*>(entries) + count++ * entry_size, entry_size, *found);
      }
    }
  });
  return error != 0 ? -error : static_cast<ssize_t>(count);
}

// Private to rdma-core, with an enum of its own in which RoCE v2 is 1.
UROCE_EXPORT int ibv_query_gid_type(ibv_context* context, uint8_t port_num, unsigned index, int* type) {
  note_result(type);
  return zero_or_minus_one(__func__, [&] {
    const auto entry = device_of(context).gid(port_num, index);
    *type = entry && !entry->roce_v1 && device_of(context).is_roce() ? 1 : 0;
  });
}

UROCE_EXPORT int ibv_query_pkey(ibv_context* context, uint8_t port_num, int index, __be16* pkey) {
  note_result(pkey);
  return zero_or_minus_one(__func__, [&] { *pkey = htobe16(device_of(context).pkey(port_num, index).raw()); });
}

UROCE_EXPORT int ibv_get_pkey_index(ibv_context* context, uint8_t port_num, __be16 pkey) {
  uint32_t index = 0;
  const int error = zero_or_errno(__func__, [&] {
    const Device& device = device_of(context);
    while (index < device.profile().pkey_tbl_len && device.pkey(port_num, index).raw() != be16toh(pkey)) ++index;
    if (index == device.profile().pkey_tbl_len)
      refuse(rule::kPkeyIndex,
             "P_Key {:#x} is not in the table\n  fix: choose one that ibv_query_pkey gives, in network order",
             be16toh(pkey));
  });
  return error != 0 ? -1 : static_cast<int>(index);
}

// A forked child always gets its own copy of registered memory.
UROCE_EXPORT int ibv_fork_init() {
  verbs::note_fork_init();
  return 0;
}
UROCE_EXPORT_UNDECLARED(int, ibv_is_fork_initialized, ()) { return kForkUnneeded; }
UROCE_EXPORT int ibv_dontfork_range(void* /*base*/, size_t /*size*/) { return 0; }
UROCE_EXPORT int ibv_dofork_range(void* /*base*/, size_t /*size*/) { return 0; }
