// A program's side of ConnectX's rings, as UCX drives them. The benchmarks and the fuzzer use it too.
#pragma once

#include <infiniband/mlx5dv.h>

#include <array>
#include <atomic>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

namespace card {

inline void store_record(__be32& record, uint32_t value) {
  std::atomic_ref{record}.store(htobe32(value), std::memory_order_release);
}

inline mlx5_wqe_data_seg segment_of(const ibv_sge& sge) {
  return {htobe32(sge.length), htobe32(sge.lkey), htobe64(sge.addr)};
}

// The segments of a send WQE, in the order in which they are added.
class Wqe {
 public:
  explicit Wqe(uint8_t opcode, uint32_t immediate = 0, uint8_t flags = MLX5_WQE_CTRL_CQ_UPDATE) : opcode_(opcode) {
    mlx5_wqe_ctrl_seg control{};
    control.fm_ce_se = flags;
    control.imm = htobe32(immediate);
    add(control);
  }

  Wqe& to(mlx5_wqe_av av, uint32_t qpn, bool is_extended = true) {
    av.dqp_dct = htobe32(qpn | (is_extended ? uint32_t{MLX5_EXTENDED_UD_AV} : 0));
    return add(av, is_extended ? sizeof av : kSegmentBytes);
  }
  Wqe& remote(uint64_t address, uint32_t rkey) { return add(mlx5_wqe_raddr_seg{htobe64(address), htobe32(rkey), 0}); }
  Wqe& operands(uint64_t swap_or_add, uint64_t compare) {
    return add(mlx5_wqe_atomic_seg{htobe64(swap_or_add), htobe64(compare)});
  }
  Wqe& data(const ibv_sge& sge) { return add(segment_of(sge)); }
  Wqe& inline_data(std::span<const uint8_t> data) {
    add(htobe32(MLX5_INLINE_SEG | data.size()));
    bytes_.insert(bytes_.end(), data.begin(), data.end());
    bytes_.resize((bytes_.size() + kSegmentBytes - 1) / kSegmentBytes * kSegmentBytes);
    return *this;
  }

  std::vector<uint8_t> bytes(uint32_t qpn, uint16_t index) const {
    std::vector<uint8_t> whole = bytes_;
    const std::array<uint32_t, 2> start{htobe32(index << 8 | opcode_),
                                        htobe32(qpn << 8 | whole.size() / kSegmentBytes)};
    std::memcpy(whole.data(), start.data(), sizeof start);
    return whole;
  }

 private:
  static constexpr size_t kSegmentBytes = 16;

  template <class Segment>
  Wqe& add(const Segment& segment, size_t size = sizeof(Segment)) {
    bytes_.resize(bytes_.size() + size);
    std::memcpy(bytes_.data() + bytes_.size() - size, &segment, size);
    return *this;
  }

  uint8_t opcode_;
  std::vector<uint8_t> bytes_;
};

struct QpRings : mlx5dv_qp {
  // Gives its index.
  uint16_t write(std::span<const uint8_t> wqe) {
    const uint16_t index = sent;
    for (size_t at = 0; at < wqe.size(); at += MLX5_SEND_WQE_BB)
      std::memcpy(static_cast<uint8_t*>(sq.buf) + size_t{sent++ % sq.wqe_cnt} * sq.stride, &wqe[at],
                  std::min<size_t>(MLX5_SEND_WQE_BB, wqe.size() - at));
    return index;
  }
  void ring() const {
    store_record(dbrec[MLX5_SND_DBR], sent);
    std::memcpy(bf.reg, sq.buf, sizeof(uint64_t));
  }
  uint16_t post(const Wqe& wqe) {
    const uint16_t index = write(wqe.bytes(qpn, sent));
    ring();
    return index;
  }
  void receive(const ibv_sge& sge) {
    auto* entry =
        reinterpret_cast<mlx5_wqe_data_seg*>(static_cast<uint8_t*>(rq.buf) + size_t{received % rq.wqe_cnt} * rq.stride);
    entry[0] = segment_of(sge);
    if (rq.stride > sizeof *entry) entry[1] = segment_of({0, 0, MLX5_INVALID_LKEY});
    store_record(dbrec[MLX5_RCV_DBR], ++received);
  }

  uint32_t qpn;
  uint16_t sent;
  uint16_t received;
};

struct SrqRing : mlx5dv_srq {
  mlx5_wqe_srq_next_seg& link(uint32_t index) const {
    return *reinterpret_cast<mlx5_wqe_srq_next_seg*>(static_cast<uint8_t*>(buf) + size_t{index} * stride);
  }
  // For an SRQ of one SGE. Gives the entry's index.
  uint16_t receive(const ibv_sge& sge) {
    const uint16_t index = head;
    *reinterpret_cast<mlx5_wqe_data_seg*>(&link(index) + 1) = segment_of(sge);
    head = be16toh(link(index).next_wqe_index);
    store_record(*dbrec, ++received);
    return index;
  }
  void give_back(uint16_t index) {
    link(tail).next_wqe_index = htobe16(index);
    tail = index;
  }

  uint16_t received;
};

struct Cqe : mlx5_cqe64 {
  uint8_t opcode() const { return op_own >> 4; }
  uint16_t index() const { return be16toh(wqe_counter); }
  uint32_t qpn() const { return be32toh(sop_drop_qpn) & 0xff'ffff; }
  uint8_t syndrome() const { return reinterpret_cast<const uint8_t*>(this)[offsetof(mlx5_err_cqe, syndrome)]; }
};

struct CqRing : mlx5dv_cq {
  std::optional<Cqe> poll(bool tells_card = true) {
    Cqe& entry = *(reinterpret_cast<Cqe*>(static_cast<uint8_t*>(buf) + size_t{polled % cqe_cnt + 1} * cqe_size) - 1);
    const uint8_t op_own = std::atomic_ref{entry.op_own}.load(std::memory_order_acquire);
    if (op_own >> 4 == MLX5_CQE_INVALID || (op_own & MLX5_CQE_OWNER_MASK) != polled / cqe_cnt % 2) return std::nullopt;
    const Cqe copy = entry;
    ++polled;
    if (tells_card) store_record(dbrec[0], polled & 0xff'ffff);
    return copy;
  }
  void arm(bool solicited_only = false) {
    store_record(dbrec[1], armings++ % 4 << 28 | (solicited_only ? MLX5_CQ_DB_REQ_NOT_SOL : 0) | (polled & 0xff'ffff));
    std::memcpy(static_cast<uint8_t*>(cq_uar) + MLX5_CQ_DOORBELL, &dbrec[1], sizeof dbrec[1]);
  }

  uint32_t polled;
  uint32_t armings;
};

// Each is empty if mlx5dv_init_obj fails.
inline std::optional<QpRings> rings_of(ibv_qp* qp) {
  QpRings rings{{}, qp->qp_num};
  mlx5dv_obj objects{.qp = {qp, &rings}};
  return mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP) == 0 ? std::optional{rings} : std::nullopt;
}
inline std::optional<SrqRing> ring_of(ibv_srq* srq) {
  SrqRing ring{};
  mlx5dv_obj objects{.srq = {srq, &ring}};
  return mlx5dv_init_obj(&objects, MLX5DV_OBJ_SRQ) == 0 ? std::optional{ring} : std::nullopt;
}
inline std::optional<CqRing> ring_of(ibv_cq* cq) {
  CqRing ring{};
  mlx5dv_obj objects{.cq = {cq, &ring}};
  return mlx5dv_init_obj(&objects, MLX5DV_OBJ_CQ) == 0 ? std::optional{ring} : std::nullopt;
}
// `key` is a DC key, or a Q_Key in the upper half.
inline std::optional<mlx5_wqe_av> address_vector_of(ibv_ah* ah, uint64_t key) {
  mlx5dv_ah shown{};
  mlx5dv_obj objects{.ah = {ah, &shown}};
  if (mlx5dv_init_obj(&objects, MLX5DV_OBJ_AH) != 0) return std::nullopt;
  mlx5_wqe_av av = *shown.av;
  av.key.dc_key = htobe64(key);
  return av;
}

}  // namespace card
