// When an unanswered request is sent again, and when its QP gives up. Every transport asks this, and so does a fault
// that stands in for a loss. It has no clock of its own.
#pragma once

#include <optional>

#include "base/clock.h"
#include "proto/timers.h"

namespace uroce::engine {

// After this long, a wait that has no limit is worth a word.
inline constexpr std::chrono::seconds kLongWait{1};

class RetryPolicy {
 public:
  enum class Action : uint8_t { kWait, kResend, kGiveUp };

  // Nothing reveals the loss of a burst's last packets, and programs choose ACK timeouts for networks that lose none.
  // So we resend after `early_resend` too, doubling it each time, without spending a retry. Zero turns that off.
  RetryPolicy(const ibv_qp_attr& attr, Duration early_resend) : attr_(attr), early_resend_(early_resend) { reset(); }

  void reset() {
    timeout_at_ = resend_at_ = paused_until_ = kNever;
    on_progress();
  }
  // Something has been acknowledged.
  void on_progress() {
    timeout_at_ = resend_at_ = kNever;
    resend_delay_ = early_resend_;
    timeouts_ = not_ready_ = 0;
    complain_at_.reset();
  }
  // A request is on its way. With a timeout of 0, it is waited for for ever.
  void on_sent(Instant now, Duration min_timeout = {}, double patience = 1) {
    if (attr_.timeout == 0) return;
    if (timeout_at_ == kNever) timeout_at_ = now + std::max<Duration>(proto::ack_timeout(attr_.timeout), min_timeout);
    if (resend_at_ == kNever && early_resend_ != Duration{})
      resend_at_ = now + std::chrono::ceil<Duration>(resend_delay_ * patience);
  }
  // Nothing is on its way, so no time counts.
  void on_queued() { timeout_at_ = resend_at_ = kNever; }
  Action on_timer(Instant now) {
    if (now >= paused_until_) paused_until_ = kNever;
    if (now < std::min(timeout_at_, resend_at_)) return Action::kWait;
    if (now >= timeout_at_) {
      if (timeouts_++ == attr_.retry_cnt) return Action::kGiveUp;
      timeout_at_ = kNever;  // Sending arms it again, so a backlog on our side never burns a retry.
    }
    resend_at_ = kNever;
    resend_delay_ = std::min<Duration>(resend_delay_ * 2, std::chrono::hours{1});
    return Action::kResend;
  }

  // The responder has no receive, and asks for a pause. A refusal during that pause counts for nothing.
  Action on_not_ready(Instant now, uint8_t timer) {
    if (is_paused()) return Action::kWait;
    timeouts_ = 0;
    timeout_at_ = resend_at_ = kNever;
    paused_until_ = now + proto::rnr_delay(timer);
    if (waits_for_ever_for_receive()) {
      if (!complain_at_) complain_at_ = now + kLongWait;
    } else if (not_ready_ == attr_.rnr_retry) {
      return Action::kGiveUp;
    } else {
      ++not_ready_;
    }
    return Action::kResend;
  }
  bool waits_for_ever_for_receive() const { return attr_.rnr_retry == proto::kRetryForever; }
  // True once in such a wait.
  bool should_complain(Instant now) {
    if (now < complain_at_.value_or(kNever)) return false;
    complain_at_ = kNever;
    return true;
  }

  void pause_until(Instant when) { paused_until_ = when; }
  bool is_paused() const { return paused_until_ != kNever; }
  Instant deadline() const { return std::min({timeout_at_, resend_at_, paused_until_}); }
  uint8_t timeouts() const { return timeouts_; }

 private:
  const ibv_qp_attr& attr_;
  Duration early_resend_;
  Instant timeout_at_;
  Instant resend_at_;
  Instant paused_until_;
  Duration resend_delay_{};
  uint8_t timeouts_ = 0;  // These count since the last progress.
  uint8_t not_ready_ = 0;
  std::optional<Instant> complain_at_;
};

}  // namespace uroce::engine
