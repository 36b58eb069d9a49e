// Events behind a real descriptor, which the program may poll or make non-blocking. Changes need the control lock.
#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <span>

#include "base/event_counter.h"
#include "base/system.h"

namespace uroce::cm {

// Older headers lack these.
inline constexpr int kAddrinfoResolved = 16;
inline constexpr int kUserEvent = 18;

struct Event : rdma_cm_event, Immovable {
  // Of the id that cannot be destroyed until this is acknowledged.
  std::atomic<int32_t>* unacknowledged = nullptr;
  std::array<std::byte, 256> private_data{};

  Event(rdma_cm_id* subject, int type, int outcome);
  int type() const;
  // It is at the same place in both kinds of parameter.
  void carry(std::span<const std::byte> bytes);
};

class Channel : public rdma_event_channel, public std::enable_shared_from_this<Channel>, Immovable {
 public:
  using Events = std::deque<std::unique_ptr<Event>>;

  // It lives until it is closed and no id uses it.
  static Channel& open();
  static Channel& find(const rdma_event_channel* pointer);
  void close();
  // Needs no lock. With the second, it tells a channel that was closed during a call from one that was closed before.
  static uint64_t closings();
  static bool was_closed_since(uint64_t earlier_closings, const rdma_event_channel* pointer);

  void push(std::unique_ptr<Event> event);
  // After a successful read of the descriptor. Null if the event was withdrawn in between.
  std::unique_ptr<Event> pop();
  Events withdraw(const std::function<bool(const Event&)>& chosen);

  Channel();

 private:
  EventCounter counter_;
  Events pending_;
};

}  // namespace uroce::cm
