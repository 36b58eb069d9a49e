// ConnectX's rings. Entries that would work are changed by the input, and nothing outside their key may be touched.
#include "abi/mlx5/calls.h"
#include "fuzz/input.h"
#include "mlx5/card_rings.h"

extern "C" int mlx5dv_init_obj(mlx5dv_obj* objects, uint64_t types) {
  return uroce_mlx5dv_init_obj(objects, types, false);
}

namespace uroce::fuzz {
namespace {

constexpr size_t kGranted = 4096;
constexpr uint8_t kUntouched = 0x5a;
constexpr uint32_t kKey = 7;  // Both the Q_Key and the upper half of the DC key.

template <class T>
T require(T result) {
  if (!result) std::abort();
  return result;
}

ibv_context* open_connectx() {
  setenv("UROCE_PROFILE", "mlx5-ib", 1);
  setenv("UROCE_QUIET", "1", 1);
  ibv_device** devices = require(ibv_get_device_list(nullptr));
  ibv_context* context = require(ibv_open_device(*devices));
  ibv_free_device_list(devices);
  return context;
}

struct Device {
  std::array<uint8_t, 3 * kGranted> memory{};
  ibv_context* context = open_connectx();
  ibv_pd* pd = require(ibv_alloc_pd(context));
  ibv_mr* mr = require(
      ibv_reg_mr(pd, &memory[kGranted], kGranted,
                 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC));
  ibv_ah_attr path{.dlid = 1, .port_num = 1};
  mlx5_wqe_av av = card::address_vector_of(require(ibv_create_ah(pd, &path)), uint64_t{kKey} << 32).value();

  ibv_sge sge(uint32_t length) const {
    return {reinterpret_cast<uintptr_t>(mr->addr) + kGranted - 256, length, mr->lkey};
  }
};

// It talks to itself, or as a DCI to the DCT.
ibv_qp* started(Device& device, ibv_cq* cq, ibv_srq* srq, ibv_qp_type type, std::optional<mlx5dv_dc_type> dc = {}) {
  ibv_qp_init_attr_ex init{nullptr, cq, cq, srq, {8, 8, 1, 2, 0}, type, 0, IBV_QP_INIT_ATTR_PD, device.pd};
  mlx5dv_qp_init_attr vendor{
      dc ? uint64_t{MLX5DV_QP_INIT_ATTR_MASK_DC} : 0, 0, {dc.value_or(MLX5DV_DCTYPE_DCI), {uint64_t{kKey} << 32}}};
  ibv_qp* qp = require(uroce_mlx5dv_create_qp(device.context, &init, &vendor));
  ibv_qp_attr attr{.path_mtu = IBV_MTU_256,
                   .qkey = kKey,
                   .dest_qp_num = qp->qp_num,
                   .qp_access_flags = 0xf,
                   .ah_attr = device.path,
                   .max_rd_atomic = 4,
                   .max_dest_rd_atomic = 4,
                   .port_num = 1,
                   .timeout = 1};
  const auto move = [&](ibv_qp_state state, int of_ud, int of_rc, int of_dci, int of_dct) {
    attr.qp_state = state;
    const int of_dc = dc == MLX5DV_DCTYPE_DCT ? of_dct : of_dci;
    require(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (dc ? of_dc : (type == IBV_QPT_UD ? of_ud : of_rc))) == 0);
  };
  constexpr int kPort = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  constexpr int kResponder = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
  constexpr int kRequester =
      IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  move(IBV_QPS_INIT, kPort | IBV_QP_QKEY, kPort | IBV_QP_ACCESS_FLAGS, kPort, kPort | IBV_QP_ACCESS_FLAGS);
  move(IBV_QPS_RTR, 0, kResponder | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_PATH_MTU,
       kResponder);
  if (dc != MLX5DV_DCTYPE_DCT) move(IBV_QPS_RTS, IBV_QP_SQ_PSN, kRequester, kRequester, 0);
  return qp;
}

card::Wqe plausible_wqe(Input& input, const Device& device, std::optional<uint32_t> addressee) {
  constexpr auto kOpcodes = std::to_array<uint8_t>(
      {MLX5_OPCODE_NOP, MLX5_OPCODE_SEND, MLX5_OPCODE_SEND_IMM, MLX5_OPCODE_SEND_INVAL, MLX5_OPCODE_RDMA_WRITE,
       MLX5_OPCODE_RDMA_WRITE_IMM, MLX5_OPCODE_RDMA_READ, MLX5_OPCODE_ATOMIC_CS, MLX5_OPCODE_ATOMIC_FA});
  const size_t kind = input.byte() % kOpcodes.size();
  card::Wqe wqe{kOpcodes.at(kind), 0, input.byte()};
  if (addressee) wqe.to(device.av, *addressee, input.byte() % 2 == 0);
  if (kind >= 4) wqe.remote(device.sge(0).addr, device.mr->rkey);
  if (kind >= 7) return wqe.operands(1, 0).data(device.sge(8));
  for (int segments = input.byte() % 4; segments > 0; --segments) {
    const uint8_t length = input.byte();
    length % 2 == 0 ? wqe.data(device.sge(1 + length / 4)) : wqe.inline_data(std::vector<uint8_t>(length));
  }
  return wqe;
}

// The engine thread may be reading there, as a card would be.
void scribble(Input& input, void* ring, size_t bytes) {
  for (int changes = input.byte() % 4; changes > 0; --changes) {
    const size_t low = input.byte();
    static_cast<uint8_t*>(ring)[(input.byte() << 8 | low) % bytes] ^= input.byte();
  }
}

}  // namespace

void run(Input input) {
  static Device device;
  device.memory.fill(kUntouched);
  ibv_cq* cq = require(ibv_create_cq(device.context, 1 + input.byte() % 32, nullptr, nullptr, 0));
  ibv_srq_init_attr srq_attr{.attr = {7, 1}};
  ibv_srq* srq = require(ibv_create_srq(device.pd, &srq_attr));
  ibv_qp* dct = started(device, cq, srq, IBV_QPT_DRIVER, MLX5DV_DCTYPE_DCT);
  const ibv_qp_type type = std::array{IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_DRIVER}.at(input.byte() % 3);
  const bool is_dc = type == IBV_QPT_DRIVER;
  ibv_qp* qp = started(device, cq, nullptr, type, is_dc ? std::optional{MLX5DV_DCTYPE_DCI} : std::nullopt);
  card::QpRings rings = card::rings_of(qp).value();
  card::SrqRing list = card::ring_of(srq).value();
  const card::CqRing completions = card::ring_of(cq).value();
  const uint32_t links = list.tail + 1;

  std::array<ibv_wc, 64> polled;
  while (!input.empty()) {
    switch (input.byte() % 8) {
      case 0:
        list.head %= links;
        is_dc ? void(list.receive(device.sge(input.byte()))) : rings.receive(device.sge(input.byte()));
        break;
      case 1:
        is_dc ? scribble(input, list.buf, links * list.stride)
              : scribble(input, rings.rq.buf, rings.rq.wqe_cnt * rings.rq.stride);
        break;
      case 2: scribble(input, std::array{rings.dbrec, completions.dbrec, list.dbrec}.at(input.byte() % 3), 8); break;
      case 3: require(ibv_poll_cq(cq, polled.size(), polled.data()) >= 0); break;
      default:
        std::vector<uint8_t> wqe =
            plausible_wqe(input, device, type == IBV_QPT_RC ? std::nullopt : std::optional{(is_dc ? dct : qp)->qp_num})
                .bytes(qp->qp_num, rings.sent);
        scribble(input, wqe.data(), wqe.size());
        rings.write(wqe);
        rings.ring();
    }
  }
  require(ibv_destroy_qp(qp) == 0 && ibv_destroy_qp(dct) == 0 && ibv_destroy_srq(srq) == 0 && ibv_destroy_cq(cq) == 0);
  std::fill_n(&device.memory[kGranted], kGranted, kUntouched);
  require(std::ranges::all_of(device.memory, [](uint8_t byte) { return byte == kUntouched; }));
}

}  // namespace uroce::fuzz
