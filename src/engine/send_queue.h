// Work requests from their post until their completion, or a later one, is polled.
#pragma once

#include <bit>

#include "diag/counters.h"
#include "engine/completion_queue.h"
#include "engine/key_table.h"
#include "engine/opcodes.h"
#include "proto/timers.h"

namespace uroce::engine {

class SendQueue;

// The flags of a request. Those above the program's are ours.
inline constexpr uint16_t kProgramsFlags = 0x1f;
inline constexpr uint16_t kObserved = 0x20;       // The queue's observer hears when it is finished.
inline constexpr uint16_t kOvertakable = 0x40;    // By --chaos.
inline constexpr uint16_t kRefusedByPeer = 0x80;  // Its status is decided, and the responder is to fail too.
inline constexpr uint16_t kFromRing = 0x100;      // Of ConnectX. Its wr_id is its place there.
inline constexpr uint16_t kRawWqe = 0x200;        // The program gave a call the same bytes.
// Such an entry may mix inline bytes with others. An SGE with this lkey is at that offset of the WQE's inline_data().
inline constexpr uint32_t kInlineKey = 0xff;

// Its SGEs, or its inline data, follow it. Where the QP has many peers, its Datagram precedes it.
struct SendWqe : Cqe {
  struct Remote {
    uint64_t address;
    uint64_t operand;  // Compared, added or written.
    uint64_t swap;
    uint32_t rkey;
    QueueNumber srq;  // Of XRC.
  };
  struct alignas(uint64_t) Datagram {
    Route route;
    QueueNumber qpn;
    uint32_t qkey;
    AhNumber ah;      // On EFA.
    uint16_t stream;  // These two are of DC.
    uint64_t dc_key;
  };

  SendQueue* queue;
  union {
    const void* posted_from;  // Until it is finished.
    uint64_t timestamp;
  };
  uint32_t length;
  uint32_t immediate;  // Or the key to invalidate.
  uint16_t flags;
  uint8_t opcode;
  uint8_t sge_count;
  uint8_t status;
  union {
    Remote remote;
    Binding binding;
    KeyChange key_change;  // Its parts are the inline data.
  };

  const OpcodeInfo& info() const { return kOpcodes[opcode]; }
  bool has(ibv_send_flags flag) const { return (flags & flag) != 0; }
  Datagram& datagram() { return reinterpret_cast<Datagram*>(this)[-1]; }
  const Datagram& datagram() const { return reinterpret_cast<const Datagram*>(this)[-1]; }
  std::byte* inline_data() { return reinterpret_cast<std::byte*>(this + 1); }
  ibv_sge* sges() { return reinterpret_cast<ibv_sge*>(this + 1); }
};

struct Addressee {
  const Route& route;
  QueueNumber qpn;
};
inline Addressee addressee_of(const QpContext& qp, const SendWqe& entry) {
  if (has_many_peers(qp.type)) return {entry.datagram().route, entry.datagram().qpn};
  return {qp.route, QueueNumber{qp.attr.dest_qp_num}};
}

class SendObserver {
 public:
  // True if it keeps the completion, which it then gives to SendQueue::report in its turn.
  virtual bool on_finished(SendWqe& entry, uint32_t position, bool has_completion) noexcept = 0;
  // The request that was posted at one position is about to finish at another.
  virtual void on_moved(uint32_t posted_at, uint32_t position) noexcept = 0;

 protected:
  ~SendObserver() = default;
};

// Needs its QP's shard lock, but for release_through and released.
class SendQueue : Immovable {
 public:
  SendQueue(Process& self, const QpContext& qp, CompletionQueue& cq, const ibv_qp_cap& cap, diag::Counters& counters);

  const QpContext& qp() const { return qp_; }
  uint32_t depth() const { return depth_; }
  uint32_t occupied() const { return posted_ - released_.load(std::memory_order_acquire); }
  // Positions: of the next request, of the first that is not finished, and of the first whose slot is taken.
  uint32_t posted() const { return posted_; }
  uint32_t finished() const { return finished_; }
  uint32_t released() const { return released_.load(std::memory_order_acquire); }
  uint32_t unfinished() const { return seen_ - finished_ - hidden_; }
  uint32_t unpolled() const { return signalled_ - polled_.load(std::memory_order_relaxed); }

  // Full, with no completion to come that would free a slot.
  bool is_jammed() const { return finished_ - released_.load(std::memory_order_relaxed) == depth_ && unpolled() == 0; }
  // The program may be asleep until a request completes.
  bool is_awaited() const { return cq_.is_armed(); }
  diag::Counters& counters() { return counters_; }
  [[gnu::cold, gnu::noinline]] void count_not_ready(uint64_t waits) noexcept;
  [[gnu::cold, gnu::noinline]] void count_resent(uint64_t packets) noexcept;

  // The caller fills in entries past the end, then commits them.
  SendWqe& past_end(uint32_t ahead) { return at(posted_ + ahead); }
  void commit(uint32_t count) { seen_ = posted_ += count; }
  // In two steps, between which an entry has its slot and the transport does not know of it.
  void commit_unseen() { ++posted_; }
  void reveal_next() { ++seen_; }

  // The transport is not to count this many of the last requests yet.
  void hide(uint32_t count) { hidden_ = count; }
  uint32_t hidden() const { return hidden_; }
  // Makes room for so many bytes behind each entry. `ahead` have been filled in past the end.
  void widen(size_t bytes, uint32_t ahead);

  SendWqe& behind_front(uint32_t places) { return at(finished_ + places); }
  SendWqe& front() { return at(finished_); }
  void finish_front(ibv_wc_status status, uint8_t vendor_error = 0) noexcept {
    SendWqe& entry = front();
    entry.vendor_error = vendor_error;
    if (status == IBV_WC_SUCCESS) [[likely]]
      count(entry.info(), entry.length);
    finish(entry, status, entry.has(IBV_SEND_SIGNALED));
  }

  // For a transport that finishes requests in any order. It keeps copies of those that it passes over, so that their
  // slots are free, and puts each request at the front when that is finished.
  uint32_t slot_bytes() const { return stride_; }
  SendWqe& copy_to(std::byte* slot, const SendWqe& entry) const {
    std::memcpy(slot, reinterpret_cast<const std::byte*>(&entry) - lead_, stride_);
    return *reinterpret_cast<SendWqe*>(slot + lead_);
  }
  void move_to_front(const SendWqe& entry, uint32_t posted_at) noexcept;

  void set_observer(SendObserver* observer) { observer_ = observer; }
  void report(SendWqe& entry) noexcept { cq_.add_send(entry); }

  // By the poller. As on ConnectX, nothing else frees a slot.
  void release_through(uint32_t position) {
    polled_.store(polled_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    released_.store(position + 1, std::memory_order_release);
  }

  // A program that writes a ring keeps its own count of the room there, and need not ask for completions.
  void release_unsignalled() {
    if (unpolled() == 0) released_ = finished_;
  }
  // No CQ may point here.
  void reset() { released_ = polled_ = posted_ = seen_ = hidden_ = finished_ = signalled_ = 0; }

 private:
  struct alignas(kCacheLine) Line {};

  void count(const OpcodeInfo& info, uint32_t length) {
    using enum diag::Counter;
    if (info.is_local()) [[unlikely]]
      return;
    counters_.add(kMessagesSent);
    if (info.carries_data()) [[likely]] {
      counters_.add(kBytesSent, length);
      if (length > proto::mtu_bytes(IBV_MTU_256))
        counters_.add(kFurtherPacketsOfMessages, proto::packets_for(length, qp_.attr.path_mtu) - 1);
    } else if (info.fetches()) {
      counters_.add(kBytesFetched, length);
    }
  }

  void finish(SendWqe& entry, ibv_wc_status status, bool signalled) noexcept {
    const uint32_t position = finished_++;
    const bool is_observed = (entry.flags & kObserved) != 0;
    if (status == IBV_WC_SUCCESS && !signalled) {
      if (is_observed) [[unlikely]]
        observer_->on_finished(entry, position, false);
      if (is_jammed()) [[unlikely]]
        self_.signal(qp_.id);
      return;
    }
    entry.queue = this;
    entry.position = position;
    entry.status = status;
    ++signalled_;
    if (status == IBV_WC_WR_FLUSH_ERR) [[unlikely]]
      explain_flush();
    if (!is_observed || !observer_->on_finished(entry, position, true)) [[likely]]
      report(entry);
  }

  [[gnu::cold, gnu::noinline]] void explain_flush() const noexcept;

  SendWqe& at(uint32_t position) { return *reinterpret_cast<SendWqe*>(first_ + size_t{position & mask_} * stride_); }

  uint32_t depth_;
  uint32_t mask_;
  uint32_t lead_;
  uint32_t stride_;
  uint32_t posted_ = 0;
  uint32_t seen_ = 0;
  uint32_t hidden_ = 0;
  uint32_t finished_ = 0;
  uint32_t signalled_ = 0;
  std::atomic<uint32_t> released_ = 0;
  std::atomic<uint32_t> polled_ = 0;
  std::unique_ptr<Line[]> memory_;  // NOLINT(modernize-avoid-c-arrays)
  std::byte* first_;
  Process& self_;
  const QpContext& qp_;
  CompletionQueue& cq_;
  diag::Counters& counters_;
  SendObserver* observer_ = nullptr;
  std::vector<decltype(memory_)> narrower_;  // A CQ may still point there.
};

}  // namespace uroce::engine
