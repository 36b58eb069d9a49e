#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/system.h"

namespace uroce {

// Finds an object from a 28-bit id with no lock. It grows as ids are used, and changes need one writer at a time.
template <class Id, class T>
class IdTable : Immovable {
 public:
  ~IdTable() {
    for (Directory* directory : root_) {
      if (directory == nullptr) continue;
      for (const Page* page : *directory) delete page;
      delete directory;
    }
  }

  T* find(Id id) const noexcept {
    const auto bits = static_cast<uint32_t>(id);
    const Directory* directory = root_[bits >> 20 & 0xff].load(std::memory_order_acquire);
    const Page* page = directory == nullptr ? nullptr : (*directory)[bits >> 8 & 0xfff].load(std::memory_order_acquire);
    return page == nullptr ? nullptr : (*page)[bits & 0xff].load(std::memory_order_acquire);
  }

  void set(Id id, T* object) {
    const auto bits = static_cast<uint32_t>(id);
    std::atomic<Directory*>& directory = root_[bits >> 20 & 0xff];
    if (directory == nullptr) directory = new Directory{};
    std::atomic<Page*>& page = (*directory)[bits >> 8 & 0xfff];
    if (page == nullptr) page = new Page{};
    (*page)[bits & 0xff] = object;
  }

  // `visit` may add and remove objects.
  template <class Callback>
  void for_each(Callback visit) const {
    for (const Directory* directory : root_) {
      for (size_t index = 0; directory != nullptr && index < directory->size(); ++index) {
        const Page* page = (*directory)[index];
        for (size_t place = 0; page != nullptr && place < page->size(); ++place) {
          if (T* object = (*page)[place]) visit(*object);
        }
      }
    }
  }

 private:
  using Page = std::array<std::atomic<T*>, 256>;
  using Directory = std::array<std::atomic<Page*>, 4096>;

  std::array<std::atomic<Directory*>, 256> root_{};
};

}  // namespace uroce
