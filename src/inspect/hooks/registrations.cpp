#include "inspect/hooks/registrations.h"

#include <numeric>

#include "diag/explain.h"
#include "engine/announcer.h"
#include "inspect/hooks/buffers.h"

namespace uroce::inspect {
namespace {

using How = MemoryLoss::Kind;

constexpr uint64_t kLargestKept = 64 << 20;
// As far as one free can reach: the size of a heap of glibc's.
constexpr uint64_t kHeapBytes = 64 << 20;

mem::Range pages_touching(mem::Range range) {
  return {round_down(range.begin, page_size()), round_up(range.end, page_size())};
}

uint64_t last_page_of(mem::Range pages) { return pages.end - page_size(); }

// Of a page that was resident a moment ago.
bool is_gone(uint64_t page) {
  unsigned char resident = 0;
  return syscall(SYS_mincore, page, 1, &resident) != 0 ? errno == ENOMEM : (resident & 1) == 0;
}

// An allocator gives up the end of what it holds.
mem::Range gone_part_of(mem::Range pages) {
  uint64_t kept_until = pages.begin;
  uint64_t gone_from = last_page_of(pages);
  while (kept_until < gone_from) {
    const uint64_t middle = round_down(std::midpoint(kept_until, gone_from), page_size());
    is_gone(middle) ? gone_from = middle : kept_until = middle + page_size();
  }
  return {gone_from, pages.end};
}

std::optional<mem::Area> shared_area_at(uint64_t address) {
  const auto area = mem::AreaReader{}.at_or_after(address);
  if (!area || !area->shared || !area->range.contains(address)) return std::nullopt;
  return area->within({address, address + 1});
}

std::string_view what_became_of_it(How kind) {
  switch (kind) {
    case How::kUnmapped: return "unmapped";
    case How::kReplaced: return "replaced";
    case How::kFreed: return "unmapped or discarded";
    default: return "discarded";
  }
}

// The C library's own frames lie between a fork handler and the program.
std::string line_about_fork() {
  for (const diag::Frame& frame : diag::CallSite::here().frames()) {
    if (!frame.object.ends_with("/libc.so.6")) return "\n  forked at " + frame.description(frame.symbol);
  }
  return {};
}

}  // namespace

void Registrations::OldPages::keep(mem::Range range) noexcept {
  if (address_ != 0 || range.size() > kLargestKept) return;
  const uint64_t offset = range.begin % page_size();
  const long pages = syscall(SYS_mmap, 0L, offset + range.size(), long{PROT_READ | PROT_WRITE},
                             long{MAP_PRIVATE | MAP_ANONYMOUS}, -1L, 0L);
  if (pages == -1) return;
  address_ = pages + offset;
  size_ = offset + range.size();
  if (mem::copy_pinned(pointer_to(address_), pointer_to(range.begin), range.size()) != mem::Copied::kAll) drop();
}

void Registrations::OldPages::drop() noexcept {
  if (address_ != 0) syscall(SYS_munmap, round_down(std::exchange(address_, 0), page_size()), size_);
}

void Registrations::add(uint32_t key, mem::Range range, bool is_shared, const void* registered_from) {
  Region& region = regions_[key];
  std::tie(region.range, region.is_shared, region.registered_from) = std::tie(range, is_shared, registered_from);
  auto node = RangeIndex<Region*>::make(0, range, &region);
  const ScopedLock lock{lock_};
  region.serial = ++serial_;
  region.place = index_.insert(std::move(node));
}

void Registrations::remove(uint32_t key) {
  engine::clearance_of(self_, key).clear();
  const auto record = regions_.extract(key);
  if (!record) return;
  RangeIndex<Region*>::Node node;
  const ScopedLock lock{lock_};
  node = index_.extract(record.mapped().place);
  std::ranges::replace(freed_, &record.mapped(), nullptr);
  if (!record.mapped().loss.range.empty()) --stale_count_;
}

uint64_t Registrations::before_loss(const MemoryLoss& loss) noexcept {
  if (lock_.is_mine()) return 0;
  const ScopedLock lock{lock_};
  bool matters = false;
  index_.for_each_overlapping(0, loss.range, [&](Region* region) UROCE_LOCK_RULE(no_thread_safety_analysis) {
    if (!region->loss.range.empty() && loss.kind == How::kFreed) return;
    matters = true;
    if (region->loss.range.empty() && region->is_shared) region->shared_area = shared_area_at(region->range.begin);
    if (region->loss.range.empty() && !region->is_shared && loss.range.within(region->range) == region->range)
      region->old_pages.keep(region->range);
    if (loss.kind != How::kFreed) return;
    region->freed = pages_touching(region->range.within(loss.range));
    if (std::ranges::find(freed_, region) == freed_.end()) freed_[frees_++ % freed_.size()] = region;
  });
  for (const Region* region : std::span{freed_}.first(loss.kind == How::kFreed ? freed_.size() : 0)) {
    std::byte byte{};
    matters |= region != nullptr && mem::try_copy(&byte, pointer_to(last_page_of(region->freed)), 1);
  }
  return matters ? serial_ : 0;
}

// Another thread may have been given the same addresses by now, and registered them. Its region has a later serial.
void Registrations::after_loss(uint64_t serial, mem::Range expected, const MemoryLoss& loss) noexcept {
  const ScopedLock lock{lock_};
  if (loss.kind == How::kFreed) look_at_freed(loss);
  index_.for_each_overlapping(0, expected, [&](Region* region) UROCE_LOCK_RULE(no_thread_safety_analysis) {
    const bool outlives_it = loss.kind == How::kFreed || (loss.kind == How::kDiscarded && region->shared_area);
    if (region->serial <= serial && overlap(region->range, loss.range) && !outlives_it) make_stale(*region, loss);
    if (region->loss.range.empty()) region->old_pages.drop();
  });
}

// The buffer that was just freed may be gone, and so may the highest of those that were freed earlier near it.
void Registrations::look_at_freed(const MemoryLoss& loss) noexcept {
  std::array latest = freed_;
  std::ranges::sort(latest, std::greater{},
                    [](const Region* region) { return region != nullptr ? region->freed.end : 0; });
  const mem::Range near{loss.range.begin - std::min(loss.range.begin, kHeapBytes), loss.range.end + kHeapBytes};
  bool is_top_kept = false;
  for (Region* region : latest) {
    if (region == nullptr) break;
    const bool is_this = overlap(region->freed, loss.range);
    const bool trims_all = loss.range.empty();
    if (!is_this && !trims_all && (is_top_kept || !overlap(region->freed, near))) continue;
    if (is_gone(last_page_of(region->freed))) {
      make_stale(*region, {loss.kind, gone_part_of(region->freed), loss.call, loss.called_from});
    } else {
      is_top_kept = true;
    }
  }
}

// Of losses that do not touch, only the first is remembered.
void Registrations::make_stale(Region& region, const MemoryLoss& loss) noexcept {
  mem::Range& stale = region.loss.range;
  if (stale.empty()) {
    region.loss = loss;
    ++stale_count_;
    std::ranges::replace(freed_, &region, nullptr);
    for (auto& clearance : self_.header().clearances) clearance.clear();
  } else if (loss.range.begin <= stale.end && stale.begin <= loss.range.end) {
    stale = {std::min(stale.begin, loss.range.begin), std::max(stale.end, loss.range.end)};
  }
}

// The same part of the same file is the same pages.
bool Registrations::is_mapped_as_before(const Region& region) const {
  if (!region.shared_area || region.shared_area->file.inode == 0 || region.loss.kind == How::kRemoved) return false;
  const auto now = shared_area_at(region.range.begin);
  return now && now->file == region.shared_area->file && now->file_offset == region.shared_area->file_offset;
}

bool Registrations::check_use(uint32_t key, mem::Range range, const void* posted_from,
                              const std::function<std::string()>& request) {
  const auto found = has_stale() ? regions_.find(key) : regions_.end();
  if (found == regions_.end()) return false;
  Region& region = found->second;
  MemoryLoss loss{};
  {
    const ScopedLock lock{lock_};
    loss = region.loss;
    if (!overlap(loss.range, range) || is_mapped_as_before(region)) return false;
  }
  if (std::exchange(region.is_reported, true)) return true;
  if (region.old_pages.address() != 0 && loss.range.within(region.range) == region.range)
    keys_.redirect(key, region.old_pages.address());
  const mem::Range lost = loss.range.within(region.range);
  const std::string lines = line_about("registered at", region.registered_from) +
                            line_about(fmt::format("{} was called at", loss.call), loss.called_from);
  explain(diag::Origin::posted_from(posted_from),
          reject(rule::kStaleRegistration,
                 "{} bytes at {:#x} were {} by {} while they were registered with key {:#x}, so a card moves the old "
                 "pages' bytes{}",
                 lost.size(), lost.begin, what_became_of_it(loss.kind), loss.call, key, std::string_view{lines}),
          "{} uses a stale registration", std::string_view{request()});
  return true;
}

void Registrations::clear_for_peers(uint32_t region, const shm::Clearance& clearance) {
  const auto found = regions_.find(region);
  const ScopedLock lock{lock_};
  if (found == regions_.end() || found->second.loss.range.empty() || found->second.is_reported)
    engine::clearance_of(self_, clearance.key).write(clearance);
}

void Registrations::check_fork() {
  const auto is_unregistered = [&](mem::Range rest) {
    bool is_covered = rest.empty();
    const ScopedLock lock{lock_};
    index_.for_each_overlapping(0, rest, [&](const Region* other) { is_covered |= other->range.within(rest) == rest; });
    return !is_covered;
  };
  for (const auto& [key, region] : regions_) {
    const mem::Range pages = pages_touching(region.range);
    for (const mem::Range rest :
         {mem::Range{pages.begin, region.range.begin}, mem::Range{region.range.end, pages.end}}) {
      if (!is_unregistered(rest)) continue;
      const std::string line = line_about("registered at", region.registered_from) + line_about_fork();
      return explain(
          diag::Origin::nowhere(),
          reject(rule::kForkSharedPage,
                 "the region with lkey {:#x} shares its page with {} other bytes at {:#x}. Before Linux 5.12, "
                 "ibv_fork_init keeps that whole page from the child, which crashes if it touches them{}",
                 key, rest.size(), rest.begin, std::string_view{line}),
          "a registered page is shared with other data across a fork");
    }
  }
}

}  // namespace uroce::inspect
