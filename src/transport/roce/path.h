// The way from one wire shard to one socket of a peer. All of the QPs that send there share its window, and take turns.
#pragma once

#include <deque>

#include "link/icmp.h"
#include "link/sink.h"
#include "transport/roce/pacer.h"

namespace uroce::roce {

class Path : Immovable {
 public:
  Path(uint32_t limit, Duration longest_echo) : window_(limit), pacer_(limit, longest_echo) {}

  uint32_t limit() const { return window_.limit(); }

  // For reliable QPs, in weight.
  uint32_t window() const { return is_stalled_ ? CongestionWindow::kLeast : window_.size(); }
  uint32_t room() const { return is_full_ ? 0 : window() - std::min(window(), in_flight_); }
  // Often enough that the window never runs dry while an ACK is on its way. Where the peer has a queue, it cannot.
  uint32_t between_ack_requests() const {
    return std::min(has_queue_ ? window() : window() / 2, CongestionWindow::kFirst);
  }
  // A window that has filled stays shut until a good part of it is free, or it would crumble into ever smaller sends.
  void change_in_flight(uint32_t before, uint32_t after) {
    in_flight_ += after - before;
    is_full_ = in_flight_ >= window() || (is_full_ && in_flight_ + between_ack_requests() > window());
  }
  void on_acknowledged(uint32_t weight) { window_.on_acknowledged(weight); }
  void on_loss() {
    window_.on_loss();
    is_lossy_until_ = heard_at_ + std::chrono::milliseconds{100};
  }
  void on_congestion_notice(Instant now) {
    window_.on_notice();
    has_queue_ = true;
    has_queue_until_ = now + std::chrono::seconds{1};
  }
  // How long to wait for an answer, as a multiple of the usual. A peer that sends notices has a long queue, and
  // resending early would only add to it. Where packets are being lost, silence most likely means another loss.
  double patience(Instant now) const { return has_queue_ ? 16 : (now < is_lossy_until_ ? 0.125 : 1); }

  // Silence is no sign of loss, since the peer may be waiting for a core. Only a trickle is sent until it ends.
  bool is_stalled() const { return is_stalled_; }
  void on_silence(Instant since) { is_stalled_ = is_stalled_ || heard_at_ <= since; }
  void on_heard(Instant now) {
    heard_at_ = now;
    has_queue_ = now < has_queue_until_;
    is_stalled_ = false;
  }

  bool is_turn_of(QpId qp) const { return waiting_.empty() || waiting_.front() == qp; }
  // One that waits, and could send now.
  QpId next() const { return waiting_.empty() || room() == 0 ? QpId::kNone : waiting_.front(); }
  void wait(QpId qp) { waiting_.push_back(qp); }
  void stop_waiting(QpId qp) { waiting_.erase(std::ranges::find(waiting_, qp)); }

  // For UC and UD.
  Pacer& pacer() { return pacer_; }
  void probe_if_due(link::PacketSink& sink, const engine::Route& route, QueueNumber from, QueueNumber to, Instant now) {
    const auto number = pacer_.take_probe(now);
    if (!number) return;
    sink.begin(route, {.opcode = proto::kProbeOpcode, .destination = to, .psn = *number, .source = from}, 0);
    sink.send(nullptr);
  }

  void on_icmp_error(const link::IcmpError& error, Instant now) {
    error_ = error;
    error_at_ = now;
    pacer_.stop_waiting();
  }
  // Null unless the network has lately said why packets do not arrive. Small ones get past a narrow link.
  const link::IcmpError* icmp_error(Instant now) const {
    const bool holds = error_ && now < error_at_ + std::chrono::minutes{1} &&
                       (heard_at_ < error_at_ || error_->kind == link::IcmpError::Kind::kTooBig);
    return holds ? &*error_ : nullptr;
  }

 private:
  CongestionWindow window_;
  uint32_t in_flight_ = 0;
  bool is_full_ = false;
  bool is_stalled_ = false;
  Instant heard_at_{};
  Instant is_lossy_until_{};
  bool has_queue_ = false;
  Instant has_queue_until_{};
  std::deque<QpId> waiting_;
  Pacer pacer_;
  std::optional<link::IcmpError> error_;
  Instant error_at_{};
};

}  // namespace uroce::roce
