#include "engine/heap.h"

#include <cstring>

#include "mem/areas.h"

namespace uroce::engine {

Heap::Heap(SharedMemory& shared) : shared_(shared) { add_gap(sizeof shared, kSegmentBytes - sizeof shared); }

Heap::Block Heap::allocate(uint64_t size) {
  size = round_up(std::max<uint64_t>(size, 1), kCacheLine);
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) {
    throw std::system_error(ENOMEM, std::generic_category(), "uroce's own ceiling is 4 GiB of queues in a process");
  }
  const auto [gap_size, offset] = *fit;
  remove_gap(gaps_.find(offset));
  if (gap_size > size) add_gap(offset + size, gap_size - size);
  return {shared_.at<std::byte>(static_cast<Offset>(offset)), {this, size}};
}

void Heap::release(std::byte* data, uint64_t size) {
  const uint64_t begin = address_of(data);
  const mem::Range pages{round_up(begin, page_size()), round_down(begin + size, page_size())};
  if (!pages.empty() && madvise(pointer_to(pages.begin), pages.size(), MADV_REMOVE) == 0) {
    std::memset(data, 0, pages.begin - begin);
    std::memset(pointer_to(pages.end), 0, begin + size - pages.end);
  } else {
    std::memset(data, 0, size);
  }

  auto offset = static_cast<uint64_t>(shared_.offset_of(data));
  if (const auto after = gaps_.find(offset + size); after != gaps_.end()) {
    size += after->second;
    remove_gap(after);
  }
  if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
    --before;
    if (before->first + before->second == offset) {
      offset = before->first;
      size += before->second;
      remove_gap(before);
    }
  }
  add_gap(offset, size);
}

void Heap::add_gap(uint64_t offset, uint64_t size) {
  gaps_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

void Heap::remove_gap(Gaps::iterator gap) {
  by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace uroce::engine
