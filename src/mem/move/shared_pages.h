// Decides which registered pages move into the arena, and when they move back.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "mem/move/arena.h"

namespace uroce::mem {

class SharedPages : Immovable {
 public:
  enum class Policy : uint8_t { kNever, kMove };
  // Runs its argument while no peer touches this process's memory, or not at all if one will not let go.
  using Exclusively = std::function<void(const std::function<void()>&)>;

  // Whether an address is in one of our views of the arena, which is not the program's memory.
  using IsView = std::function<bool(uint64_t)>;

  SharedPages(Policy policy, Exclusively exclusively, IsView is_view);

  const Arena* arena() const { return arena_ ? &*arena_ : nullptr; }
  bool any_shared() const { return !extents_.empty(); }

  // The parts of `region` that peers can reach through the arena, in order. They stay there until released.
  std::vector<Span> share(Range region, const Areas& areas);
  void release(const std::vector<Span>& spans);

  // Gives the child of a fork its own copy of every shared page.
  void make_all_private() const noexcept;

 private:
  // Pages that moved in together, and move out together. Keyed by arena offset.
  struct Extent {
    Span span;
    size_t users;
    Instant moved_at;
    Duration cost;
  };
  using Extents = std::map<uint64_t, Extent>;

  bool is_moved(const Area& area) const { return arena_->holds(area) && !is_view_(area.range.begin); }
  bool move_what_can(Range pages, const Areas& areas);
  void move_in(Range pages, Arena::Writers writers);
  bool move_out(const Extent& extent) const;
  void sweep();
  Extents::iterator first_ending_after(uint64_t offset);

  Exclusively exclusively_;
  IsView is_view_;
  std::optional<Arena> arena_;
  Extents extents_;
  std::vector<uint64_t> unused_;  // Extents that no region needs but that could not move back yet.
  uint64_t wasted_moves_ = 0;
  Instant waste_paid_off_{};
};

}  // namespace uroce::mem
