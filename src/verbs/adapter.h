// All that a process has once it opens a device. One serves all of its devices.
#pragma once

#include <list>
#include <map>

#include "direct/backlog.h"
#include "nic/nic.h"
#include "profile/settings.h"
#include "verbs/multicast.h"
#include "verbs/registry.h"

namespace uroce::verbs {

class Adapter : Immovable {
 public:
  Adapter(std::mutex& control, MemoryChoice memory);

  nic::Nic& nic() { return *nic_; }
  direct::Backlog& backlog() { return backlog_; }
  Registry& objects() { return objects_; }
  MulticastGroups& groups() { return groups_; }

  // True in the child of a fork, for the parent's adapter.
  bool inherited() const { return inherited_; }
  // In the child: closes and unmaps all that is shared, and changes none of it.
  void disinherit() noexcept;

  // The rest needs the control lock.

  nic::Stripe next_stripe() { return static_cast<nic::Stripe>(stripes_dealt_++ % nic::kStripes); }

  // Spares the first request the wait. Lets go of the control lock meanwhile, and gives up on a process that is
  // stopped.
  void await_contact(std::span<const Slot> slots);

  // Has the progress thread attend to a CQ, if it still exists then.
  void remind(uint16_t cq, Instant when);

 private:
  void on_alarm();
  void clean_up_after(Slot dead);

  bool inherited_ = false;
  std::unique_ptr<nic::Nic> nic_;
  direct::Backlog backlog_;
  Registry objects_;
  MulticastGroups groups_;
  std::multimap<Instant, uint16_t> reminders_;
  size_t stripes_dealt_ = 0;
};

}  // namespace uroce::verbs
