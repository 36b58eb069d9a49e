// A descriptor from which one read of 8 bytes succeeds for each event. The program may poll it, or make it
// non-blocking.
#pragma once

#include "base/system.h"

namespace uroce {

class EventCounter {
 public:
  // With kRecords it is a pipe, and each read gives the value that was added. Else that must be kOne.
  enum class Kind : uint8_t { kCount, kRecords };
  static constexpr uint64_t kOne = 1;

  explicit EventCounter(Kind kind = Kind::kCount);
  int descriptor() const { return fd_.get(); }
  int descriptor_to_add_to() const { return inlet_ ? inlet_.get() : fd_.get(); }
  void close() { fd_ = {}, inlet_ = {}; }
  void add(uint64_t record = kOne) const { write_uncancelled(descriptor_to_add_to(), &record, sizeof record); }
  // To a copy of descriptor_to_add_to().
  static void add_to(const Fd& fd) { write_uncancelled(fd.get(), &kOne, sizeof kOne); }
  bool has_unread() const;
  // Never waits, since a reader may have been first.
  bool take_back(uint64_t record = kOne) const;

 private:
  Fd fd_;
  Fd inlet_;  // Open for reading too, so that a peer that writes after our end gets no SIGPIPE.
};

}  // namespace uroce
