// What a NIC offers, as data. One value is both advertised and enforced.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace uroce {

// The most that any profile may state, set by the size of tables and stack arrays.
inline constexpr uint32_t kSgeCeiling = 128;
inline constexpr uint32_t kMulticastGroupCeiling = 256;
inline constexpr uint32_t kMulticastAttachCeiling = 16;

struct Profile {
  uint32_t vendor_id, vendor_part_id, hw_ver;
  uint32_t phys_port_cnt, num_comp_vectors;
  uint32_t max_qp, max_qp_wr, max_sge, max_sge_rd, max_inline_data, min_inline_data;
  uint32_t max_qp_rd_atom, max_qp_init_rd_atom;
  uint32_t max_cq, max_cqe, max_srq, max_srq_wr, max_srq_sge;
  uint32_t max_pd, max_mr, max_mw, max_dm_size, max_ah, max_mcast_grp, max_mcast_qp_attach;
  uint64_t max_mr_size;
  uint32_t max_mtu, max_msg_sz, max_pkeys, gid_tbl_len;
  bool atomics, atomic_right_needs_atomics;
};

class SettingError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

Profile builtin_profile(std::string_view name);

// `assignment` is KEY=VALUE.
void override_value(Profile& profile, std::string_view assignment);

}  // namespace uroce
