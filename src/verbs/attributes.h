// What the query verbs report.
#pragma once

#include "engine/opcodes.h"
#include "shm/layout.h"
#include "verbs/device.h"

namespace uroce::verbs {

ibv_device_attr_ex describe_device(const Device& device);
ibv_port_attr describe_port(const Device& device, uint8_t port, const shm::PortCounters& counters);

struct LinkRate {
  unsigned lanes;
  unsigned hundred_megabits;  // Of all lanes together.
  std::string_view generation;
};
LinkRate link_rate(const Profile& profile);

// A bit for each ibv_qp_type that the device offers; XRC's is that of its send half.
uint32_t offered_qp_types(const Profile& profile);
inline bool offers_xrc(const Profile& profile) {
  return (offered_qp_types(profile) & engine::type_bit(IBV_QPT_XRC_SEND)) != 0;
}

// A bit for each ibv_wr_opcode that the device offers on this QP type.
uint32_t offered_opcodes(const Profile& profile, ibv_qp_type type);
uint32_t odp_caps(const Profile& profile, ibv_qp_type type);

}  // namespace uroce::verbs
