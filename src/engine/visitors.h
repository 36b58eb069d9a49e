// The processes that send to this one: letting them in, waiting them out, and noticing their death.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/node.h"
#include "progress/progress_thread.h"

namespace uroce::engine {

class Visitors : Immovable {
 public:
  struct Handlers {
    std::function<void()> on_ring;
    std::function<void(Slot)> on_death_inside;  // The visitor may have left work half done.
  };

  // The visits that were under way at one moment.
  class Snapshot {
   public:
    bool all_left();

   private:
    friend class Visitors;
    struct Inside {
      Slot slot;
      const Gate* gate;
      uint32_t passes;
    };
    std::vector<Inside> inside_;
  };

  // Each visitor is given `files`.
  Visitors(Node& self, Fd listener, std::vector<int> files, progress::ProgressThread& progress, Handlers handlers);

  // Call after revoking something: later visits cannot have seen it.
  Snapshot snapshot() const;
  // Needs the control lock. False if a live visitor is still inside at the deadline.
  bool wait_out(Instant deadline);
  // Needs the control lock. Handles now the deaths inside that the progress thread has yet to notice.
  void see_off_dead();

  bool has_visited(Slot slot) const { return (ever_[index_of(slot) / 64] >> index_of(slot) % 64 & 1) != 0; }
  void ring(Slot slot) const;

 private:
  struct Guest {
    Fd socket;
    Slot slot = Slot::kNone;
  };

  void accept_guest();
  void on_readable(Guest& guest);
  bool greet(Guest& guest);
  bool has_died(Slot slot) const;
  void see_off(Slot slot);

  Node& self_;
  Fd listener_;
  std::vector<int> files_;
  progress::ProgressThread& progress_;
  Handlers handlers_;
  std::array<Guest*, kSlotCount> guests_{};  // Each is owned by its socket's handler.
  std::array<std::atomic<uint64_t>, kSlotCount / 64> ever_{};
};

}  // namespace uroce::engine
