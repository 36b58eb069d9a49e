// One end of a ping-pong through the rings of a ConnectX's RC QP.
#pragma once

#include "mlx5/card_rings.h"
#include "ranks.h"

namespace rig {

class Mlx5End {
 public:
  Mlx5End(size_t rank, Board& board, uint32_t size) : size_(size), region_(device_.region(2 * size_t{size})) {
    board.cards[rank][0] = device_.card(qp_, region_);
    board.meet();
    device_.connect(qp_, board.cards[1 - rank][0]);
    while (rings_.received < kDepth) rings_.receive(part_of(region_, 0, size_));
    board.meet();
  }

  void send() { rings_.post(card::Wqe{MLX5_OPCODE_SEND}.data(part_of(region_, size_, size_))); }

  void receive() {
    for (uint8_t opcode = MLX5_CQE_REQ; opcode != MLX5_CQE_RESP_SEND;) {
      const auto cqe = completions_.poll();
      opcode = cqe ? cqe->opcode() : opcode;
      check(opcode < MLX5_CQE_REQ_ERR, "a completion");
    }
    rings_.receive(part_of(region_, 0, size_));
  }

 private:
  uint32_t size_;
  Device device_;
  ibv_mr* region_;
  ibv_cq* cq_ = device_.cq();
  ibv_qp* qp_ = device_.qp(cq_, cq_);
  card::QpRings rings_ = card::rings_of(qp_).value();
  card::CqRing completions_ = card::ring_of(cq_).value();
};

}  // namespace rig
