// All that a process has once it opens a device. One serves all of its devices.
#pragma once

#include <list>
#include <map>
#include <unordered_set>

#include "engine/completion_queue.h"
#include "engine/engine.h"
#include "inspect/admin/admin_socket.h"
#include "inspect/hooks/audit.h"
#include "inspect/hooks/qp_counters.h"
#include "profile/settings.h"
#include "transport/local/backlog.h"
#include "transport/roce/wire.h"
#include "verbs/multicast.h"
#include "verbs/registry.h"

namespace uroce::verbs {

class Device;

class Runtime : Immovable {
 public:
  Runtime(std::mutex& control, const Settings& settings);

  engine::Engine& engine() { return *engine_; }
  local::Backlog& backlog() { return backlog_; }
  roce::Wire& wire() { return *wire_; }
  Registry& objects() { return objects_; }
  MulticastGroups& groups() { return groups_; }

  inspect::QpCounters& qp_counters() { return qp_counters_; }
  // Null unless --strict.
  inspect::Audit* audit() { return audit_.get(); }
  const Settings& settings() const { return settings_; }

  // These need the control lock.
  uint64_t pinned_bytes = 0;
  std::unordered_set<engine::CompletionQueue*> completion_queues;
  std::function<void(Device&)> on_device_failure;

  // True in the child of a fork, for the parent's adapter.
  bool inherited() const { return inherited_; }
  // In the child: closes and unmaps all that is shared, and changes none of it.
  void disinherit() noexcept;

  // The rest needs the control lock.

  // Any but the wire's.
  engine::Shard next_shard() { return static_cast<engine::Shard>(1 + shards_dealt_++ % (engine::kShards - 1)); }

  // Spares the first request the wait. Lets go of the control lock meanwhile, and gives up on a process that is
  // stopped.
  void await_contact(std::span<const PeerId> peer_ids);

  // Chooses the transport for a connection to QP `peer`. May let go of the control lock.
  void plan(engine::Route& route, QueueNumber peer);

  // Has the engine thread attend to a CQ, if it still exists then.
  void remind(uint16_t cq, Instant when);

 private:
  void on_alarm();
  void on_peer_change();
  void on_interface_change();
  void clean_up_after(PeerId dead);

  bool inherited_ = false;
  const Settings& settings_;
  inspect::QpCounters qp_counters_;
  std::unique_ptr<engine::Engine> engine_;
  local::Backlog backlog_;
  std::unique_ptr<roce::Wire> wire_;
  Fd interface_changes_;
  std::unique_ptr<inspect::Audit> audit_;
  std::unique_ptr<admin::AdminSocket> admin_socket_;
  Instant read_counters_at_{};
  Registry objects_;
  MulticastGroups groups_;
  std::multimap<Instant, uint16_t> reminders_;
  size_t shards_dealt_ = 0;
};

}  // namespace uroce::verbs
