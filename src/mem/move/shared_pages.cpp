#include "mem/move/shared_pages.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"

namespace uroce::mem {
namespace {

using namespace std::chrono_literals;

// Each extent costs up to three areas of the 65,530 that vm.max_map_count usually allows.
constexpr size_t kMostExtents = 4096;
constexpr size_t kSweptPerCall = 16;

// A move was wasted if its region did not outlive it this many times over. After a first allowance, wasted moves
// get one part in kPayback of the time, so a program that registers for each request is left to the kernel.
constexpr int kPayback = 100;
constexpr Duration kWasteAllowance = 5ms;
// The first few are not counted, since one that lost its core would spend the whole allowance.
constexpr uint64_t kFreeWastedMoves = 4;

bool is_single_threaded() { return count_program_threads() <= 1; }

bool is_plain_memory(const Area& area) {
  return area.file.inode == 0 && !area.shared && !area.special && area.protection == (PROT_READ | PROT_WRITE);
}

// The kernel does not mark a thread's stack, but the guard pages below give it away.
bool follows_guard_pages(const Area& area) {
  constexpr uint64_t kLargestGuard = 1 << 20;
  const auto below = AreaReader{}.at_or_after(area.range.begin - 1);
  return below && below->range.end == area.range.begin && below->protection == PROT_NONE &&
         below->range.size() <= kLargestGuard;
}

// One page cannot be two areas (see Arena::map), so it must not be a whole block that glibc could mremap.
bool is_lone_malloc_page(Range pages) {
  constexpr size_t kIsMmapped = 2;
  std::array<size_t, 2> header{};
  std::memcpy(header.data(), pointer_to(pages.begin), sizeof header);
  return pages.size() == page_size() && header[1] == (page_size() | kIsMmapped);
}

}  // namespace

SharedPages::SharedPages(Policy policy, Exclusively exclusively, IsView is_view)
    : exclusively_(std::move(exclusively)), is_view_(std::move(is_view)) {
  try {
    if (policy != Policy::kNever) arena_.emplace();
  } catch (const std::system_error&) {
    // Without an arena every page is left to the kernel, which is only slower.
  }
}

std::vector<Span> SharedPages::share(Range region, const Areas& areas) {
  const Range pages =
      Range{round_up(region.begin, page_size()), round_down(region.end, page_size())}.within({0, kLayerBytes});
  if (!arena_ || pages.empty() || areas.empty()) return {};

  const Areas moved = move_what_can(pages, areas) ? areas_touching(pages) : Areas{};
  std::vector<Span> spans;
  for (const Area& area : moved.empty() ? areas : moved) {
    const Range part = area.range.within(pages);
    const uint64_t layer_base = area.file_offset - area.range.begin;
    if (part.empty() || !arena_->holds(area) || layer_base % kLayerBytes != 0) continue;
    if (!spans.empty() && spans.back().range.end == part.begin && spans.back().layer_base == layer_base) {
      spans.back().range.end = part.end;
    } else {
      spans.push_back({part, layer_base});
    }
  }
  for (const Span& span : spans) {
    const uint64_t end = span.layer_base + span.range.end;
    for (auto it = first_ending_after(span.layer_base + span.range.begin); it != extents_.end() && it->first < end;
         ++it) {
      if (it->second.users++ == 0) std::erase(unused_, it->first);
    }
  }
  return spans;
}

void SharedPages::release(const std::vector<Span>& spans) {
  for (const Span& span : spans) {
    const uint64_t end = span.layer_base + span.range.end;
    for (auto it = first_ending_after(span.layer_base + span.range.begin); it != extents_.end() && it->first < end;
         ++it) {
      if (--it->second.users == 0) unused_.insert(unused_.begin(), it->first);
    }
  }
  sweep();
}

// True if the map may have changed.
bool SharedPages::move_what_can(Range pages, const Areas& areas) {
  if (waste_paid_off_ >= Clock::now() + kWasteAllowance * kPayback) return false;
  const auto writers = is_single_threaded() ? Arena::Writers::kNone : Arena::Writers::kOtherThreads;
  const size_t before = extents_.size();
  for (const Area& area : areas) {
    const Range part = area.range.within(pages);
    if (part.empty() || !is_plain_memory(area) || is_lone_malloc_page(part)) continue;
    const bool stack = area.range.contains(address_of(__builtin_frame_address(0))) ||
                       (writers == Arena::Writers::kOtherThreads && follows_guard_pages(area));
    if (!stack) move_in(part, writers);
  }
  return extents_.size() != before;
}

void SharedPages::move_in(Range pages, Arena::Writers writers) {
  if (extents_.size() >= kMostExtents) return;
  for (uint64_t base = 0; base < kLayers * kLayerBytes; base += kLayerBytes) {
    const auto occupant = first_ending_after(base + pages.begin);
    if (occupant != extents_.end() && occupant->first < base + pages.end) continue;

    const auto extent =
        extents_.emplace(base + pages.begin, Extent{{{pages.begin, pages.begin}, base}, 0, Clock::now(), {}}).first;
    exclusively_([&] { extent->second.span.range.end = arena_->move_in({pages, base}, writers); });
    extent->second.cost = Clock::now() - extent->second.moved_at;
    if (extent->second.span.range.empty()) {
      extents_.erase(extent);
    } else {
      unused_.push_back(extent->first);  // Until share() counts its user.
    }
    return;
  }
}

// True once nothing maps the extent any more. What the program has mapped in its place is never touched.
bool SharedPages::move_out(const Extent& extent) const {
  const Range offsets{extent.span.layer_base + extent.span.range.begin, extent.span.layer_base + extent.span.range.end};
  std::vector<Area> ours;
  uint64_t found = 0;
  const auto collect = [&](const Area& area) {
    const Range common = offsets.within(area.offsets());
    if (common.empty() || !is_moved(area)) return;
    const uint64_t begin = area.range.begin + (common.begin - area.file_offset);
    ours.push_back(area.within({begin, begin + common.size()}));
    found += common.size();
  };
  AreaReader reader;
  if (!reader.readable()) return false;
  reader.for_each(extent.span.range, collect);
  if (found < offsets.size()) {  // Unmapped, or taken elsewhere by mremap.
    ours.clear();
    AreaReader whole_map;
    if (!whole_map.readable()) return false;
    whole_map.for_each(kEverywhere, collect);
  }

  bool gone = ours.empty();
  // A fiber's stack may be among them, and would be lost between the two steps of the move.
  const auto holds_our_stack = [frame = address_of(__builtin_frame_address(0))](const Area& area) {
    return area.range.contains(frame);
  };
  if (!gone && is_single_threaded() && std::ranges::none_of(ours, holds_our_stack)) {
    exclusively_([&] { gone = std::ranges::all_of(ours, [&](const Area& area) { return arena_->move_out(area); }); });
  }
  if (gone) arena_->erase(offsets.begin, offsets.size());
  return gone;
}

void SharedPages::sweep() {
  size_t kept = 0;
  for (size_t left = unused_.size(); left > 0 && kept < kSweptPerCall; --left) {
    const auto extent = extents_.find(unused_.front());
    const Instant began = Clock::now();
    if (!move_out(extent->second)) {
      std::rotate(unused_.begin(), unused_.begin() + 1, unused_.end());
      ++kept;
      continue;
    }
    const Instant now = Clock::now();
    const Duration cost = extent->second.cost + (now - began);
    if (now - extent->second.moved_at < cost * kPayback && ++wasted_moves_ > kFreeWastedMoves) {
      waste_paid_off_ = std::max(waste_paid_off_, now) + cost * kPayback;
    }
    extents_.erase(extent);
    unused_.erase(unused_.begin());
  }
}

SharedPages::Extents::iterator SharedPages::first_ending_after(uint64_t offset) {
  const auto after = extents_.upper_bound(offset);
  if (after == extents_.begin()) return after;
  const auto before = std::prev(after);
  return before->first + before->second.span.range.size() > offset ? before : after;
}

void SharedPages::make_all_private() const noexcept {
  if (!any_shared()) return;
  AreaReader{}.for_each(kEverywhere, [&](const Area& area) {
    if (arena_->holds(area)) arena_->copy_out(area);  // A child has none of our views.
  });
}

}  // namespace uroce::mem
