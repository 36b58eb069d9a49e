// How a peer asks an object's owner to look at it: a bit per object, so no request is ever lost or waited for.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace uroce::engine {

enum class Subject : uint8_t { kQp, kCq, kSrq, kEpoch };

// An object's side in its own process.
class EventHandler {
 public:
  virtual void handle_events() = 0;

 protected:
  ~EventHandler() = default;
};

class PendingEvents {
 public:
  void raise(Subject subject, uint16_t index) {
    const uint32_t bit = static_cast<uint32_t>(subject) << 16 | index;
    bits_[bit / 64].fetch_or(uint64_t{1} << bit % 64);
    summary_[bit / 4096].fetch_or(uint64_t{1} << bit / 64 % 64);
  }

  template <class Callback>
  void take_all(Callback visit) {
    for (uint32_t group = 0; group < summary_.size(); ++group) {
      take_bits(summary_[group], group, [&](uint32_t word) {
        take_bits(bits_[word], word,
                  [&](uint32_t bit) { visit(static_cast<Subject>(bit >> 16), static_cast<uint16_t>(bit)); });
      });
    }
  }

 private:
  template <class Callback>
  static void take_bits(std::atomic<uint64_t>& word, uint32_t word_index, Callback visit) {
    if (word.load() == 0) return;
    for (uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) visit(word_index * 64 + std::countr_zero(bits));
  }

  std::array<std::atomic<uint64_t>, 64> summary_;
  std::array<std::atomic<uint64_t>, 4096> bits_;
};

}  // namespace uroce::engine
