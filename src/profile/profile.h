// What a NIC offers and how it refuses, as data. One value is both advertised and enforced.
// docs/profiles.md explains each key.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/words.h"

namespace uroce {

// What uroce can hold, whatever a profile states.
inline constexpr uint32_t kSgeCeiling = 128;
inline constexpr uint32_t kInlineCeiling = 4096;
inline constexpr uint32_t kDepthCeiling = 1 << 20;
inline constexpr uint32_t kCqeCeiling = 1 << 24;
inline constexpr uint32_t kMessageCeiling = 1U << 31;

inline constexpr uint32_t kSgeBytes = 16;

// The order of each enum is that of its words in keys.cpp.
enum class Fabric : uint8_t { kInfiniBand, kIwarp, kEfa };
enum class LinkLayer : uint8_t { kEthernet, kInfiniBand, kUnspecified };
enum class AtomicCap : uint8_t { kNone, kHca, kGlobal };
enum class AtomicBuffer : uint8_t { kExact, kAtLeast, kFirstAligned };
enum class Rounding : uint8_t { kNone, kPowerOfTwo, kPowerOfTwoLessOne, kBlocks, kDescriptors };
enum class InlineRounding : uint8_t { kNone, kZero, kSharedWithSges };
enum class GidKind : uint8_t { kEmpty, kLinkLocal, kIpv4, kIpv6, kLinkLocalV1, kIpv4V1, kIpv6V1, kMac };
enum class OptionalVerb : uint8_t {
  kQueryQp,
  kResizeCq,
  kCreateCqEx,
  kBuilders,
  kReregMr,
  kRegDmabufMr,
  kAllocNullMr,
  kAllocTd,
  kAllocParentDomain,
  kImportDevice
};

// What a NIC does when a rule is broken.
struct Outcome {
  enum class When : uint8_t { kAtCall, kInCompletion, kNever };
  When when;
  int code;  // What the call returns, sign included; or the ibv_wc_status, with 0 for the rule's usual one.
};

struct Profile {
  std::string name, summary, fw_ver, board_id, hca_type;
  uint32_t vendor_id, pci_vendor_id, vendor_part_id, hw_ver;
  uint32_t device_cap_flags, local_ca_ack_delay, phys_port_cnt, num_comp_vectors;

  std::string pci_driver;  // Empty for a virtual device.
  uint32_t pci_class, pci_generation, pci_lanes, pci_domain;
  std::vector<int> numa_node, pci_switch;  // For each device in turn, and then from the start again.

  uint32_t max_qp, max_qp_wr, max_send_wr, max_recv_wr;
  uint32_t max_sge, max_send_sge, max_recv_sge, max_sge_rd, max_inline_data, min_inline_data;
  uint32_t max_qp_rd_atom, max_qp_init_rd_atom, max_res_rd_atom;
  uint32_t max_cq, max_cqe, max_cq_count, max_cq_period, max_srq, max_srq_wr, max_srq_sge;
  uint32_t max_pd, max_mr, max_mw, max_fmr, max_map_per_fmr, max_dm_size;
  uint32_t max_ah, max_mcast_grp, max_mcast_qp_attach, max_total_mcast_qp_attach;
  uint64_t max_mr_size, page_size_cap, completion_timestamp_mask, hca_core_clock;

  // Of the hardware's queues; 0 where not known. The limits above are already lowered to fit them.
  uint32_t max_sq_id, max_rq_id, max_cq_id;
  uint32_t max_requester_sq_size, max_responder_sq_size, max_requester_rq_size, max_responder_rq_size;
  uint32_t max_send_wqe_size, max_recv_wqe_size, send_wqe_header, recv_wqe_header;

  Rounding send_queue_rounding, recv_queue_rounding, cq_rounding, srq_rounding;
  InlineRounding inline_rounding;
  uint32_t min_qp_wr, min_srq_wr;
  bool sge_caps_ignored, srq_can_be_queried, shared_with_host, passive_may_send_first;
  bool reports_rounded_depths, inline_flag_ignored, srq_limit_event, srq_qp_checks_recv_wr;

  // A bit for each ibv_qp_type, ibv_wr_opcode, OptionalVerb and ibv_odp_ capability.
  uint32_t qp_types, opcodes, optional_verbs;
  uint32_t general_odp_caps, rc_odp_caps, uc_odp_caps, ud_odp_caps, xrc_odp_caps;

  // `atomics` ends up true only if the hardware's atomics are the ones that verbs defines.
  bool atomics, atomics_are_global, atomics_reply_big_endian, atomic_right_needs_atomics;
  uint32_t atomic_operations, atomic_sizes;
  AtomicBuffer atomic_buffer;

  bool rdma_read, rdma_write;  // `opcodes` has already lost those that are off.

  bool vendor_verbs;  // Of ConnectX alone.
  // Of EFA alone.
  bool unsolicited_write_recv;
  uint32_t max_rdma_size, reorder_one_in;

  Fabric transport;
  LinkLayer link_layer;
  uint32_t max_mtu, active_mtu, max_msg_sz, max_pkeys, pkey_tbl_len, gid_tbl_len;
  uint32_t port_cap_flags, max_vl_num, subnet_timeout, active_width, active_speed;
  bool grh_required;
  std::vector<GidKind> gid_table;

  // Allowances: each hides a race that some programs have and that a card's timing hides too. 0 or false exposes it.
  uint32_t early_resend_us, min_ack_timeout_ms, linger_ms, cm_listener_wait_ms, cm_disconnect_wait_ms;
  bool datagram_read_ahead, send_completes_first;

  // Beyond the specification, so that --chaos leaves it alone.
  bool last_word_placed_last;

  std::vector<std::pair<const Rule*, Outcome>> outcomes;

  bool is_efa() const { return transport == Fabric::kEfa; }
  bool is_connectx() const { return pci_driver == "mlx5_core"; }
  bool serves_libmlx5() const { return vendor_verbs && is_connectx(); }
  bool is_on_pci() const { return !pci_driver.empty(); }
  bool offers(OptionalVerb verb) const { return (optional_verbs >> static_cast<unsigned>(verb) & 1) != 0; }
  AtomicCap atomic_cap() const {
    return atomics ? (atomics_are_global ? AtomicCap::kGlobal : AtomicCap::kHca) : AtomicCap::kNone;
  }
  // A search: not for a check that passes on the data path.
  Outcome outcome(const Rule& rule) const;
  bool ignores(const Rule& rule) const { return outcome(rule).when == Outcome::When::kNever; }
};

}  // namespace uroce
