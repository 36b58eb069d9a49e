#include "abi/mlx5/address_vector.h"

#include "diag/host_limits.h"

namespace uroce::abi::mlx5 {
namespace {

// The fields of grh_gid_fl. On RoCE there is always a GRH, and the bit is left clear.
constexpr uint32_t kHasGrh = 1 << 30;
constexpr int kSourceGidShift = 20;
constexpr uint32_t kFlowLabelMask = (1 << kSourceGidShift) - 1;

constexpr uint16_t kFirstUdpSourcePort = 0xc000;

// Its padding is zeroed, so that its bytes can be compared.
void decode(const mlx5_wqe_av& av, bool is_extended, bool is_infiniband, ibv_ah_attr& attr) {
  const uint32_t grh = be32toh(av.grh_gid_fl);
  std::memset(&attr, 0, sizeof attr);
  attr.sl = is_infiniband ? av.stat_rate_sl & 0xf : av.stat_rate_sl >> 1 & 7;
  attr.dlid = is_infiniband ? be16toh(av.rlid) : 0;
  attr.is_global = is_extended && (!is_infiniband || (grh & kHasGrh) != 0) ? 1 : 0;
  if (attr.is_global == 0) return;
  std::memcpy(attr.grh.dgid.raw, av.rgid, sizeof av.rgid);
  attr.grh.flow_label = grh & kFlowLabelMask;
  attr.grh.sgid_index = static_cast<uint8_t>(grh >> kSourceGidShift);
  attr.grh.hop_limit = av.hop_limit;
  attr.grh.traffic_class = av.tclass;
}

}  // namespace

mlx5_wqe_av address_vector_of(const verbs::Ah& ah) {
  const ibv_ah_attr& attr = ah.attr();
  const bool is_infiniband = ah.route().infiniband;
  mlx5_wqe_av av{};
  av.stat_rate_sl = is_infiniband ? attr.sl & 0xf : (attr.sl & 7) << 1;
  av.fl_mlid = is_infiniband ? attr.src_path_bits & 0x7f : 0;
  av.rlid = htobe16(is_infiniband ? attr.dlid : (ah.route().header.is_grh ? 0 : kFirstUdpSourcePort));
  if (attr.is_global == 0) return av;
  std::memcpy(av.rmac, &ah.route().next_hop, sizeof av.rmac);
  av.tclass = attr.grh.traffic_class;
  av.hop_limit = attr.grh.hop_limit;
  av.grh_gid_fl = htobe32((is_infiniband ? kHasGrh : 0) | attr.grh.sgid_index << kSourceGidShift |
                          (attr.grh.flow_label & kFlowLabelMask));
  std::memcpy(av.rgid, attr.grh.dgid.raw, sizeof av.rgid);
  return av;
}

Status Routes::find(verbs::Qp& qp, const mlx5_wqe_av& av, bool is_extended, engine::Route& route) noexcept {
  constexpr size_t kMostKnown = 1 << 14;
  verbs::Context& context = qp.owner();
  ibv_ah_attr attr;
  decode(av, is_extended, context.device().is_infiniband(), attr);
  attr.port_num = qp.qp_context().attr.port_num;
  decltype(known_)::key_type bytes;
  std::memcpy(bytes.data(), &attr, sizeof attr);
  if (const auto found = known_.find(bytes); found != known_.end()) return route = found->second, Status{};
  try {
    route = context.device().resolve(attr);
    verbs::plan_for_any_qp(context, route);
  } catch (const Refusal& refusal) {
    return {&refusal.rule()};
  } catch (const std::system_error& error) {
    return reject_for_host(error.code().value(), error.what());
  }
  if (known_.size() == kMostKnown) forget();
  known_.emplace(bytes, route);
  return {};
}

}  // namespace uroce::abi::mlx5
