// The layout of the memory that a process shares with its peers. All zeros is a valid, empty state.
// Pointers in it mean something only to the owner; peers follow Offsets.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>

#include "base/clock.h"
#include "base/ids.h"
#include "base/system.h"
#include "diag/report_memory.h"
#include "engine/opcodes.h"
#include "engine/pending_events.h"
#include "engine/route.h"
#include "mem/span.h"
#include "profile/profile.h"
#include "shm/lifeline.h"

namespace uroce::engine {

inline constexpr uint64_t kSegmentBytes = uint64_t{1} << 32;
inline constexpr size_t kTableSize = 1 << 16;
inline constexpr size_t kKeyTableSize = 1 << 21;

// A process's QPs are dealt among this many locks, so that its threads rarely meet.
inline constexpr size_t kShards = 8;
enum class Shard : uint8_t {};

enum class Offset : uint32_t { kNone = 0 };

// An atomic on the copied tier, which only the memory's owner can carry out.
struct Errand {
  enum class State : uint8_t { kIdle, kRequested, kDone, kRefused, kAbandoned };

  std::atomic<State> state;
  uint8_t opcode;
  QueueNumber qpn;
  PdId pd;
  uint32_t rkey;
  uint64_t address, operand, swap, result;
};

// One shard of one initiator. `passes` is odd while that shard is touching this process's memory or queues.
struct alignas(kCacheLine) ReaderEpoch {
  std::atomic<uint32_t> passes;
  uint32_t oldest_pocket;  // These two count lines of its PocketRing.
  uint32_t next_pocket;
  Errand errand;
};

// See pockets.h.
struct PocketRing {
  static constexpr uint32_t kLines = 1024;
  static constexpr uint32_t kLongestMessage = 16 << 10;

  // A pocket never wraps: one that begins near the end runs on into the slack.
  alignas(kCacheLine) std::array<std::byte, (kLines + 1) * kCacheLine + kLongestMessage> bytes;
};

enum class KeyKind : uint8_t { kFree, kRegion, kNullRegion, kWindow1, kWindow2 };

// Nothing but `key` and `windows` changes while `key` is set.
struct alignas(kCacheLine) Mkey {
  std::atomic<uint32_t> key;  // 0 while the entry grants nothing.
  PdId pd;
  uint32_t access;
  QueueNumber only_qp;  // Of a type 2 window; else 0.
  uint64_t iova;
  uint64_t length;
  uint64_t address;  // Once the entry is free: since when.
  Offset spans;
  uint32_t span_count;
  uint32_t issued;  // The key last handed out, valid or not.
  uint32_t region;  // The index of the entry that a window is bound to; else 0.
  std::atomic<uint32_t> windows;
  KeyKind kind;
  std::atomic<bool> pocketed;  // Whether a message for this region has ever travelled in a Pocket.
};

class ReceiveQueue;

// Receives form a chain. A sender claims the first with one compare-and-swap that names it.
struct ReceiveList {
  alignas(kCacheLine) std::atomic<uint64_t> head;  // Position << 32 | Offset.
  std::atomic<uint32_t> limit;                     // An SRQ's, while armed.
  alignas(kCacheLine) std::atomic<uint32_t> posted;
  ReceiveQueue* queue;
};

// Where a QP's incoming messages go.
struct Inbox {
  Offset list;  // None for a QP that receives nothing.
  PdId pd;
  uint16_t cq;
  uint16_t srq;
};

// What a QP has taken from its peers, counted by whoever runs the responder.
struct Inflow {
  std::atomic<uint64_t> messages;
  std::atomic<uint64_t> segments;
  std::atomic<uint64_t> bytes;
  std::atomic<uint64_t> bytes_served;

  // `packets` are those that carried data. A connected QP has one requester, so it needs no atomic addition.
  void count_alone(const OpcodeInfo& info, uint32_t length, uint32_t packets, bool ends_message) {
    const auto add = [](std::atomic<uint64_t>& counter, uint64_t amount) {
      counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
    };
    add(messages, ends_message ? 1 : 0);
    add(segments, info.carries_data() ? packets : (ends_message ? 1 : 0));
    if (info.carries_data() || info.fetches()) add(info.fetches() ? bytes_served : bytes, length);
  }
};

// See failure.h.
struct Failure {
  enum class State : uint8_t { kNone, kWriting, kUnexplained, kExplained };
  std::atomic<State> state;
  uint16_t rule;
  diag::StoredText<380> reason;
};

struct QpContext {
  alignas(kCacheLine) std::atomic<ibv_qp_state> state;
  ibv_qp_type type;
  QueueNumber qpn;  // 0 while there is no such QP.
  PdId pd;
  Inbox inbox;
  Pkey pkey;
  std::atomic<bool> unplugged;  // Its port is down by a fault.
  Route route;
  XrcdId xrcd;
  ibv_qp_attr attr;
  std::atomic<Instant> revised;  // Stored after each change to the attributes above.
  uint32_t order;                // Of its creation in its process, from 1.
  // For faults of receives, by the poller.
  bool receive_failed;
  uint64_t receives_polled;

  alignas(kCacheLine) Psn expected_psn;
  std::atomic<bool> established;
  std::atomic<bool> wire_requested;  // Of a UD QP, by a sender on this host.
  std::atomic<bool> on_wire;         // Its process takes packets for it.
  std::atomic<uint32_t> events;      // A bit for each ibv_event_type that the owner has yet to raise.
  std::atomic<uint32_t> handles;     // Of an XRC receive QP, in all processes.
  EventHandler* handler;
  Inflow inflow;
  ReceiveList receives;
};

struct SrqContext {
  alignas(kCacheLine) std::atomic<XrcdId> xrcd;  // Set while an XRC SRQ takes messages.
  Inbox inbox;
  std::atomic<bool> limit_reached;
  EventHandler* handler;
  ReceiveList receives;
};

class CompletionListener {
 public:
  virtual void raise_events() noexcept = 0;

 protected:
  ~CompletionListener() = default;
};

// A ring of words, each published by one compare-and-swap: lap << 32 | the Offset of a finished queue entry.
struct CqContext {
  enum class Armed : uint8_t { kNo, kForSolicited, kForAny };
  enum class LongPockets : uint8_t { kNone, kNoneSinceLastLook, kSome };
  alignas(kCacheLine) Offset ring;
  uint32_t ring_order;
  uint32_t capacity;
  bool timestamps;
  std::atomic<bool> overflowed;
  std::atomic<Armed> armed;
  std::atomic<LongPockets> long_pockets;
  std::atomic<uint32_t> events;
  std::atomic<uint32_t> moderation;  // Completions per event, if more than 1.
  std::atomic<uint32_t> held_back;   // Those that have come towards the next event.
  EventHandler* handler;
  CompletionListener* listener;

  alignas(kCacheLine) std::atomic<uint64_t> tail_hint;
  std::atomic<uint64_t> room_until;  // Spares producers a look at the consumer's line.
  alignas(kCacheLine) std::atomic<uint64_t> consumed;
  std::atomic<bool> spinning;  // The program has polled several times in vain since it last found anything.
};

struct MulticastGroup {
  proto::Gid gid;
  std::array<std::atomic<QueueNumber>, kMulticastAttachCeiling> members;
};

struct PortCounters {
  std::atomic<uint32_t> bad_pkeys;
  std::atomic<uint32_t> bad_qkeys;
  std::atomic<uint32_t> times_down;
  std::atomic<bool> unplugged;
};

struct SharedMemory {
  alignas(kCacheLine) shm::Lifeline lifeline;
  std::atomic<bool> paused;  // Initiators come back later.
  std::atomic<uint32_t> groups_in_use;
  pid_t pid;
  bool wants_wire;  // Even from this host.
  alignas(kCacheLine) PendingEvents pending_events;
  mem::FileTable files;
  std::array<std::array<ReaderEpoch, kShards>, kPeerIdCount> epochs;
  std::array<std::array<PortCounters, 256>, kMaxDevices> ports;
  std::array<MulticastGroup, kMulticastGroupCeiling * kMaxDevices> groups;
  std::array<QpContext, kTableSize> qps;
  std::array<Failure, kTableSize> failures;
  std::array<SrqContext, kTableSize> srqs;
  std::array<CqContext, kTableSize> cqs;
  std::array<Mkey, kKeyTableSize> keys;
  std::array<std::array<PocketRing, kShards>, kPeerIdCount> pockets;
  // The heap of queues follows.

  template <class T>
  T* at(Offset offset) {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(this) + static_cast<uint32_t>(offset));
  }
  Offset offset_of(const void* inside) const { return static_cast<Offset>(address_of(inside) - address_of(this)); }
};
static_assert(sizeof(Mkey) == kCacheLine && sizeof(ReaderEpoch) == kCacheLine);

constexpr bool can_receive(ibv_qp_state state) { return state >= IBV_QPS_RTR && state <= IBV_QPS_SQE; }

}  // namespace uroce::engine
