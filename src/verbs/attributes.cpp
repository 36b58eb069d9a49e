#include "verbs/attributes.h"

#include <endian.h>

#include <climits>

namespace uroce::verbs {
namespace {

// Newer than Debian 12's header.
constexpr uint64_t kDeviceFlushGlobal = uint64_t{1} << 38;
constexpr uint64_t kDeviceAtomicWrite = uint64_t{1} << 40;

int clamped(uint64_t value) { return static_cast<int>(std::min<uint64_t>(value, INT_MAX)); }

unsigned capability_flags(const Profile& profile) {
  unsigned flags = IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_CURR_QP_STATE_MOD |
                   IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_MGT_EXTENSIONS;
  if (profile.max_srq != 0) flags |= IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_XRC;
  if (profile.max_mw != 0) flags |= IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  return flags;
}

ibv_device_attr basic_attributes(const Device& device) {
  const Profile& profile = device.profile();
  ibv_device_attr attr{};
  std::string_view{UROCE_VERSION}.copy(attr.fw_ver, sizeof attr.fw_ver - 1);
  attr.node_guid = attr.sys_image_guid = htobe64(device.guid());
  attr.max_mr_size = profile.max_mr_size;
  attr.page_size_cap = ~uint64_t{page_size() - 1};
  attr.vendor_id = profile.vendor_id;
  attr.vendor_part_id = profile.vendor_part_id;
  attr.hw_ver = profile.hw_ver;
  attr.max_qp = clamped(profile.max_qp);
  attr.max_qp_wr = clamped(profile.max_qp_wr);
  attr.device_cap_flags = capability_flags(profile);
  attr.max_sge = clamped(profile.max_sge);
  attr.max_sge_rd = clamped(profile.max_sge_rd);
  attr.max_cq = clamped(profile.max_cq);
  attr.max_cqe = clamped(profile.max_cqe);
  attr.max_mr = clamped(profile.max_mr);
  attr.max_pd = clamped(profile.max_pd);
  attr.max_qp_rd_atom = clamped(profile.max_qp_rd_atom);
  attr.max_res_rd_atom = clamped(uint64_t{profile.max_qp_rd_atom} * profile.max_qp);
  attr.max_qp_init_rd_atom = clamped(profile.max_qp_init_rd_atom);
  attr.atomic_cap = profile.atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  attr.max_mw = clamped(profile.max_mw);
  attr.max_mcast_grp = clamped(profile.max_mcast_grp);
  attr.max_mcast_qp_attach = clamped(profile.max_mcast_qp_attach);
  attr.max_total_mcast_qp_attach = attr.max_mcast_grp * attr.max_mcast_qp_attach;
  attr.max_ah = clamped(profile.max_ah);
  attr.max_srq = clamped(profile.max_srq);
  attr.max_srq_wr = clamped(profile.max_srq_wr);
  attr.max_srq_sge = clamped(profile.max_srq_sge);
  attr.max_pkeys = static_cast<uint16_t>(profile.max_pkeys);
  attr.local_ca_ack_delay = 15;
  attr.phys_port_cnt = static_cast<uint8_t>(profile.phys_port_cnt);
  return attr;
}

}  // namespace

ibv_device_attr_ex describe_device(const Device& device) {
  const Profile& profile = device.profile();
  const uint32_t messages =
      IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | (profile.max_srq != 0 ? IBV_ODP_SUPPORT_SRQ_RECV : 0);
  const uint32_t reliable =
      messages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | (profile.atomics ? IBV_ODP_SUPPORT_ATOMIC : 0);
  ibv_device_attr_ex attr{};
  attr.orig_attr = basic_attributes(device);
  attr.odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT, {reliable, messages | IBV_ODP_SUPPORT_WRITE, messages}};
  attr.xrc_odp_caps = profile.max_srq != 0 ? reliable : 0;
  attr.completion_timestamp_mask = INT64_MAX;
  attr.hca_core_clock = 1'000'000;  // In kHz: it counts nanoseconds.
  attr.device_cap_flags_ex = attr.orig_attr.device_cap_flags | kDeviceFlushGlobal | kDeviceAtomicWrite;
  attr.cq_mod_caps = {kMostModerationCount, kMostModerationPeriod};
  attr.max_dm_size = profile.max_dm_size;
  attr.phys_port_cnt_ex = profile.phys_port_cnt;
  return attr;
}

ibv_port_attr describe_port(const Device& device, uint8_t port, const nic::PortCounters& counters) {
  constexpr uint8_t kFourLanes = 2;
  constexpr uint8_t kLaneOf25Gigabits = 32;
  constexpr uint8_t kDisabled = 3;
  constexpr uint8_t kLinkUp = 5;
  device.check_port(port);
  ibv_port_attr attr{};
  attr.state = device.is_up(port) ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attr.max_mtu = device.max_mtu();
  attr.active_mtu = device.active_mtu(port);
  attr.gid_tbl_len = clamped(device.profile().gid_tbl_len);
  attr.port_cap_flags = IBV_PORT_IP_BASED_GIDS;
  attr.max_msg_sz = device.profile().max_msg_sz;
  attr.bad_pkey_cntr = counters.bad_pkeys;
  attr.qkey_viol_cntr = counters.bad_qkeys;
  attr.pkey_tbl_len = static_cast<uint16_t>(device.profile().max_pkeys);
  attr.max_vl_num = 1;
  attr.active_width = kFourLanes;
  attr.active_speed = kLaneOf25Gigabits;
  attr.phys_state = device.is_up(port) ? kLinkUp : kDisabled;
  attr.link_layer = IBV_LINK_LAYER_ETHERNET;
  return attr;
}

uint32_t offered_opcodes(const Profile& profile, ibv_qp_type type) {
  uint32_t offered = 0;
  for (size_t opcode = 0; opcode < nic::kOpcodes.size(); ++opcode) {
    const nic::OpcodeInfo& info = nic::kOpcodes[opcode];
    const bool withheld =
        (info.is_atomic() && !profile.atomics) || (info.operation == nic::Operation::kBind && profile.max_mw == 0);
    if ((info.qp_types & nic::type_bit(type)) != 0 && !withheld) offered |= 1U << opcode;
  }
  return offered;
}

}  // namespace uroce::verbs
