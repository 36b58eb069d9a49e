#include "abi/mlx5/send_entry.h"

namespace uroce::abi::mlx5 {
namespace {

constexpr uint32_t kSegmentCountMask = 0x3f;
constexpr uint8_t kOpcodeMmo = 0x2f;
constexpr uint8_t kMmoDma = 1;
constexpr size_t kStreamAt = 9;  // In the control segment. Older headers call it reserved.

// The card's opcodes and ours. A NOP is a request whose success is decided.
constexpr auto kOpcodePairs = std::to_array<std::pair<uint8_t, uint8_t>>({
    {MLX5_OPCODE_NOP, engine::kWrDecided},
    {MLX5_OPCODE_SEND, IBV_WR_SEND},
    {MLX5_OPCODE_SEND_IMM, IBV_WR_SEND_WITH_IMM},
    {MLX5_OPCODE_SEND_INVAL, IBV_WR_SEND_WITH_INV},
    {MLX5_OPCODE_RDMA_WRITE, IBV_WR_RDMA_WRITE},
    {MLX5_OPCODE_RDMA_WRITE_IMM, IBV_WR_RDMA_WRITE_WITH_IMM},
    {MLX5_OPCODE_RDMA_READ, IBV_WR_RDMA_READ},
    {MLX5_OPCODE_ATOMIC_CS, IBV_WR_ATOMIC_CMP_AND_SWP},
    {MLX5_OPCODE_ATOMIC_FA, IBV_WR_ATOMIC_FETCH_AND_ADD},
    {kOpcodeMmo, engine::kWrMemcpy},
});

class Decoder {
 public:
  Decoder(verbs::Qp& qp, Routes& routes, ibv_send_wr& wr, verbs::VendorFields& fields)
      : qp_(qp), routes_(routes), wr_(wr), fields_(fields), rest_(fields.bytes) {}

  Status decode(std::optional<uint16_t> index) {
    if (const Status status = take_control(index); !status.ok() || fields_.opcode == engine::kWrDecided) return status;
    if (fields_.opcode == engine::kWrMemcpy) return take_copy();
    const ibv_qp_type type = qp_.qp_context().type;
    Status status = engine::has_many_peers(type) ? take_address() : Status{};
    if (status.ok() && type == IBV_QPT_XRC_SEND) status = take_srq_number();
    if (status.ok() && info().remote_right != 0) status = take_remote();
    while (status.ok() && !rest_.empty()) status = take_data();
    return status;
  }

 private:
  const engine::OpcodeInfo& info() const { return engine::kOpcodes[fields_.opcode]; }
  size_t next_segment() const { return (fields_.bytes.size() - rest_.size()) / kSegmentBytes; }

  // A structure may be longer than what is taken of it.
  template <class Segment>
  Status take(Segment& segment, std::string_view name, size_t bytes = sizeof(Segment)) {
    name_ = name;
    segment_ = next_segment();
    if (rest_.size() < bytes)
      return reject(rule::kRingEntry,
                    "segment 0 (control): ds is {}, and this {} needs its {} segment at {}\n  fix: make ds the WQE's "
                    "size in units of 16 bytes",
                    fields_.bytes.size() / kSegmentBytes, info().name, name, segment_);
    std::memcpy(&segment, rest_.data(), bytes);
    rest_ = rest_.subspan(bytes);
    return {};
  }

  // Of the segment that was taken last.
  template <class... Args>
  Status fault(const Rule& rule, fmt::format_string<Args...> text, Args... args) const {
    const std::string reason = fmt::format(text, std::move(args)...);
    return reject(rule, "segment {} ({}): {}", segment_, name_, std::string_view{reason});
  }

  Status take_control(std::optional<uint16_t> index) {
    mlx5_wqe_ctrl_seg control{};
    static_cast<void>(take(control, "control"));
    const uint32_t first = be32toh(control.opmod_idx_opcode);
    const uint32_t second = be32toh(control.qpn_ds);
    const auto opcode = static_cast<uint8_t>(first);
    stream_ = static_cast<uint8_t>(fields_.bytes[kStreamAt]) << 8 | static_cast<uint8_t>(fields_.bytes[kStreamAt + 1]);
    if (qp_.qp_context().type == engine::kDci) fields_.address = {.stream = stream_};
    if ((second & kSegmentCountMask) == 0)
      return fault(rule::kRingEntry, "ds is 0\n  fix: make it the WQE's size in units of 16 bytes");
    if (index && static_cast<uint16_t>(first >> 8) != *index)
      return fault(rule::kRingEntry,
                   "wqe_index is {}\n  fix: make it the count of the blocks before this WQE, and ring the doorbell "
                   "only for WQEs that are written",
                   static_cast<uint16_t>(first >> 8));
    if (second >> 8 != qp_.qp_context().qpn.raw())
      return fault(rule::kRingEntry, "qpn is {:#x}\n  fix: make it the QP's own number", second >> 8);
    const auto pair = std::ranges::find(kOpcodePairs, opcode, &std::pair<uint8_t, uint8_t>::first);
    if (pair == kOpcodePairs.end() || (opcode == kOpcodeMmo && first >> 24 != kMmoDma))
      return fault(
          rule::kSendOpcode, "opcode is {:#x} with opmod {}, which {}", opcode, first >> 24,
          opcode == MLX5_OPCODE_UMR ? "is UMR, and uroce offers that only through calls" : "uroce does not offer");
    fields_.opcode = pair->second;
    // Of the modes of a fence, only the smallest does not wait for READs.
    wr_.send_flags = ((control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) != 0 ? IBV_SEND_SIGNALED : 0) |
                     ((control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED) != 0 ? IBV_SEND_SOLICITED : 0) |
                     (control.fm_ce_se >= 2 * MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE ? IBV_SEND_FENCE : 0);
    wr_.imm_data = info().invalidates ? be32toh(control.imm) : control.imm;
    return {};
  }

  Status take_address() {
    mlx5_wqe_av av{};
    std::memcpy(&av, rest_.data(), std::min(rest_.size(), sizeof av));
    const bool is_extended = (be32toh(av.dqp_dct) & MLX5_EXTENDED_UD_AV) != 0;
    if (const Status status = take(av, "address", is_extended ? sizeof av : kSegmentBytes); !status.ok()) return status;
    if (!is_extended && !qp_.owner().device().is_infiniband())
      return fault(rule::kRingEntry,
                   "dqp_dct lacks MLX5_EXTENDED_UD_AV\n  fix: on RoCE, set that and copy the whole address vector");
    engine::SendWqe::Datagram& to = fields_.address.emplace(engine::SendWqe::Datagram{
        {}, QueueNumber{be32toh(av.dqp_dct)}, be32toh(av.key.qkey.qkey), {}, stream_, be64toh(av.key.dc_key)});
    const Status status = routes_.find(qp_, av, is_extended, to.route);
    return status.ok() ? status : fault(*status.broken, "{}", diag::noted_reason());
  }

  Status take_srq_number() {
    std::array<uint32_t, kSegmentBytes / sizeof(uint32_t)> segment{};
    const Status status = take(segment, "XRC");
    wr_.qp_type.xrc.remote_srqn = be32toh(segment[0]);
    return status;
  }

  Status take_remote() {
    mlx5_wqe_raddr_seg remote{};
    Status status = take(remote, "remote address");
    wr_.wr.rdma = {be64toh(remote.raddr), be32toh(remote.rkey)};
    if (!status.ok() || !info().is_atomic()) return status;
    mlx5_wqe_atomic_seg operands{};
    status = take(operands, "atomic");
    const bool adds = fields_.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    wr_.wr.atomic = {be64toh(remote.raddr), be64toh(adds ? operands.swap_add : operands.compare),
                     be64toh(operands.swap_add), be32toh(remote.rkey)};
    return status;
  }

  Status take_data() {
    const std::span<const std::byte> from_here = rest_;
    mlx5_wqe_data_seg data{};
    if (const Status status = take(data, "data"); !status.ok()) return status;
    const uint32_t count = be32toh(data.byte_count);
    if ((count & MLX5_INLINE_SEG) != 0) return take_inline(from_here, count & ~MLX5_INLINE_SEG);
    if (count == 0 && qp_.owner().profile().max_msg_sz < kBytesForZero)
      return fault(rule::kSendLength, "byte_count is 0, which means 2 GiB\n  fix: leave an empty segment out");
    const ibv_sge sge{be64toh(data.addr), count == 0 ? kBytesForZero : count, be32toh(data.lkey)};
    if (engine::key_index(sge.lkey) == 0) return fault(rule::kKeyUnknown, "lkey {:#x} names no region", sge.lkey);
    fields_.sges.push_back(sge);
    return {};
  }

  Status take_inline(std::span<const std::byte> segment, uint32_t length) {
    name_ = "inline data";
    const std::span<const std::byte> data = segment.subspan(sizeof(mlx5_wqe_inl_data_seg));
    if (!info().carries_data())
      return fault(rule::kSendInlineOpcode, "byte_count has MLX5_INLINE_SEG, and {} carries no data", info().name);
    if (length > data.size())
      return fault(rule::kRingEntry, "byte_count is {}, and ds leaves room for {} bytes\n  fix: count the data in ds",
                   length, data.size());
    if (length != 0) fields_.sges.push_back({address_of(data.data()), length, engine::kInlineKey});
    rest_ = segment.subspan(round_up(sizeof(mlx5_wqe_inl_data_seg) + length, kSegmentBytes));
    return {};
  }

  Status take_copy() {
    std::array<std::byte, kSegmentBytes> metadata{};
    Status status = take(metadata, "MMO metadata");
    while (status.ok() && fields_.sges.size() < 2) status = take_data();
    if (!status.ok()) return status;
    const ibv_sge destination = fields_.sges.back();
    fields_.sges.pop_back();
    wr_.wr.rdma = {destination.addr, destination.lkey};
    const uint32_t length = fields_.sges.front().length;
    if (length <= std::min<size_t>(destination.length, kLongestMemcpy)) return {};
    return fault(rule::kSendLength, "byte_count is {}, the source has {} bytes, and max_wr_memcpy_length is {}",
                 destination.length, length, kLongestMemcpy);
  }

  verbs::Qp& qp_;
  Routes& routes_;
  ibv_send_wr& wr_;
  verbs::VendorFields& fields_;
  std::span<const std::byte> rest_;
  size_t segment_ = 0;
  std::string_view name_;
  uint16_t stream_ = 0;
};

}  // namespace

uint32_t bytes_of_entry(const std::byte* control) {
  const auto count = static_cast<uint32_t>(control[offsetof(mlx5_wqe_ctrl_seg, qpn_ds) + 3]) & kSegmentCountMask;
  return std::max(count, 1U) * kSegmentBytes;
}

void decode_send(verbs::Qp& qp, Routes& routes, std::optional<uint16_t> index, ibv_send_wr& wr,
                 verbs::VendorFields& fields) noexcept {
  fields.opcode = engine::kWrDecided;
  fields.address.reset();
  fields.sges.clear();
  fields.fault = Decoder{qp, routes, wr, fields}.decode(index);
  if (!fields.fault.ok()) fields.fault_reason = diag::noted_reason();
}

uint8_t card_opcode_of(uint8_t opcode) {
  const auto pair = std::ranges::find(kOpcodePairs, opcode, &std::pair<uint8_t, uint8_t>::second);
  return pair != kOpcodePairs.end() ? pair->first : uint8_t{MLX5_OPCODE_UMR};
}

}  // namespace uroce::abi::mlx5
