#include "verbs/attributes.h"

#include <endian.h>

#include <climits>

namespace uroce::verbs {
namespace {

int clamped(uint64_t value) { return static_cast<int>(std::min<uint64_t>(value, INT_MAX)); }

// Of the NIC's flags, those that are true of uroce too.
unsigned capability_flags(const Profile& profile) {
  unsigned working = IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_CURR_QP_STATE_MOD |
                     IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_MGT_EXTENSIONS |
                     IBV_DEVICE_PORT_ACTIVE_EVENT;
  if (profile.max_srq != 0) working |= IBV_DEVICE_SRQ_RESIZE;
  if (profile.max_mw != 0) working |= IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  return (profile.device_cap_flags & working) | (offers_xrc(profile) ? IBV_DEVICE_XRC : 0);
}

ibv_device_attr basic_attributes(const Device& device) {
  const Profile& profile = device.profile();
  ibv_device_attr attr{};
  (profile.fw_ver.empty() ? UROCE_VERSION : profile.fw_ver).copy(attr.fw_ver, sizeof attr.fw_ver - 1);
  attr.node_guid = attr.sys_image_guid = htobe64(device.guid());
  attr.max_mr_size = profile.max_mr_size;
  attr.page_size_cap = profile.page_size_cap != 0 ? profile.page_size_cap : ~uint64_t{page_size() - 1};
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
  attr.max_res_rd_atom = clamped(profile.max_res_rd_atom);
  attr.max_qp_init_rd_atom = clamped(profile.max_qp_init_rd_atom);
  attr.atomic_cap = static_cast<ibv_atomic_cap>(profile.atomic_cap());
  attr.max_mw = clamped(profile.max_mw);
  attr.max_mcast_grp = clamped(profile.max_mcast_grp);
  attr.max_mcast_qp_attach = clamped(profile.max_mcast_qp_attach);
  attr.max_total_mcast_qp_attach = clamped(profile.max_total_mcast_qp_attach);
  attr.max_fmr = clamped(profile.max_fmr);
  attr.max_map_per_fmr = clamped(profile.max_map_per_fmr);
  attr.max_ah = clamped(profile.max_ah);
  attr.max_srq = clamped(profile.max_srq);
  attr.max_srq_wr = clamped(profile.max_srq_wr);
  attr.max_srq_sge = clamped(profile.max_srq_sge);
  attr.max_pkeys = static_cast<uint16_t>(profile.max_pkeys);
  attr.local_ca_ack_delay = static_cast<uint8_t>(profile.local_ca_ack_delay);
  attr.phys_port_cnt = static_cast<uint8_t>(profile.phys_port_cnt);
  return attr;
}

}  // namespace

ibv_device_attr_ex describe_device(const Device& device) {
  const Profile& profile = device.profile();
  const auto has_opcode = [&](unsigned opcode) { return (profile.opcodes >> opcode & 1) != 0; };
  ibv_device_attr_ex attr{};
  attr.orig_attr = basic_attributes(device);
  attr.odp_caps = {profile.general_odp_caps,
                   {odp_caps(profile, IBV_QPT_RC), odp_caps(profile, IBV_QPT_UC), odp_caps(profile, IBV_QPT_UD)}};
  attr.xrc_odp_caps = odp_caps(profile, IBV_QPT_XRC_SEND);
  attr.completion_timestamp_mask = profile.completion_timestamp_mask;
  attr.hca_core_clock = profile.hca_core_clock;
  attr.device_cap_flags_ex = attr.orig_attr.device_cap_flags | (has_opcode(kWrFlush) ? kDeviceFlushGlobal : 0) |
                             (has_opcode(kWrAtomicWrite) ? kDeviceAtomicWrite : 0);
  attr.cq_mod_caps = {static_cast<uint16_t>(profile.max_cq_count), static_cast<uint16_t>(profile.max_cq_period)};
  attr.max_dm_size = profile.max_dm_size;
  return attr;
}

ibv_port_attr describe_port(const Device& device, uint8_t port, const shm::PortCounters& counters) {
  constexpr uint32_t kWorkingFlags = IBV_PORT_SL_MAP_SUP | IBV_PORT_SYS_IMAGE_GUID_SUP | IBV_PORT_EXTENDED_SPEEDS_SUP |
                                     IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
  constexpr uint32_t kFastestInAByte = 128;
  constexpr uint8_t kDisabled = 3;
  constexpr uint8_t kLinkUp = 5;
  device.check_port(port);
  const Profile& profile = device.profile();
  ibv_port_attr attr{};
  attr.state = device.is_up(port) ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attr.max_mtu = device.max_mtu();
  attr.active_mtu = device.active_mtu(port);
  attr.gid_tbl_len = clamped(profile.gid_tbl_len);
  attr.port_cap_flags = profile.port_cap_flags & kWorkingFlags;
  attr.max_msg_sz = profile.max_msg_sz;
  attr.bad_pkey_cntr = counters.bad_pkeys;
  attr.qkey_viol_cntr = counters.bad_qkeys;
  attr.pkey_tbl_len = static_cast<uint16_t>(profile.pkey_tbl_len);
  attr.lid = device.lid(port);
  attr.sm_lid = device.is_infiniband() ? 1 : 0;
  attr.max_vl_num = static_cast<uint8_t>(profile.max_vl_num);
  attr.subnet_timeout = static_cast<uint8_t>(profile.subnet_timeout);
  attr.active_width = static_cast<uint8_t>(profile.active_width);
  attr.active_speed = static_cast<uint8_t>(std::min(profile.active_speed, kFastestInAByte));
  attr.flags = profile.grh_required || device.is_roce() ? IBV_QPF_GRH_REQUIRED : 0;
  attr.phys_state = device.is_up(port) ? kLinkUp : kDisabled;
  attr.link_layer = device.is_infiniband() ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  if (device.is_efa()) {
    attr.link_layer = IBV_LINK_LAYER_UNSPECIFIED;
    attr.lmc = 1;
  }
  return attr;
}

// Both codes are one bit, whose place chooses the entry.
LinkRate link_rate(const Profile& profile) {
  constexpr std::array<unsigned, 5> kLanes{1, 4, 8, 12, 2};
  constexpr auto kSpeeds = std::to_array<std::pair<unsigned, std::string_view>>({{25, "SDR"},
                                                                                 {50, "DDR"},
                                                                                 {100, "QDR"},
                                                                                 {100, "FDR10"},
                                                                                 {140, "FDR"},
                                                                                 {250, "EDR"},
                                                                                 {500, "HDR"},
                                                                                 {1000, "NDR"},
                                                                                 {2000, "XDR"}});
  const unsigned lanes = kLanes.at(std::countr_zero(profile.active_width));
  const auto [per_lane, generation] = kSpeeds.at(std::countr_zero(profile.active_speed));
  return {lanes, lanes * per_lane, generation};
}

uint32_t odp_caps(const Profile& profile, ibv_qp_type type) {
  if (type == IBV_QPT_XRC_RECV) type = IBV_QPT_XRC_SEND;
  if (engine::is_dc_type(type)) type = IBV_QPT_RC;
  if (profile.general_odp_caps == 0 || (offered_qp_types(profile) & engine::type_bit(type)) == 0) return 0;
  const uint32_t reliable = type == IBV_QPT_RC ? profile.rc_odp_caps : profile.xrc_odp_caps;
  const uint32_t unreliable = type == IBV_QPT_UC ? profile.uc_odp_caps : profile.ud_odp_caps;
  return ((engine::type_bit(type) & engine::kReliableTypes) != 0 ? reliable : unreliable) &
         ~((profile.max_srq == 0 ? IBV_ODP_SUPPORT_SRQ_RECV : 0) | (profile.atomics ? 0 : IBV_ODP_SUPPORT_ATOMIC));
}

uint32_t offered_qp_types(const Profile& profile) {
  return (profile.qp_types | (profile.is_efa() ? engine::type_bit(engine::kSrd) : 0)) &
         ~(profile.max_srq == 0 ? engine::type_bit(IBV_QPT_XRC_SEND) : 0);
}

uint32_t offered_opcodes(const Profile& profile, ibv_qp_type type) {
  uint32_t offered = 0;
  for (size_t opcode = 0; opcode < engine::kOpcodes.size(); ++opcode) {
    const engine::OpcodeInfo& info = engine::kOpcodes[opcode];
    const bool stated = info.is_atomic() ? profile.atomics : (profile.opcodes >> opcode & 1) != 0;
    const bool withheld = info.operation == engine::Operation::kBind && profile.max_mw == 0;
    if ((info.qp_types & engine::type_bit(type)) != 0 && stated && !withheld) offered |= 1U << opcode;
  }
  return offered;
}

}  // namespace uroce::verbs
