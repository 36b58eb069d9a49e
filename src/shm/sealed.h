// A record in shared memory with a checksum. Readers work from a private copy, so garbage is never acted on; while
// the seal is unchanged, so is the record, and one load tells that.
#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <type_traits>

#include "base/checksum.h"
#include "base/memory_checkers.h"

namespace uroce::shm {

enum class Seal : uint64_t { kNone = 0 };

enum class Reading : uint8_t {
  kSound,
  kEmpty,
  kWithdrawn,  // The record is whole, but no longer in force.
  kChanging,   // Its writer is at work, or was stopped at it.
  kGarbage,
};

template <class T>
class Sealed {
 public:
  // One writer at a time.
  Seal write(const T& record, bool in_force = true) noexcept {
    Words words{};
    std::memcpy(words.data(), &record, sizeof record);
    checkers::mark_defined(words.data(), sizeof words);  // Or valgrind follows the padding into the checksum.
    seal_.exchange(kChanging);
    for (size_t index = 0; index < words.size(); ++index) words_[index].store(words[index], std::memory_order_release);
    const uint64_t seal = in_force ? seal_of(words) : ~seal_of(words);
    seal_.exchange(seal);
    return static_cast<Seal>(seal);
  }
  void clear() noexcept { seal_ = 0; }
  // Any process may. False if the record has changed.
  bool withdraw(Seal seal) noexcept {
    auto expected = static_cast<uint64_t>(seal);
    return seal_.compare_exchange_strong(expected, ~expected);
  }

  bool has(Seal seal) const noexcept { return seal_.load() == static_cast<uint64_t>(seal); }

  // Fills in `record` if it is sound or withdrawn, and `seal` only if it is sound.
  Reading read(T& record, Seal& seal) const noexcept {
    const uint64_t found = seal_.load();
    if (found == 0) return Reading::kEmpty;
    Words words;
    for (size_t index = 0; index < words.size(); ++index) words[index] = words_[index].load(std::memory_order_acquire);
    const uint64_t due = seal_of(words);
    if (found != due && found != ~due)
      return found == kChanging || seal_.load() != found ? Reading::kChanging : Reading::kGarbage;
    std::memcpy(static_cast<void*>(&record), words.data(), sizeof record);
    if (found != due) return Reading::kWithdrawn;
    seal = static_cast<Seal>(found);
    return Reading::kSound;
  }
  Reading read(T& record) const noexcept {
    Seal unwanted{};
    return read(record, unwanted);
  }

 private:
  static_assert(std::is_trivially_copyable_v<T>);
  using Words = std::array<uint64_t, (sizeof(T) + sizeof(uint64_t) - 1) / sizeof(uint64_t)>;

  // The low two bits of a seal are 01 or, withdrawn, 10.
  static constexpr uint64_t kChanging = 0x6368'616e'6769'6e67;
  static uint64_t seal_of(const Words& words) { return Checksum{}.add_all(words).wide() >> 2 << 2 | 1; }

  std::atomic<uint64_t> seal_;
  std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>> words_;
};

}  // namespace uroce::shm
