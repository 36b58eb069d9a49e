// A program that writes a device's rings itself calls nothing, so the engine thread has to look. It naps between looks,
// which lets it in even while the program's threads spin on every core, and naps longer the longer nothing happens.
// Everything needs the control lock.
#pragma once

#include <vector>

#include "progress/engine_thread.h"

namespace uroce::progress {

class Doorbell {
 public:
  // True if there was something to do.
  virtual bool look() = 0;

 protected:
  ~Doorbell() = default;
};

class DoorbellWatcher : Immovable {
 public:
  // Work queues are looked at first, so that their completions are written in the same round.
  enum class Kind : uint8_t { kOfWorkQueue, kOfCq };

  explicit DoorbellWatcher(EngineThread& thread) : thread_(thread) {}

  class Watch : Immovable {
   public:
    Watch(DoorbellWatcher& watcher, Doorbell& doorbell, Kind kind);
    ~Watch();

   private:
    DoorbellWatcher& watcher_;
    Doorbell& doorbell_;
  };

  // From any thread, before a call that must come after whatever has been rung.
  void look_now();

 private:
  void on_timer();
  void set_nap(Duration nap);

  EngineThread& thread_;
  Fd timer_;  // Made with the first watch, and kept.
  std::vector<Doorbell*> doorbells_;
  Instant last_work_at_{};
  Duration nap_{};  // Zero while there is nothing to watch.
};

}  // namespace uroce::progress
