// What the query verbs report.
#pragma once

#include "nic/segment.h"
#include "verbs/device.h"

namespace uroce::verbs {

inline constexpr uint16_t kMostModerationCount = 65535;
inline constexpr uint16_t kMostModerationPeriod = 4095;  // Microseconds.
inline constexpr unsigned kPortGigabits = 100;

ibv_device_attr_ex describe_device(const Device& device);
ibv_port_attr describe_port(const Device& device, uint8_t port, const nic::PortCounters& counters);

// A bit for each ibv_wr_opcode that the device offers on this QP type.
uint32_t offered_opcodes(const Profile& profile, ibv_qp_type type);

}  // namespace uroce::verbs
