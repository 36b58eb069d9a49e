// How large a queue may be, and how large it becomes: the profile's limits and its rounding.
#pragma once

#include <infiniband/verbs.h>

#include "profile/profile.h"

namespace uroce::verbs {

struct QpCapacity {
  ibv_qp_cap usable;     // What posting is held to.
  ibv_qp_cap reported;   // What the program is told.
  uint32_t send_blocks;  // The size of its send ring, on a NIC whose entries are made of blocks.
};

// Each of these refuses what the device would.
QpCapacity qp_capacity(const Profile& profile, const ibv_qp_init_attr_ex& attr, uint64_t vendor_ops);
uint32_t cq_capacity(const Profile& profile, int64_t entries);
uint32_t srq_depth(const Profile& profile, uint32_t max_wr);
uint32_t srq_sges(const Profile& profile, uint32_t max_sge);

}  // namespace uroce::verbs
