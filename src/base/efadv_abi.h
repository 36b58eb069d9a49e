// The structures and constants of rdma-core 65's efadv.h. We declare them ourselves, since most of them are missing
// from older headers. A caller passes the size of its own version of each.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

namespace uroce::efadv {

enum DeviceCaps : uint32_t {
  kRdmaRead = 1,
  kRnrRetry = 2,
  kCqWithSgid = 4,
  kRdmaWrite = 8,
  kUnsolicitedWriteRecv = 16,
};
struct DeviceAttr {
  uint64_t comp_mask;
  uint32_t max_sq_wr, max_rq_wr;
  uint16_t max_sq_sge, max_rq_sge, inline_buf_size, inline_buf_size_ex;
  uint32_t device_caps, max_rdma_size;
};

struct AhAttr {
  uint64_t comp_mask;
  uint16_t ahn;
};

struct MrAttr {
  uint64_t comp_mask;
  uint16_t ic_id_validity, recv_ic_id, rdma_read_ic_id, rdma_recv_ic_id;
};

inline constexpr uint32_t kDepthWithInlineWrite = 1;
struct SqDepthAttr {
  uint64_t comp_mask;
  uint32_t flags, max_send_sge, max_rdma_sge, max_inline_data;
};
struct RqDepthAttr {
  uint64_t comp_mask;
  uint32_t max_recv_sge;
};

inline constexpr uint32_t kDriverTypeSrd = 0;
enum QpFlags : uint16_t { kQpUnsolicitedWriteRecv = 1, kQpInlineWrite = 2 };
inline constexpr uint64_t kWithProcessingHints = 1;
struct QpInitAttr {
  uint64_t comp_mask;
  uint32_t driver_qp_type;
  uint16_t flags;
  uint8_t sl, reserved;
  uint64_t wr_flags;
};

struct WqAttr {
  uint64_t comp_mask;
  uint8_t* buffer;
  uint32_t entry_size, num_entries;
  uint32_t* doorbell;
  uint32_t max_batch;
  uint16_t caps;
};

enum WcFlags : uint64_t { kWithSgid = 1, kWithIsUnsolicited = 2 };
struct CqInitAttr {
  uint64_t comp_mask, wc_flags, flags;
  struct {
    uint8_t* buffer;
    uint64_t length, offset;
    int32_t fd;
  } ext_mem_dmabuf;
};

struct CqAttr {
  uint64_t comp_mask;
  uint8_t* buffer;
  uint32_t entry_size, num_entries;
  uint32_t* doorbell;
};

// The header's inline functions call through these two.
struct QpCalls {
  uint64_t comp_mask;
  void (*wr_set_processing_hints)(QpCalls* qp, uint32_t hints);
};
struct CqCalls {
  uint64_t comp_mask;
  int (*wc_read_sgid)(CqCalls* cq, ibv_gid* sgid);
  bool (*wc_is_unsolicited)(CqCalls* cq);
};

static_assert(sizeof(DeviceAttr) == 32 && sizeof(AhAttr) == 16 && sizeof(MrAttr) == 16 && sizeof(SqDepthAttr) == 24);
static_assert(sizeof(QpInitAttr) == 24 && sizeof(WqAttr) == 40 && sizeof(CqInitAttr) == 56 && sizeof(CqAttr) == 32);

}  // namespace uroce::efadv
