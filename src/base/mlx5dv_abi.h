// The parts of libmlx5's ABI, as of rdma-core 65, that older headers lack. The rest is taken from mlx5dv.h.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>

struct mlx5dv_mkey;
struct mlx5dv_mr_interleaved;

namespace uroce::mlx5dv {

// mlx5dv_context, as far as we fill it in.
struct DeviceAttr {
  enum Mask : uint64_t {
    kClockInfoUpdate = 1 << 5,
    kDcOdpCaps = 1 << 7,
    kDciStreams = 1 << 11,
    kMemcpyLength = 1 << 12,
    kDcReadDepth = 1 << 14
  };

  uint8_t version;
  uint64_t flags;
  uint64_t comp_mask;
  std::array<uint32_t, 11> of_ethernet_offloads;
  uint64_t max_clock_info_update_nsec;
  uint32_t flow_action_flags;
  uint32_t dc_odp_caps;
  void* hca_core_clock;
  uint8_t num_lag_ports;
  std::array<uint64_t, 2> sig_caps;
  uint8_t max_log_num_concurent, max_log_num_errored;
  size_t max_wr_memcpy_length;
  std::array<uint32_t, 3> crypto_caps;
  uint64_t max_dc_rd_atom, max_dc_init_rd_atom;
};

inline constexpr uint64_t kQpMaskDciStreams = 1 << 3;
struct DciStreams {  // In the place of dct_access_key.
  uint8_t log_num_concurent, log_num_errored;
};

inline constexpr uint32_t kMkeyRemoteInvalidate = 1 << 4;
struct MkeyConfAttr {
  uint32_t conf_flags;
  uint64_t comp_mask;
};

// mlx5dv_qp_ex.
struct QpCalls {
  uint64_t vendor_comp_mask;
  void (*wr_set_dc_addr)(QpCalls* qp, ibv_ah* ah, uint32_t dctn, uint64_t dc_key);
  void (*wr_mr_interleaved)(QpCalls* qp, mlx5dv_mkey* mkey, uint32_t access, uint32_t repeat_count, uint16_t count,
                            const mlx5dv_mr_interleaved* data);
  void (*wr_mr_list)(QpCalls* qp, mlx5dv_mkey* mkey, uint32_t access, uint16_t count, const ibv_sge* sges);
  void (*wr_mkey_configure)(QpCalls* qp, mlx5dv_mkey* mkey, uint8_t setters, const MkeyConfAttr* attr);
  void (*wr_set_mkey_access_flags)(QpCalls* qp, uint32_t access);
  void (*wr_set_mkey_layout_list)(QpCalls* qp, uint16_t count, const ibv_sge* sges);
  void (*wr_set_mkey_layout_interleaved)(QpCalls* qp, uint32_t repeat_count, uint16_t count,
                                         const mlx5dv_mr_interleaved* data);
  void (*wr_set_mkey_sig_block)(QpCalls* qp, const void* attr);
  void (*wr_raw_wqe)(QpCalls* qp, const void* wqe);
  void (*wr_set_dc_addr_stream)(QpCalls* qp, ibv_ah* ah, uint32_t dctn, uint64_t dc_key, uint16_t stream);
  void (*wr_memcpy)(QpCalls* qp, uint32_t dest_lkey, uint64_t dest_addr, uint32_t src_lkey, uint64_t src_addr,
                    size_t length);
  void (*wr_set_mkey_crypto)(QpCalls* qp, const void* attr);
};

static_assert(offsetof(DeviceAttr, max_clock_info_update_nsec) == 72 &&
              offsetof(DeviceAttr, max_wr_memcpy_length) == 128);
static_assert(offsetof(DeviceAttr, max_dc_rd_atom) == 152);

}  // namespace uroce::mlx5dv
