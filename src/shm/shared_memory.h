// The memory that one process shares with its peers, as any of them maps it. It grows in chunks that double in size,
// and each is mapped when it is first needed. Peers can write anything there, so an Offset is checked at every use.
#pragma once

#include <array>
#include <atomic>
#include <bit>

#include "base/spinlock.h"
#include "base/system.h"

namespace uroce::shm {

// In cache lines from the start.
enum class Offset : uint32_t { kNone = 0 };
constexpr Offset operator+(Offset offset, uint64_t lines) {
  return static_cast<Offset>(static_cast<uint32_t>(offset) + lines);
}
constexpr uint64_t lines_for(uint64_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine; }

// How peers know the file among its owner's descriptors.
inline constexpr const char* kSharedMemoryName = "uroce-queues";

class SharedMemory : Immovable {
 public:
  static constexpr int kFirstChunkOrder = 14;
  static constexpr uint64_t kFirstChunkBytes = kCacheLine << kFirstChunkOrder;
  static constexpr size_t kChunks = 33 - kFirstChunkOrder;

  // It cannot shrink, so no access to it ever faults.
  static Fd create_file();
  // Throws unless it is such a file.
  explicit SharedMemory(Fd file);

  const Fd& file() const { return file_; }
  std::byte* start() const { return chunks_[0].load(std::memory_order_relaxed); }

  // Null for kNone, and unless all of it lies in one chunk that exists.
  template <class T>
  T* at(Offset offset, uint64_t bytes = sizeof(T)) noexcept {
    const auto line = static_cast<uint32_t>(offset);
    const auto chunk =
        static_cast<size_t>(std::bit_width(line | static_cast<uint32_t>(end_of(0) - 1)) - kFirstChunkOrder);
    const Reach& reach = reaches_[chunk];
    const uint64_t end = line + lines_for(bytes);
    if (end > reach.end.load(std::memory_order_acquire) || line == 0) [[unlikely]] {
      if (line == 0 || end > end_of(chunk) || map(chunk) == nullptr) return nullptr;
    }
    return reinterpret_cast<T*>(pointer_to(reach.origin.load(std::memory_order_relaxed) + uint64_t{line} * kCacheLine));
  }

  // Why at() gave null for an offset that may be sound: an errno, or 0.
  int mapping_error() const { return mapping_error_; }

  // By the owner. Throws if the chunk cannot be had.
  void grow_to_hold(size_t chunk);

  // In lines.
  static constexpr uint64_t end_of(size_t chunk) { return uint64_t{1} << (kFirstChunkOrder + chunk); }
  static constexpr uint64_t begin_of(size_t chunk) { return chunk == 0 ? 0 : end_of(chunk - 1); }

 private:
  struct Reach {
    std::atomic<uint64_t> origin;  // Where line 0 would be, if the chunk's mapping went back that far.
    std::atomic<uint64_t> end;     // 0 until it is mapped.
  };

  [[gnu::cold, gnu::noinline]] std::byte* map(size_t chunk) noexcept;
  std::byte* map_or_throw(size_t chunk);

  std::array<Reach, kChunks> reaches_{};
  std::array<std::atomic<std::byte*>, kChunks> chunks_{};
  Fd file_;
  std::array<Mapping, kChunks> mappings_;  // Each is set by the thread that won the race for its chunk.
  std::atomic<int> mapping_error_ = 0;
};

}  // namespace uroce::shm
