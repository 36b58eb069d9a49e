// Flow control for UC and UD, which have no ACKs. After each half window we send a probe, and uroce echoes it once it
// has read all that came before. Towards a peer that does not, and to a multicast group, packets are paced by time.
#pragma once

#include <optional>

#include "base/clock.h"
#include "base/ids.h"
#include "transport/roce/congestion_window.h"

namespace uroce::roce {

class Pacer {
 public:
  // `patience` is how long an echo may take. With none, no probe is ever sent.
  Pacer(uint32_t limit, Duration patience) : window_(limit), patience_(patience), is_timed_(patience == Duration{}) {}

  // The weight that may be sent now.
  uint32_t room(Instant now) {
    if (unanswered_since_ != kNever && now >= unanswered_since_ + patience_) stop_waiting();
    if (is_timed_ && now >= refill_at_) {
      echoed_ = probed_ = sent_;
      refill_at_ = now + kTimePerWindow;
    }
    return size() - std::min(size(), weight_since(echoed_));
  }
  void on_sent(uint32_t weight) { sent_ = sent_ + weight; }

  // Ask after sending, and when there is no room. Gives the number of a probe that is to be sent now.
  std::optional<Psn> take_probe(Instant now) {
    const bool is_full = weight_since(echoed_) >= size();
    const bool is_new = weight_since(probed_) >= (is_full ? 1 : size() / 2);
    const bool is_repeat = is_full && now >= repeat_at_;
    if (patience_ == Duration{} || (!is_repeat && (is_timed_ || !is_new))) return std::nullopt;
    repeat_delay_ = is_timed_ ? kBetweenTimedProbes : (is_new ? kFirstRepeat : 2 * repeat_delay_);
    repeat_at_ = now + repeat_delay_;
    if (!is_timed_) unanswered_since_ = std::min(unanswered_since_, now);
    return probed_ = sent_;
  }

  void on_echo(Psn probe, bool is_congested, Instant now) {
    is_timed_ = patience_ == Duration{};
    if (probe.ahead_of(echoed_) > 0 && probe.ahead_of(sent_) <= 0) {
      window_.on_acknowledged(probe.ahead_of(echoed_));
      echoed_ = probe;
    }
    if (is_congested) window_.on_notice();
    unanswered_since_ = echoed_ == probed_ ? kNever : now;
    repeat_at_ = now + (repeat_delay_ = kFirstRepeat);
  }
  void stop_waiting() {
    is_timed_ = true;
    unanswered_since_ = kNever;
  }

  // When to ask again, if there is no room and no echo comes.
  Instant deadline() const {
    if (is_timed_) return refill_at_;
    return unanswered_since_ == kNever ? repeat_at_ : std::min(repeat_at_, unanswered_since_ + patience_);
  }

 private:
  static constexpr Duration kTimePerWindow = std::chrono::microseconds{100};
  static constexpr Duration kFirstRepeat = std::chrono::milliseconds{4};
  static constexpr Duration kBetweenTimedProbes = std::chrono::seconds{1};

  uint32_t size() const { return is_timed_ ? std::min(window_.size(), CongestionWindow::kFirst) : window_.size(); }
  uint32_t weight_since(Psn mark) const { return sent_.ahead_of(mark); }

  CongestionWindow window_;
  Duration patience_;
  bool is_timed_;
  Psn sent_{0};  // These count weight, and wrap as the PSN that carries them does.
  Psn probed_{0};
  Psn echoed_{0};
  Instant unanswered_since_ = kNever;
  Instant repeat_at_{};
  Duration repeat_delay_ = kFirstRepeat;
  Instant refill_at_{};
};

}  // namespace uroce::roce
