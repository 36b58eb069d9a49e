// Arming a CQ asks for an event at the next completion, not for those that it holds. This finds a program that then
// sleeps on them.
#pragma once

#include "engine/completion_queue.h"

namespace uroce::verbs {

class WakeupWatch {
 public:
  WakeupWatch(engine::Engine& engine, engine::CompletionQueue& queue) : engine_(engine), queue_(queue) {}

  // After the CQ has been armed.
  void on_arming(bool solicited_only, const void* armed_from) noexcept {
    queue_.serve_rings();
    if (!queue_.looks_empty()) watch(solicited_only, armed_from);
  }
  // From the CQ's handler. `descriptor` is its channel's.
  void look(int descriptor);

 private:
  [[gnu::noinline]] void watch(bool solicited_only, const void* armed_from) noexcept;

  engine::Engine& engine_;
  engine::CompletionQueue& queue_;
  std::atomic<uint64_t> held_ = 0;  // The mark of a completion that was there at the arming, until it has been polled.
  std::atomic<const void*> armed_from_ = nullptr;

  // The engine thread's.
  uint64_t last_seen_ = 0;
  Duration patience_{};
  Instant look_at_{};
};

}  // namespace uroce::verbs
