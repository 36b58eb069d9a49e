#include "verbs/capacity.h"

#include <algorithm>
#include <bit>

#include "diag/explain.h"
#include "engine/opcodes.h"

namespace uroce::verbs {
namespace {

constexpr uint32_t kBlockBytes = 64;
constexpr uint32_t kInlineHeaderBytes = 4;

void check_capacity(uint32_t asked, const char* field, uint32_t limit, const char* limit_name,
                    const Rule& rule = rule::kQueueCapacity) {
  if (asked > limit) refuse(rule, "{} is {}, {} is {}", field, asked, limit_name, limit);
}

void check_depth(uint32_t asked, const char* field, uint32_t limit, const char* limit_name,
                 const Rule& rule = rule::kQpDepth) {
  check_capacity(asked, field, limit, limit_name, rule);
  if (asked > kDepthCeiling)
    refuse(rule::kQueueCapacity,
           "{} is {}; the NIC allows that, but uroce's own ceiling is {}\n  fix: ask for no more than that ceiling",
           field, asked, kDepthCeiling);
}

// Names ibv_query_device's field, unless this queue's limit is above that.
void check_qp_limits(const Profile& p, const ibv_qp_cap& cap) {
  const auto name = [](uint32_t limit, uint32_t shown, const char* shown_name) {
    return limit == shown ? shown_name : "the device's limit";
  };
  check_depth(cap.max_send_wr, "cap.max_send_wr", p.max_send_wr, name(p.max_send_wr, p.max_qp_wr, "max_qp_wr"));
  check_depth(cap.max_recv_wr, "cap.max_recv_wr", p.max_recv_wr, name(p.max_recv_wr, p.max_qp_wr, "max_qp_wr"));
  check_capacity(cap.max_send_sge, "cap.max_send_sge", p.max_send_sge, name(p.max_send_sge, p.max_sge, "max_sge"));
  check_capacity(cap.max_recv_sge, "cap.max_recv_sge", p.max_recv_sge, name(p.max_recv_sge, p.max_sge, "max_sge"));
  if (p.inline_rounding != InlineRounding::kZero)
    check_capacity(cap.max_inline_data, "cap.max_inline_data", p.max_inline_data, "the device's limit");
}

uint32_t rounded(uint32_t entries, Rounding rounding) {
  if (entries == 0 || rounding == Rounding::kNone) return entries;
  return rounding == Rounding::kPowerOfTwoLessOne ? std::bit_ceil(entries + 1) - 1 : std::bit_ceil(entries);
}

// In a queue of blocks, each WQE has room for the largest header of any operation that the QP may post.
uint32_t header_bytes(const ibv_qp_init_attr_ex& attr, uint64_t vendor_ops) {
  const bool datagram = attr.qp_type == IBV_QPT_UD;
  const uint64_t unstated = datagram ? 0 : UINT64_MAX;
  const uint64_t operations =
      vendor_ops | ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 ? attr.send_ops_flags : unstated);
  const auto needs = [&](uint64_t some, uint32_t bytes) { return (operations & some) != 0 ? bytes : 16; };
  return std::max({needs(IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ, 32),
                   needs(IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, 48),
                   needs(IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | engine::kWithKeyConfiguration, 192),
                   needs(engine::kWithMemcpy, 64)}) +
         (engine::has_many_peers(attr.qp_type) ? 48 : 0) + (attr.qp_type == IBV_QPT_XRC_SEND ? 16 : 0);
}

// The queue is a power of two in bytes, and the depth limit counts its blocks. Gives their number.
uint32_t lay_out_send_blocks(const Profile& profile, uint32_t header, ibv_qp_cap& cap) {
  if (cap.max_send_wr == 0) return 0;
  const uint64_t inline_bytes = cap.max_inline_data == 0 ? 0 : kInlineHeaderBytes + cap.max_inline_data;
  const uint64_t wqe = round_up(header + std::max<uint64_t>(cap.max_send_sge * kSgeBytes, inline_bytes), kBlockBytes);
  if (wqe > profile.max_send_wqe_size) {
    refuse(rule::kQueueCapacity,
           "cap.max_send_sge {} and cap.max_inline_data {} make a WQE of {} bytes, the limit is {} (the profile's "
           "max_send_wqe_size)\n  fix: ask for fewer SGEs or less inline data",
           cap.max_send_sge, cap.max_inline_data, wqe, profile.max_send_wqe_size);
  }
  const uint64_t bytes = std::bit_ceil(cap.max_send_wr * wqe);
  if (bytes / kBlockBytes > std::bit_ceil(profile.max_send_wr)) {
    refuse(rule::kQueueCapacity,
           "cap.max_send_wr is {}, but max_qp_wr ({}) counts blocks of 64 bytes and each WQE of this QP takes {}, so "
           "{} fit\n  fix: ask for no more than fit, or for fewer SGEs and less inline data",
           cap.max_send_wr, profile.max_send_wr, wqe / kBlockBytes,
           uint64_t{std::bit_ceil(profile.max_send_wr)} * kBlockBytes / wqe);
  }
  cap.max_send_wr = std::min<uint64_t>(bytes / wqe, profile.max_send_wr);
  cap.max_inline_data = std::min<uint64_t>(std::max<uint64_t>(wqe - header, kInlineHeaderBytes) - kInlineHeaderBytes,
                                           profile.max_inline_data);
  return bytes / kBlockBytes;
}

// The queue is a power of two of descriptors, one for each SGE, and the depth limit counts those.
uint32_t lay_out_descriptors(const Profile& profile, const ibv_qp_cap& cap) {
  if (cap.max_recv_wr == 0) return 0;
  if (cap.max_recv_wr > profile.max_recv_wr / cap.max_recv_sge) {
    refuse(rule::kQueueCapacity,
           "cap.max_recv_wr is {}, but the limit of {} counts SGEs and each receive has {}\n  fix: ask for no more "
           "than {}, or for fewer SGEs",
           cap.max_recv_wr, profile.max_recv_wr, cap.max_recv_sge, profile.max_recv_wr / cap.max_recv_sge);
  }
  return std::bit_ceil(cap.max_recv_wr * cap.max_recv_sge) / cap.max_recv_sge;
}

void round_inline(const Profile& profile, ibv_qp_cap& cap) {
  cap.max_inline_data = std::max(cap.max_inline_data, profile.min_inline_data);
  if (profile.inline_rounding == InlineRounding::kZero) cap.max_inline_data = 0;
  if (profile.inline_rounding != InlineRounding::kSharedWithSges) return;
  const uint32_t room = std::max(cap.max_inline_data, cap.max_send_sge * kSgeBytes);
  cap.max_inline_data = std::min(room, profile.max_inline_data);
  cap.max_send_sge = std::min(room / kSgeBytes, profile.max_send_sge);
}

}  // namespace

QpCapacity qp_capacity(const Profile& profile, const ibv_qp_init_attr_ex& attr, uint64_t vendor_ops) {
  if (attr.qp_type == engine::kDct) return {};
  ibv_qp_cap cap = attr.cap;
  if (attr.srq != nullptr && profile.srq_qp_checks_recv_wr && cap.max_recv_wr > profile.max_recv_wr) {
    refuse(rule::kQueueCapacity,
           "cap.max_recv_wr is {}, max_qp_wr is {}; the manual says that a QP with an SRQ ignores it, but this NIC "
           "does not\n  fix: set cap.max_recv_wr to 0",
           cap.max_recv_wr, profile.max_recv_wr);
  }
  if (attr.srq != nullptr || attr.qp_type == IBV_QPT_XRC_SEND || attr.qp_type == engine::kDci)
    cap.max_recv_wr = cap.max_recv_sge = 0;
  check_qp_limits(profile, cap);
  // No NIC makes a queue entry too small for one SGE.
  if (cap.max_send_wr != 0) cap.max_send_sge = std::max(cap.max_send_sge, 1U);
  if (cap.max_recv_wr != 0) cap.max_recv_sge = std::max(cap.max_recv_sge, 1U);
  round_inline(profile, cap);

  const ibv_qp_cap unrounded = cap;
  cap.max_send_wr = std::max(cap.max_send_wr, std::min(profile.min_qp_wr, profile.max_send_wr));
  if (attr.srq == nullptr)
    cap.max_recv_wr = std::max(cap.max_recv_wr, std::min(profile.min_qp_wr, profile.max_recv_wr));
  uint32_t send_blocks = cap.max_send_wr == 0 ? 0 : std::bit_ceil(cap.max_send_wr);
  if (profile.send_queue_rounding == Rounding::kBlocks) {
    send_blocks = lay_out_send_blocks(profile, header_bytes(attr, vendor_ops), cap);
  } else {
    cap.max_send_wr = rounded(cap.max_send_wr, profile.send_queue_rounding);
  }
  cap.max_recv_wr = profile.recv_queue_rounding == Rounding::kDescriptors
                        ? lay_out_descriptors(profile, cap)
                        : rounded(cap.max_recv_wr, profile.recv_queue_rounding);
  if (profile.recv_queue_rounding == Rounding::kBlocks && cap.max_recv_wr != 0) {
    const uint32_t sges = std::bit_ceil(cap.max_recv_sge);
    cap.max_recv_wr = std::max(cap.max_recv_wr, kBlockBytes / (sges * kSgeBytes));
    cap.max_recv_sge = sges;
  }

  QpCapacity capacity{cap, cap, send_blocks};
  if (!profile.reports_rounded_depths) {
    capacity.reported.max_send_wr = unrounded.max_send_wr;
    capacity.reported.max_recv_wr = unrounded.max_recv_wr;
  }
  if (profile.sge_caps_ignored || profile.ignores(rule::kSendSgeLimit))
    capacity.usable.max_send_sge = profile.max_send_sge;
  if (profile.sge_caps_ignored) capacity.usable.max_recv_sge = profile.max_recv_sge;
  return capacity;
}

uint32_t cq_capacity(const Profile& profile, int64_t entries) {
  if (entries < 1 || entries > profile.max_cqe)
    refuse(rule::kCqSize, "cqe is {}, max_cqe is {}", entries, profile.max_cqe);
  if (entries > kCqeCeiling)
    refuse(rule::kCqSize,
           "cqe is {}; the NIC allows that, but uroce's own ceiling is {}\n  fix: ask for no more than that ceiling",
           entries, kCqeCeiling);
  return std::min(rounded(entries, profile.cq_rounding), profile.max_cqe);
}

uint32_t srq_depth(const Profile& profile, uint32_t max_wr) {
  if (max_wr == 0 && !profile.ignores(rule::kSrqEmpty))
    refuse(rule::kSrqEmpty, "max_wr is 0\n  fix: ask for at least one receive");
  check_depth(max_wr, "max_wr", profile.max_srq_wr, "max_srq_wr", rule::kSrqCapacity);
  return rounded(std::max({max_wr, profile.min_srq_wr, 1U}), profile.srq_rounding);
}

uint32_t srq_sges(const Profile& profile, uint32_t max_sge) {
  check_capacity(max_sge, "max_sge", profile.max_srq_sge, "max_srq_sge", rule::kSrqCapacity);
  return std::max(profile.sge_caps_ignored ? profile.max_srq_sge : max_sge, 1U);
}

}  // namespace uroce::verbs
