#include "mem/address_space.h"

namespace uroce::mem {

AddressSpace::AddressSpace(Owner owner)
    : is_ours_(owner.is_us),
      kernel_(owner.thread, owner.canary, std::move(owner.memory_file)),
      arena_(std::move(owner.arena)),
      files_(owner.thread) {}

bool AddressSpace::is_arena_view(uint64_t address) {
  const ScopedLock lock{lock_};
  return std::ranges::any_of(
      arena_views_, [&](const auto& view) { return address - address_of(view.second.data()) < kArenaViewBytes; });
}

// Null when no view can be had; the kernel reaches the same pages.
std::byte* AddressSpace::arena_view(uint64_t number) {
  if (lock_.is_mine()) return nullptr;
  const ScopedLock lock{lock_};
  for (const auto& [known, mapping] : arena_views_) {
    if (known == number) return mapping.data();
  }
  try {
    Mapping mapping = Mapping::shared(arena_.get(), kArenaViewBytes, static_cast<off_t>(number * kArenaViewBytes));
    mapping.keep_from_dumps_and_children();
    return arena_views_.emplace_back(number, std::move(mapping)).second.data();
  } catch (const std::exception&) {
    return nullptr;
  }
}

Stretch AddressSpace::map_span(const Span& span, uint64_t address) {
  if (span.file.serial != 0) {
    const std::byte* view = files_.find(span.file);
    return view == nullptr ? Stretch{span.range, is_ours_, 0}
                           : Stretch{span.range, true, address_of(view) + span.layer_base};
  }
  const uint64_t first = round_down(address, kArenaViewBytes);
  const Range range = span.range.within({first, first + kArenaViewBytes});
  const std::byte* view = arena_view((span.layer_base + address) / kArenaViewBytes);
  return view == nullptr ? Stretch{range, is_ours_, 0} : Stretch{range, true, address_of(view) - first};
}

// A span that has been scribbled on is passed over, since the owner's addresses lead to the same pages.
Stretch AddressSpace::find_stretch(const Region& region, uint64_t address) {
  Range between = kEverywhere;
  for (const shm::Sealed<Span>& sealed : region.spans) {
    Span span{};
    if (sealed.read(span) != shm::Reading::kSound) continue;
    if (span.range.contains(address)) return map_span(span, address);
    between =
        between.within(span.range.end <= address ? Range{span.range.end, UINT64_MAX} : Range{0, span.range.begin});
  }
  return {between, is_ours_, 0};
}

Copied AddressSpace::copy_piece(Direction direction, Region& region, uint64_t address, Piece piece) {
  const Stretch& stretch = stretch_at(region, address);
  if (!stretch.is_mapped) return kernel_.copy(direction, address, piece, region.paging);
  const bool writing = direction == Direction::kToOwner;
  if (region.paging == Paging::kOnDemand && !fault_in({address, address + piece.size}, writing))
    return writing ? Copied::kDestinationGone : Copied::kSourceGone;
  std::byte* mapped = pointer_to(address + stretch.shift);
  return writing ? copy_pinned(mapped, piece.data, piece.size) : copy_pinned(piece.data, mapped, piece.size);
}

bool AddressSpace::copy_slowly(Direction direction, Region& region, uint64_t address, Piece piece, LocalBytes& local) {
  if (piece.data != nullptr) {
    const Copied copied = copy_piece(direction, region, address, piece);
    if (copied == (direction == Direction::kToOwner ? Copied::kSourceGone : Copied::kDestinationGone))
      local.note_gone();
    return copied == Copied::kAll;
  }
  std::array<std::byte, 4096> zeros{};
  for (size_t done = 0; direction == Direction::kToOwner && done < piece.size; done += zeros.size()) {
    if (copy_piece(direction, region, address + done, {zeros.data(), std::min(zeros.size(), piece.size - done)}) !=
        Copied::kAll)
      return false;
  }
  return true;
}

}  // namespace uroce::mem
