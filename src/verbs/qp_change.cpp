#include "verbs/qp_change.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <linux/capability.h>

#include <vector>

#include "diag/explain.h"
#include "engine/names.h"
#include "proto/timers.h"
#include "verbs/efa.h"

namespace uroce::verbs {
namespace {

using engine::name_of;
using engine::type_bit;

constexpr uint32_t kUd = type_bit(IBV_QPT_UD) | type_bit(engine::kSrd);
constexpr uint32_t kRc = type_bit(IBV_QPT_RC);
constexpr uint32_t kXrcSend = type_bit(IBV_QPT_XRC_SEND);
constexpr uint32_t kXrcReceive = type_bit(IBV_QPT_XRC_RECV);
constexpr uint32_t kUc = type_bit(IBV_QPT_UC);
constexpr uint32_t kDci = type_bit(engine::kDci);
constexpr uint32_t kDct = type_bit(engine::kDct);
constexpr uint32_t kRequesters = kRc | kXrcSend;
constexpr uint32_t kResponders = kRc | kXrcReceive;
constexpr uint32_t kReliable = kRequesters | kResponders;
constexpr uint32_t kConnected = kReliable | kUc;
constexpr uint32_t kAll = kConnected | kUd;

// A transition exists if a row names it. A QP's attributes are the union over the rows that name its type.
struct Row {
  ibv_qp_state from, to;
  uint32_t types;
  int required;
  int optional;
};

constexpr int kPath = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS;
constexpr int kRunningPath = kPath | IBV_QP_PATH_MIG_STATE;
constexpr int kRequesterLimits = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
constexpr int kResponderLimits = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

// clang-format off
constexpr auto kTransitions = std::to_array<Row>({
    {IBV_QPS_RESET, IBV_QPS_INIT, kUd,         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
    {IBV_QPS_RESET, IBV_QPS_INIT, kConnected,  IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT,  IBV_QPS_INIT, kUd,         0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
    {IBV_QPS_INIT,  IBV_QPS_INIT, kConnected,  0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
    {IBV_QPS_INIT,  IBV_QPS_RTR,  kUd,         0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_INIT,  IBV_QPS_RTR,  kConnected,  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, kPath | IBV_QP_PKEY_INDEX},
    {IBV_QPS_INIT,  IBV_QPS_RTR,  kResponders, kResponderLimits, 0},
    {IBV_QPS_RTR,   IBV_QPS_RTS,  kUd,         IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_RTR,   IBV_QPS_RTS,  type_bit(engine::kSrd), 0, IBV_QP_RNR_RETRY},
    {IBV_QPS_RTR,   IBV_QPS_RTS,  kConnected,  IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | kRunningPath},
    {IBV_QPS_RTR,   IBV_QPS_RTS,  kReliable,   IBV_QP_TIMEOUT, IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTR,   IBV_QPS_RTS,  kRequesters, kRequesterLimits, 0},
    {IBV_QPS_RTS,   IBV_QPS_RTS,  kUd,         0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_RTS,   IBV_QPS_RTS,  kConnected,  0, IBV_QP_CUR_STATE | kRunningPath},
    {IBV_QPS_RTS,   IBV_QPS_RTS,  kResponders, 0, IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTS,   IBV_QPS_SQD,  kAll,        0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
    {IBV_QPS_SQD,   IBV_QPS_RTS,  kUd,         0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_SQD,   IBV_QPS_RTS,  kConnected,  0, IBV_QP_CUR_STATE | kRunningPath},
    {IBV_QPS_SQD,   IBV_QPS_RTS,  kResponders, 0, IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_SQD,   IBV_QPS_SQD,  kUd,         0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_SQD,   IBV_QPS_SQD,  kConnected,  0, IBV_QP_PKEY_INDEX | IBV_QP_AV | kRunningPath},
    {IBV_QPS_SQD,   IBV_QPS_SQD,  kReliable,   0, IBV_QP_PORT | IBV_QP_TIMEOUT},
    {IBV_QPS_SQD,   IBV_QPS_SQD,  kRequesters, 0, kRequesterLimits},
    {IBV_QPS_SQD,   IBV_QPS_SQD,  kResponders, 0, kResponderLimits},
    {IBV_QPS_SQE,   IBV_QPS_RTS,  kUd,         0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_SQE,   IBV_QPS_RTS,  kUc,         0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS},
    {IBV_QPS_RESET, IBV_QPS_INIT, kDci,        IBV_QP_PKEY_INDEX | IBV_QP_PORT, 0},
    {IBV_QPS_INIT,  IBV_QPS_INIT, kDci,        0, IBV_QP_PKEY_INDEX | IBV_QP_PORT},
    {IBV_QPS_INIT,  IBV_QPS_RTR,  kDci,        IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
    {IBV_QPS_RTR,   IBV_QPS_RTS,  kDci,        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | kRequesterLimits, IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTS,   IBV_QPS_RTS,  kDci,        0, IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RESET, IBV_QPS_INIT, kDct,        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT,  IBV_QPS_RTR,  kDct,        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER, 0},
});

constexpr auto kAttributeNames = std::to_array<std::string_view>({
    "STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY", "AV", "PATH_MTU", "TIMEOUT",
    "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC", "ALT_PATH", "MIN_RNR_TIMER", "SQ_PSN", "MAX_DEST_RD_ATOMIC",
    "PATH_MIG_STATE", "CAP", "DEST_QPN"});
// clang-format on

// Linux lets programs use their RC code on the two halves of XRC.
int without_ignored(int mask, ibv_qp_type type) {
  if (type == IBV_QPT_XRC_SEND) return mask & ~kResponderLimits;
  return type == IBV_QPT_XRC_RECV ? mask & ~kRequesterLimits : mask;
}

void check_at_most(unsigned value, const char* field, unsigned limit, const char* limit_name,
                   const Rule& rule = rule::kQpAttrRange) {
  if (value > limit) refuse(rule, "{} is {}, {} is {}", field, value, limit_name, limit);
}

Pkey pkey_for_qp(const Device& device, uint8_t port, uint32_t index) {
  const uint32_t length = device.profile().pkey_tbl_len;
  if (index == 0 || index < length) return device.pkey(port, index);
  if (device.profile().ignores(rule::kQpPkeyIndex)) return device.pkey(port, 0);
  refuse(rule::kQpPkeyIndex, "the P_Key index is {}, pkey_tbl_len is {}", index, length);
}

// Of a DC QP's address, which names no peer.
void check_source(const Device& device, ibv_ah_attr address) {
  if (const auto own = address.is_global != 0 ? device.gid(address.port_num, address.grh.sgid_index) : std::nullopt)
    address.grh.dgid = std::bit_cast<ibv_gid>(own->gid);
  device.resolve(address);
}

}  // namespace

std::string attribute_list(unsigned mask) {
  std::vector<std::string> names;
  for (; mask != 0; mask &= mask - 1) {
    const auto bit = static_cast<size_t>(std::countr_zero(mask));
    names.push_back(bit < kAttributeNames.size() ? fmt::format("IBV_QP_{}", kAttributeNames.at(bit))
                                                 : fmt::format("bit {}", bit));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

QpChange::QpChange(Context& context, const engine::QpContext& qp, const ibv_qp_attr& attr, int mask)
    : attr_(attr),
      mask_(without_ignored(mask, qp.type)),
      from_(qp.state),
      to_(has(IBV_QP_STATE) ? attr.qp_state : from_),
      route_(qp.type == engine::kDci ? engine::Route{} : qp.route),
      pkey_(qp.pkey) {
  if (qp.is_efa) check_efa_mask(mask, false);
  check_mask(qp);
  if (qp.is_efa && has(IBV_QP_PORT) && attr.port_num != 1)
    refuse(rule::kUnsupported, "port_num is {}, and an EFA has only port 1\n  fix: set port_num to 1", attr.port_num);
  const Device& device = context.device();
  if (const Status status = to_ == IBV_QPS_RESET || to_ == IBV_QPS_ERR ? Status{} : device.check_working();
      !status.ok())
    throw Refusal{*status.broken};
  const uint8_t port = has(IBV_QP_PORT) ? attr.port_num : qp.attr.port_num;
  port_mtu_ = device.packet_mtu(port);
  check_values(device.profile());
  if (has(IBV_QP_PORT) || has(IBV_QP_PKEY_INDEX))
    pkey_ = pkey_for_qp(device, port, has(IBV_QP_PKEY_INDEX) ? attr.pkey_index : qp.attr.pkey_index);
  if (has(IBV_QP_AV) && engine::is_dc_type(qp.type)) {
    check_source(device, attr.ah_attr);
  } else if (has(IBV_QP_AV)) {
    if (device.is_iwarp() && attr.ah_attr.dlid != kLidFromCm)
      refuse(rule::kIwarpNeedsCm,
             "this is an iWARP device, whose connections are TCP's, and ah_attr is not from librdmacm");
    route_ = device.resolve(attr.ah_attr);
    if (attr.ah_attr.port_num != port)
      refuse(rule::kPortNumber,
             "ah_attr.port_num is {}, the QP is on port {}\n  fix: give ah_attr the port that the QP got for INIT",
             attr.ah_attr.port_num, port);
    device.check_reachable(attr.ah_attr, route_);
    context.runtime().plan(route_, qp.qpn, QueueNumber{has(IBV_QP_DEST_QPN) ? attr.dest_qp_num : qp.attr.dest_qp_num});
    if (from_ == IBV_QPS_SQD && route_.on_wire != qp.route.on_wire)
      refuse(rule::kUnsupported,
             "a QP cannot move between shared memory and the wire without a reset\n  fix: take the QP through RESET to "
             "give it that peer");
  }
  if (engine::has_many_peers(qp.type) && to_ == IBV_QPS_RTR && context.runtime().wire().enabled())
    context.runtime().wire().listen_for_datagrams(qp.qpn, device.ip_addresses(port));
  route_.from = {device.index(), port};
  route_.infiniband = device.is_infiniband();
  unplugged_ = device.is_unplugged(port);
  dct_read_depth_ = static_cast<uint8_t>(device.profile().max_qp_rd_atom);
}

void QpChange::check_mask(const engine::QpContext& qp) const {
  if ((mask_ & IBV_QP_RATE_LIMIT) != 0)
    refuse(rule::kUnsupported, "attr_mask has IBV_QP_RATE_LIMIT, and packet_pacing_caps are 0");
  bool exists = qp.type != engine::kDct && (to_ == IBV_QPS_RESET || (to_ == IBV_QPS_ERR && from_ != IBV_QPS_RESET));
  int required = 0;
  int allowed = IBV_QP_STATE;
  for (const Row& row : kTransitions) {
    if (row.from != from_ || row.to != to_ || (row.types & type_bit(qp.type)) == 0) continue;
    exists = true;
    required |= row.required;
    allowed |= row.required | row.optional;
  }
  const auto step = [&] {
    return fmt::format("{} QP {:#x} from {} to {}", name_of(qp.type), qp.qpn.raw(), name_of(from_), name_of(to_));
  };
  if (!exists) refuse(rule::kQpTransition, "there is no taking {}", step());
  if ((required & ~mask_) != 0)
    refuse(rule::kQpAttrMissing, "taking {} needs {}", step(), attribute_list(required & ~mask_));
  if ((mask_ & ~allowed) != 0)
    refuse(rule::kQpAttrSurplus, "taking {} does not allow {}", step(), attribute_list(mask_ & ~allowed));
  if (has(IBV_QP_CUR_STATE) && attr_.cur_qp_state != from_) {
    refuse(rule::kQpTransition,
           "cur_qp_state is {}, but the QP is in {}\n  fix: leave IBV_QP_CUR_STATE out of attr_mask, or query the "
           "state first",
           name_of(attr_.cur_qp_state), name_of(from_));
  }
}

void QpChange::check_values(const Profile& profile) const {
  if (has(IBV_QP_ALT_PATH) || (has(IBV_QP_PATH_MIG_STATE) && attr_.path_mig_state != IBV_MIG_MIGRATED)) {
    refuse(rule::kQpAttrRange,
           "this port has no alternate path\n  fix: leave IBV_QP_ALT_PATH and IBV_QP_PATH_MIG_STATE out of attr_mask");
  }
  const ibv_mtu largest = profile.ignores(rule::kPathMtuRange) ? IBV_MTU_4096 : port_mtu_;
  if (has(IBV_QP_PATH_MTU) && (attr_.path_mtu < IBV_MTU_256 || attr_.path_mtu > largest)) {
    refuse(rule::kPathMtuRange, "path_mtu is {}; it must be from IBV_MTU_256 (1) to IBV_MTU_{} ({})",
           static_cast<unsigned>(attr_.path_mtu), proto::mtu_bytes(largest), static_cast<unsigned>(largest));
  }
  if (has(IBV_QP_MAX_QP_RD_ATOMIC))
    check_at_most(attr_.max_rd_atomic, "max_rd_atomic", profile.max_qp_init_rd_atom, "max_qp_init_rd_atom");
  if (has(IBV_QP_MAX_DEST_RD_ATOMIC) && !profile.ignores(rule::kResponderDepth))
    check_at_most(attr_.max_dest_rd_atomic, "max_dest_rd_atomic", profile.max_qp_rd_atom, "max_qp_rd_atom",
                  rule::kResponderDepth);
  if (has(IBV_QP_QKEY) && attr_.qkey >> 31 != 0 && !profile.ignores(rule::kQkeyPrivileged) &&
      !has_capability(CAP_NET_RAW))
    refuse(rule::kQkeyPrivileged, "qkey is {:#x}, and this process lacks CAP_NET_RAW", attr_.qkey);
  if (has(IBV_QP_DEST_QPN))
    check_at_most(attr_.dest_qp_num, "dest_qp_num", kMulticastQpn.raw(), "the largest QP number");
  if (has(IBV_QP_ACCESS_FLAGS) && (attr_.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC) != 0 && !profile.atomics &&
      profile.atomic_right_needs_atomics) {
    refuse(rule::kQpAtomicRight, "qp_access_flags has IBV_ACCESS_REMOTE_ATOMIC, and atomic_cap is NONE");
  }
}

// Timers, counts and PSNs are cut to the width of their fields, as ConnectX does.
void QpChange::copy_attributes(engine::QpContext& qp) const {
  ibv_qp_attr& now = qp.attr;
  if (qp.is_efa && from_ == IBV_QPS_RESET) fix_efa_attributes(now);
  if (has(IBV_QP_ACCESS_FLAGS)) now.qp_access_flags = attr_.qp_access_flags;
  if (has(IBV_QP_PKEY_INDEX)) now.pkey_index = attr_.pkey_index;
  if (has(IBV_QP_PORT)) now.port_num = attr_.port_num;
  if (has(IBV_QP_QKEY)) now.qkey = attr_.qkey;
  if (has(IBV_QP_AV)) now.ah_attr = attr_.ah_attr;
  if (has(IBV_QP_PATH_MTU)) now.path_mtu = std::min(attr_.path_mtu, port_mtu_);
  if (has(IBV_QP_PORT) && engine::is_datagram_type(qp.type)) now.path_mtu = port_mtu_;
  if (has(IBV_QP_TIMEOUT)) now.timeout = attr_.timeout & 0x1f;
  if (has(IBV_QP_RETRY_CNT)) now.retry_cnt = attr_.retry_cnt & 7;
  if (has(IBV_QP_RNR_RETRY)) now.rnr_retry = attr_.rnr_retry & 7;
  if (has(IBV_QP_MIN_RNR_TIMER)) now.min_rnr_timer = attr_.min_rnr_timer & 0x1f;
  if (has(IBV_QP_MAX_QP_RD_ATOMIC)) now.max_rd_atomic = attr_.max_rd_atomic;
  if (has(IBV_QP_MAX_DEST_RD_ATOMIC)) now.max_dest_rd_atomic = attr_.max_dest_rd_atomic;
  if (qp.type == engine::kDct) now.max_dest_rd_atomic = dct_read_depth_, qp.shared.established = 1;
  if (has(IBV_QP_DEST_QPN)) now.dest_qp_num = attr_.dest_qp_num;
  if (has(IBV_QP_SQ_PSN)) now.sq_psn = Psn{attr_.sq_psn}.raw();
  if (has(IBV_QP_RQ_PSN)) qp.shared.expected_psn = Psn{attr_.rq_psn};
  if (to_ == IBV_QPS_SQD && from_ == IBV_QPS_RTS)
    now.en_sqd_async_notify = has(IBV_QP_EN_SQD_ASYNC_NOTIFY) ? attr_.en_sqd_async_notify : 0;
  if (has(IBV_QP_AV) || has(IBV_QP_PORT)) qp.route = route_;
  if (has(IBV_QP_PORT)) qp.unplugged = unplugged_;
  if (has(IBV_QP_PKEY_INDEX) || has(IBV_QP_PORT)) qp.pkey = pkey_;
}

// Peers that see the new state must find the attributes that go with it.
void QpChange::apply(engine::QpContext& qp) const {
  if (to_ == IBV_QPS_RESET || to_ == IBV_QPS_ERR) return qp.state.store(to_);
  copy_attributes(qp);
  qp.publish();
  // If a peer has just failed the QP, it stays failed, as if that had happened a moment later.
  qp.state.change(from_, to_);
}

ibv_qp_attr current_attributes(const engine::QpContext& qp) {
  ibv_qp_attr attr = qp.attr;
  attr.qp_state = attr.cur_qp_state = qp.state;
  attr.rq_psn = qp.shared.expected_psn.load().raw();
  return attr;
}

void clear_attributes(engine::QpContext& qp) {
  qp.attr = {};
  qp.shared.on_wire = qp.shared.wire_requested = qp.shared.established = 0;
  qp.route = {.from = {qp.route.from.device, 0}};
  qp.unplugged = qp.receive_failed = false;
  qp.shared.expected_psn = Psn{0};
  qp.shared.failure = shm::Failure::State::kNone;
  qp.publish();
}

}  // namespace uroce::verbs
