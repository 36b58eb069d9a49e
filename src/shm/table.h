// Entries of shared memory that peers find from a 28-bit id. A page of entries is made when one is first used, and
// stays, so a peer may keep an entry's address.
#pragma once

#include <unordered_map>

#include "shm/heap.h"

namespace uroce::shm {

template <class Entry>
struct Table {
  static constexpr uint32_t kPageEntries = 256;
  using Directory = std::array<std::atomic<Offset>, 4096>;

  // Null if no entry of its page was ever used.
  Entry* find(SharedMemory& memory, uint32_t id) const noexcept {
    const auto* directory = memory.at<Directory>(directories[id >> 20 & 0xff].load(std::memory_order_acquire));
    if (directory == nullptr) return nullptr;
    auto* page =
        memory.at<Entry>((*directory)[id >> 8 & 0xfff].load(std::memory_order_acquire), kPageEntries * sizeof(Entry));
    return page == nullptr ? nullptr : &page[id % kPageEntries];
  }

  std::array<std::atomic<Offset>, 256> directories;
};

// The owner's side, which trusts nothing in the table. One thread at a time.
template <class Entry>
class TableOwner : Immovable {
 public:
  TableOwner(Table<Entry>& table, Heap& heap) : table_(table), heap_(heap) {}

  Entry& entry(uint32_t id) {
    const Heap::Block& directory = block(directories_, id >> 20, sizeof(Directory));
    const Heap::Block& page = block(pages_, id >> 8, kPageEntries * sizeof(Entry));
    link((*directory.as<Directory>())[id >> 8 & 0xfff], page.offset());
    link(table_.directories[id >> 20 & 0xff], directory.offset());
    return page.as<Entry>()[id % kPageEntries];
  }
  // After entry(id).
  Offset offset_of(uint32_t id) const {
    static_assert(sizeof(Entry) % kCacheLine == 0);
    return pages_.at(id >> 8).offset() + id % kPageEntries * lines_for(sizeof(Entry));
  }

 private:
  using Directory = typename Table<Entry>::Directory;
  using Blocks = std::unordered_map<uint32_t, Heap::Block>;
  static constexpr uint32_t kPageEntries = Table<Entry>::kPageEntries;

  const Heap::Block& block(Blocks& blocks, uint32_t number, uint64_t bytes) {
    const auto found = blocks.find(number);
    return found != blocks.end() ? found->second : blocks.emplace(number, heap_.allocate(bytes)).first->second;
  }
  // A store that changes nothing would still take the line from every peer.
  static void link(std::atomic<Offset>& place, Offset offset) {
    if (place.load(std::memory_order_relaxed) != offset) place.store(offset, std::memory_order_release);
  }

  Table<Entry>& table_;
  Heap& heap_;
  Blocks directories_;
  Blocks pages_;
};

}  // namespace uroce::shm
