// The outstanding requests of a process's send queues. Under --strict it finds those that race with each other, with
// the program or with their target. Needs the audit's lock.
#pragma once

#include <deque>
#include <vector>

#include "engine/send_queue.h"
#include "inspect/hooks/buffers.h"
#include "inspect/hooks/range_index.h"

namespace uroce::inspect {

// The bytes that a one-sided request names.
struct RemoteBytes {
  uint64_t space;  // The same for the same memory: its process's id, or on the wire a digest of its host and key.
  mem::Range range;
  bool has_relaxed_ordering;
  std::optional<uint32_t> digest;  // Of their start, where this process can read it.
};

class Sends {
  enum class Use : uint8_t { kSource, kSink, kRemoteRead, kRemoteWrite, kAtomic };

 public:
  struct Queue;
  struct Send;

 private:
  struct Access {
    Send* send;
    Use use;
    mem::Range range;

    bool writes() const { return use != Use::kSource && use != Use::kRemoteRead; }
    bool is_remote() const { return use >= Use::kRemoteRead; }
  };

 public:
  struct Send {
    Queue* queue;
    uint32_t position;
    uint64_t wr_id;
    const engine::OpcodeInfo* info;
    uint32_t rkey;
    bool is_signalled;
    const void* posted_from;
    std::vector<Buffer> buffers;
    std::optional<RemoteBytes> remote;

    std::vector<Buffer> copied_to{};  // By a MEMCPY.
    uint32_t posted_at = position;    // It may finish at another.
    uint64_t ordinal = 0;
    uint64_t news_before = 0;
    bool is_held = true;               // The transport has not seen it, so nothing can depend on its effects.
    bool is_watched = true;            // No other request may rightly change its buffers.
    std::optional<uint32_t> digest{};  // Of its buffers, while they should not change.
    std::vector<RangeIndex<Access>::Place> places{};

    std::string name() const;
  };
  struct Queue {
    const engine::QpContext& qp;
    const engine::SendQueue& sends;
    std::deque<Send> outstanding{};
    uint64_t posts = 0;
    uint64_t last_fenced = 0;  // An ordinal.
    uint64_t receives_polled = 0;

    Send* at(uint32_t position) {
      const uint32_t index = outstanding.empty() ? 0 : position - outstanding.front().position;
      return index < outstanding.size() ? &outstanding[index] : nullptr;
    }
    // That request trades places with the one at `position`.
    void move(uint32_t posted_at, uint32_t position);
  };

  explicit Sends(const engine::Process& self) : own_space_(static_cast<uint64_t>(self.id())) {}

  // In the order of a request's life. It is the newest of its queue at the first.
  void on_post(Send& send, const engine::SendWqe& entry);
  // `remote_digest` is as it would be in RemoteBytes now.
  static void on_release(Send& send, std::optional<uint32_t> remote_digest);
  static void on_fetched(Send& send);
  static void on_polled(Send& send);
  void forget(Send& send);

  bool is_in_use(mem::Range range) const;

 private:
  void add(Send& send, uint64_t space, Use use, mem::Range range, bool& is_alone);
  static void compare(const Access& earlier, const Access& later);
  static void check_fence(const Access& earlier, const Access& later);
  static void check_order(const Access& earlier, const Access& later);
  static void check_invalidation(const Send& send, const engine::SendWqe& entry);
  void check_relaxed_flag(const Send& send);

  uint64_t own_space_;
  RangeIndex<Access> reads_;
  RangeIndex<Access> writes_;
  bool has_noted_relaxed_flag_ = false;
};

}  // namespace uroce::inspect
