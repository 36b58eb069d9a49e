// --trace: what happened and when, in the report memory. The launcher makes a timeline of it at the end.
#pragma once

#include <atomic>
#include <optional>

#include "base/clock.h"
#include "base/ids.h"
#include "diag/stored_text.h"

namespace uroce::diag {

struct TraceEvent {
  enum class Kind : uint8_t {
    kSendPosted,
    kReceivePosted,
    kSendPolled,  // The name of these two is the status.
    kReceivePolled,
    kQueuesEmptied,  // The QP was reset or destroyed.
    kMark,           // On the QP's track if it has one, and else on its thread's.
    kWaitBegins,
    kWaitEnds,
  };
  Kind kind;
  bool signalled = false;
  bool meets_receive = false;
  bool failed = false;
  QpId qp = QpId::kNone;
  uint64_t wr_id = 0;
  uint64_t receive_queue = 0;  // Tells a process's receive queues apart.
  uint32_t length = 0;
  // A message and its receive have the same `link`. Where none is lost, they have the same `ordinal` too, from 1.
  uint32_t ordinal = 0;
  uint64_t link = 0;

  // record() fills in the rest.
  Instant time{};
  pid_t process = 0;
  pid_t thread = 0;
  uint64_t detail = 0;  // The number of its text, from 1.
  StoredText<56> name{};
};

// Keeps the newest of what is added. An entry whose writer died is left out.
template <class Entry, size_t kCapacity>
class TraceRing {
 public:
  // Gives its number.
  uint64_t add(const Entry& entry) {
    const uint64_t number = ++added_;
    Cell& cell = cells_[number % kCapacity];
    cell.number = 0;
    cell.entry = entry;
    cell.number = number;
    return number;
  }
  uint64_t first() const { return added_ - std::min<uint64_t>(added_, kCapacity) + 1; }
  uint64_t last() const { return added_; }
  const Entry* find(uint64_t number) const {
    const Cell& cell = cells_[number % kCapacity];
    return number != 0 && cell.number == number ? &cell.entry : nullptr;
  }
  template <class Callback>
  void for_each(Callback visit) const {
    for (uint64_t number = first(), end = last(); number <= end; ++number) {
      if (const Entry* entry = find(number)) visit(*entry);
    }
  }

 private:
  struct Cell {
    std::atomic<uint64_t> number;
    Entry entry;
  };
  std::atomic<uint64_t> added_;
  std::array<Cell, kCapacity> cells_;
};

struct TraceMemory {
  static constexpr size_t kMostEvents = 500'000;
  struct Process {
    pid_t pid;
    StoredText<60> name;
  };
  TraceRing<Process, 4096> processes;
  TraceRing<StoredText<504>, 4096> details;
  TraceRing<TraceEvent, kMostEvents> events;
};

bool is_tracing() noexcept;
// These do nothing unless it is.
[[gnu::cold, gnu::noinline]] void record(TraceEvent event, std::string_view name,
                                         std::string_view detail = {}) noexcept;
[[gnu::cold, gnu::noinline]] void mark(QpId qp, std::string_view name, std::string_view detail = {}) noexcept;

}  // namespace uroce::diag
