#include "shm/heap.h"

#include <fcntl.h>

#include <cstring>

namespace uroce::shm {
namespace {

bool begins_chunk(uint64_t line) { return line >= SharedMemory::end_of(0) && std::has_single_bit(line); }

}  // namespace

Heap::Heap(SharedMemory& memory, uint64_t header_bytes) : memory_(memory) {
  const ScopedLock lock{lock_};
  add_gap(lines_for(header_bytes), SharedMemory::end_of(0) - lines_for(header_bytes));
}

Heap::Block Heap::allocate(uint64_t bytes) {
  const uint64_t lines = std::max<uint64_t>(lines_for(bytes), 1);
  Block block;
  {
    const ScopedLock lock{lock_};
    if (by_size_.lower_bound({lines, 0}) == by_size_.end()) add_chunk_for(lines);
    const auto [gap_lines, first] = *by_size_.lower_bound({lines, 0});
    if (gap_lines > lines) add_gap(first + lines, gap_lines - lines);
    remove_gap(gaps_.find(first));
    block.offset_ = static_cast<Offset>(first);
  }
  block.heap_ = this;
  block.lines_ = static_cast<uint32_t>(lines);
  block.data_ = memory_.at<std::byte>(block.offset_);
  zero(static_cast<uint32_t>(block.offset_), lines,
       true);  // Now, since a peer may have scribbled on it while it was free.
  return block;
}

void Heap::add_chunk_for(uint64_t lines) {
  for (size_t chunk = 1; chunk < SharedMemory::kChunks; ++chunk) {
    const uint64_t begin = SharedMemory::begin_of(chunk);
    if ((chunks_in_use_ >> chunk & 1) != 0 || SharedMemory::end_of(chunk) - begin < lines) continue;
    memory_.grow_to_hold(chunk);
    add_gap(begin, SharedMemory::end_of(chunk) - begin);
    chunks_in_use_ |= 1U << chunk;
    return;
  }
  throw std::system_error(ENOMEM, std::generic_category(), "uroce's own ceiling is 256 GiB of queues in a process");
}

// Whole pages go back to the kernel.
void Heap::zero(uint64_t first, uint64_t lines, bool partial_pages_too) const {
  const uint64_t begin = first * kCacheLine;
  const uint64_t end = begin + lines * kCacheLine;
  uint64_t hole_begin = round_up(begin, page_size());
  uint64_t hole_end = round_down(end, page_size());
  if (hole_begin >= hole_end || syscall(SYS_fallocate, memory_.file().get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                        hole_begin, hole_end - hole_begin) != 0)
    hole_begin = hole_end = end;
  if (!partial_pages_too) return;
  auto* data = memory_.at<std::byte>(static_cast<Offset>(first));
  std::memset(data, 0, hole_begin - begin);
  std::memset(data + (hole_end - begin), 0, end - hole_end);
}

void Heap::release(uint64_t first, uint64_t lines) {
  if (!keeps_contents_) zero(first, lines, false);
  const ScopedLock lock{lock_};
  if (const auto after = gaps_.find(first + lines); after != gaps_.end() && !begins_chunk(first + lines)) {
    lines += after->second;
    remove_gap(after);
  }
  if (auto before = gaps_.lower_bound(first); before != gaps_.begin() && !begins_chunk(first)) {
    --before;
    if (before->first + before->second == first) {
      first = before->first;
      lines += before->second;
      remove_gap(before);
    }
  }
  add_gap(first, lines);
}

void Heap::add_gap(uint64_t first, uint64_t lines) {
  gaps_.emplace(first, lines);
  by_size_.emplace(lines, first);
}

void Heap::remove_gap(Gaps::iterator gap) {
  by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace uroce::shm
