// The same calls on a real device.
#pragma once

#include "reliability/model.h"

namespace uroce::test::model {

class Device {
 public:
  explicit Device(const Side& side) : side_(side) {
    for (size_t index = 0; index < kQps; ++index)
      qps_.at(index) = side.new_qp(kHasty), memory.at(index) = side.buffer(kBytes);
  }

  std::array<Buffer, kQps> memory{};

  void reconnect(size_t one) {
    for (const size_t end : {one, one ^ 1}) MUST(move_to(qps_.at(end), IBV_QPS_RESET));
    QpOptions options = kHasty;
    if (!side_.is_uroce()) options.timeout = 15;  // It may be emulated.
    options.psn = psn_ += 0x10000;                // Or a late packet of the last connection could pass for a new one.
    for (const size_t end : {one, one ^ 1})
      side_.connect(qps_.at(end), side_.address_of(qps_.at(end ^ 1), options), options);
  }

  // Waits for as much as is expected, but no longer than `patience`.
  Outcome apply(const Call& call, uint64_t id, const Outcome& expected,
                std::chrono::milliseconds patience = kPatience) {
    Outcome outcome{.accepted = make(call, id) == 0};
    const auto deadline = std::chrono::steady_clock::now() + patience;
    eventually([&] {
      collect(outcome);
      return (outcome.count() >= expected.count() && outcome.access_errors.size() >= expected.access_errors.size()) ||
             std::chrono::steady_clock::now() > deadline;
    });
    return outcome;
  }

  void collect(Outcome& outcome) const {
    for (ibv_wc wc{}; ibv_poll_cq(side_.cq, 1, &wc) == 1;) note(wc, outcome);
    while (is_readable(side_.context->async_fd, 0ms))
      outcome.access_errors.push_back(index_of(side_.expect_event(IBV_EVENT_QP_ACCESS_ERR).element.qp->qp_num));
  }

  // Gives the model of what it then is.
  Model start_over() {
    Model model;
    for (size_t index = 0; index < kQps; ++index) {
      if (index % 2 == 0) reconnect(index);
      memory.at(index).put(0, model.qps.at(index).memory = pattern(index, kBytes));
    }
    return model;
  }

  void settle_undefined_bytes(Model& model) const {
    if (const auto failed = std::exchange(model.undefined, std::nullopt))
      std::ranges::copy(memory.at(failed->qp).copy(failed->local, failed->length),
                        &model.qps.at(failed->qp).memory[failed->local]);
  }

  // Anything more is a surprise.
  bool is_quiet() const {
    Outcome more;
    collect(more);
    return more.count() == 0 && more.access_errors.empty();
  }
  bool has_failed(size_t index) const { return state_of(qps_.at(index)) == IBV_QPS_ERR; }

 private:
  static constexpr uint64_t kReceiveMark = uint64_t{1} << 32;

  size_t index_of(uint32_t qpn) const { return std::ranges::find(qps_, qpn, &ibv_qp::qp_num) - qps_.begin(); }

  void note(const ibv_wc& wc, Outcome& outcome) const {
    const bool of_receive = (wc.wr_id & kReceiveMark) != 0;
    outcome.completions[{index_of(wc.qp_num), of_receive}].emplace_back(
        wc.wr_id & ~kReceiveMark, wc.status, of_receive && wc.status == IBV_WC_SUCCESS ? wc.byte_len : 0);
  }

  int make(const Call& call, uint64_t id) {
    ibv_qp* qp = qps_.at(call.qp);
    if (call.verb == Verb::kFail) return move_to(qp, IBV_QPS_ERR);
    if (call.verb == Verb::kReconnect) return reconnect(call.qp), 0;
    ibv_sge sge = memory.at(call.qp).sge(call.local, call.length);
    Remote remote = memory.at(call.qp ^ 1).remote() + call.remote;
    if (call.flaw == Flaw::kLocalKey) sge.lkey ^= 0x55;
    if (call.flaw == Flaw::kRemoteKey) remote.rkey ^= 0x55;
    if (call.verb == Verb::kReceive) return try_receive(qp, {sge}, id | kReceiveMark);
    constexpr auto kOpcodes =
        std::to_array({IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD});
    Request request{kOpcodes.at(static_cast<size_t>(call.verb) - static_cast<size_t>(Verb::kSend)), {sge}, remote};
    if (call.verb == Verb::kFetchAdd) request.operands(call.local);
    return request.id(id).flags(call.signalled ? IBV_SEND_SIGNALED : 0).try_post(qp);
  }

  const Side& side_;
  std::array<ibv_qp*, kQps> qps_{};
  uint32_t psn_ = 0;
};

}  // namespace uroce::test::model
