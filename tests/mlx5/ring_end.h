// One process that drives an RC QP, a UD QP, or a DCI and a DCT through their rings.
#pragma once

#include "mlx5/card_rings.h"
#include "mlx5/dc.h"

namespace uroce::test {

enum class Service : uint8_t { kRc, kUd, kDc };

struct RingOptions {
  Service service = Service::kRc;
  uint16_t cqe_bytes = 64;
  uint32_t cqes = 255;
  uint32_t cq_flags = 0;
  uint8_t rnr_retries = 7;
};

class RingEnd : public Side {
 public:
  static constexpr size_t kBytes = 1 << 16;

  // Both sides call it. The buffer holds pattern(seed).
  RingEnd(Side& side, const RingOptions& options, uint64_t seed)
      : Side(side), service(options.service), local(buffer(kBytes)) {
    local.put(0, pattern(seed, kBytes));
    ibv_cq_init_attr_ex cq_attr{options.cqes, nullptr, channel, 0, 0, IBV_CQ_INIT_ATTR_MASK_FLAGS, options.cq_flags};
    mlx5dv_cq_init_attr vendor{.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = options.cqe_bytes};
    cq = ibv_cq_ex_to_cq(must(mlx5dv_create_cq(context, &cq_attr, &vendor), "mlx5dv_create_cq"));
    completions = card::ring_of(cq).value();
    QpOptions queues{.type = service == Service::kUd ? IBV_QPT_UD : IBV_QPT_RC,
                     .cap = {8, 64, 1, 1, 0},
                     .rnr_retries = options.rnr_retries};
    if (service == Service::kDc) {
      qp = new_dci(*this, queues);
      ibv_srq_init_attr srq_attr{.attr = {63, 1}};
      queues.srq = must(ibv_create_srq(pd, &srq_attr), "ibv_create_srq");
      srq = card::ring_of(queues.srq).value();
      peer = swap(address_of(new_dct(*this, queues)));
    } else {
      qp = new_qp(queues);
      peer = swap(address_of(qp));
      connect(qp, peer, queues);
    }
    rings = card::rings_of(qp).value();
    if (service != Service::kRc)
      av = card::address_vector_of(new_ah(peer.gid), service == Service::kDc ? kDcKey : uint64_t{kQkey} << 32).value();
    remote = swap(local.remote());
  }

  // With the peer's address, where each WQE has one.
  card::Wqe wqe(uint8_t opcode, uint32_t immediate = 0, uint8_t flags = MLX5_WQE_CTRL_CQ_UPDATE) const {
    card::Wqe begun{opcode, immediate, flags};
    return service == Service::kRc ? begun : begun.to(av, peer.qpn);
  }
  uint16_t offer(const ibv_sge& sge) {
    return service == Service::kDc ? srq.receive(sge) : (rings.receive(sge), rings.received - 1);
  }
  uint32_t header_bytes() const { return service == Service::kUd ? kGrhBytes : 0; }

  card::Cqe next(uint8_t opcode, uint16_t index) {
    std::optional<card::Cqe> cqe;
    must(eventually([&] { return (cqe = completions.poll()).has_value(); }) ? 0 : ETIMEDOUT, "waiting for a CQE");
    EXPECT_EQ(std::pair(int{cqe->opcode()}, cqe->index()), std::pair(int{opcode}, index)) << explanations();
    return *cqe;
  }
  card::Cqe complete(const card::Wqe& request) { return next(MLX5_CQE_REQ, rings.post(request)); }

  Service service;
  Buffer local;
  Remote remote{};
  QpAddress peer{};
  ibv_comp_channel* channel = ibv_create_comp_channel(context);
  ibv_qp* qp = nullptr;
  card::QpRings rings{};
  card::SrqRing srq{};
  card::CqRing completions{};
  mlx5_wqe_av av{};
};

using RingBody = std::function<void(RingEnd&)>;

inline void run_ring_ends(
    const RingOptions& options, const RingBody& requester, const RingBody& responder = [](RingEnd&) {}) {
  const auto as = [&](const RingBody& body, uint64_t seed) {
    return [&, seed](Side& side) {
      RingEnd end{side, options, seed};
      body(end);
    };
  };
  run_sides({as(requester, 1), as(responder, 2)});
}

}  // namespace uroce::test
