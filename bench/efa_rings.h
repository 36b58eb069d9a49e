// One end of a ping-pong through an EFA's rings.
#pragma once

#include <dlfcn.h>

#include "abi/efa/ring_formats.h"
#include "base/efadv_abi.h"
#include "ranks.h"

namespace rig {

class EfaEnd {
 public:
  EfaEnd(size_t rank, Board& board, uint32_t size) : size_(size), region_(device_.region(2 * size_t{size})) {
    ibv_qp_init_attr queues{nullptr, cq_, cq_, nullptr, {kDepth, kDepth, 1, 1, 0}, IBV_QPT_DRIVER, 0};
    ibv_qp* qp = made(call<ibv_qp*>("efadv_create_driver_qp", device_.pd(), &queues, 0), "efadv_create_driver_qp");
    check(call<int>("efadv_query_qp_wqs", qp, &sends_, &receives_, sizeof sends_) == 0 &&
              call<int>("efadv_query_cq", cq_, &completions_, sizeof completions_) == 0,
          "asking for the rings");
    for (const auto& [state, mask] : {std::pair{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
                                      {IBV_QPS_RTR, 0},
                                      {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
      ibv_qp_attr attr{.qp_state = state, .port_num = 1};
      check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0, "ibv_modify_qp");
    }
    board.cards[rank][0] = device_.card(qp, region_);
    board.meet();
    peer_ = board.cards[1 - rank][0];
    ibv_ah_attr path{.grh = {peer_.gid}, .is_global = 1, .port_num = 1};
    check(call<int>("efadv_query_ah", made(ibv_create_ah(device_.pd(), &path), "ibv_create_ah"), &ah_, sizeof ah_) == 0,
          "efadv_query_ah");
    while (received_ < kDepth) offer_buffer();
  }

  void send() {
    const ibv_sge sge = part_of(region_, size_, size_);
    auto* entry = reinterpret_cast<Send*>(sends_.buffer + size_t{sent_ % sends_.num_entries} * sends_.entry_size);
    *entry = {.ctrl1 = Send::kIsMeta,
              .ctrl2 = static_cast<uint8_t>(Send::kFirst | Send::kLast | Send::kCompletionWanted |
                                            sent_ / sends_.num_entries % 2),
              .dest_qpn = static_cast<uint16_t>(peer_.qpn),
              .length = 1,
              .ah = ah_.ahn};
    *reinterpret_cast<uroce::abi::efa::BufferDescriptor*>(entry + 1) = {sge.length, sge.lkey, sge.addr};
    std::atomic_ref{*sends_.doorbell}.store(++sent_, std::memory_order_release);
  }

  void receive() {
    for (uint8_t flags = 0; (flags & Completion::kOfReceive) == 0; ++polled_) {
      auto& entry = reinterpret_cast<Completion*>(completions_.buffer)[polled_ % completions_.num_entries];
      do flags = std::atomic_ref{entry.flags}.load(std::memory_order_acquire);
      while ((flags & Completion::kPhase) == polled_ / completions_.num_entries % 2);
      check(entry.status == 0, "a completion");
    }
    offer_buffer();
  }

 private:
  using Send = uroce::abi::efa::SendDescriptor;
  using Receive = uroce::abi::efa::ReceiveDescriptor;
  using Completion = uroce::abi::efa::CompletionDescriptor;

  // Older headers lack these functions.
  template <class Result, class... Args>
  static Result call(const char* name, Args... args) {
    return reinterpret_cast<Result (*)(Args...)>(made(dlsym(RTLD_DEFAULT, name), name))(args...);
  }

  void offer_buffer() {
    const ibv_sge sge = part_of(region_, 0, size_);
    reinterpret_cast<Receive*>(receives_.buffer)[received_ % receives_.num_entries] = {
        sge.addr, 0, static_cast<uint16_t>(sge.length), (sge.lkey & 0xff'ffff) | Receive::kFirst | Receive::kLast};
    std::atomic_ref{*receives_.doorbell}.store(++received_, std::memory_order_release);
  }

  uint32_t size_;
  Device device_;
  ibv_mr* region_;
  ibv_cq* cq_ = device_.cq();
  Card peer_{};
  uroce::efadv::AhAttr ah_{};
  uroce::efadv::WqAttr sends_{}, receives_{};
  uroce::efadv::CqAttr completions_{};
  uint32_t sent_ = 0, received_ = 0, polled_ = 0;
};

}  // namespace rig
