// All that a process has while a device is open. One serves all of its devices.
#pragma once

#include "engine/engine.h"
#include "inspect/admin/admin_socket.h"
#include "inspect/hooks/audit.h"
#include "profile/settings.h"
#include "progress/doorbell_watcher.h"
#include "transport/roce/wire.h"
#include "transport/srd/service.h"
#include "verbs/inventory.h"
#include "verbs/multicast.h"

namespace uroce::verbs {

class Device;

inline bool is_audited(const Settings& settings) { return settings.strict || checkers::is_any_present(); }

class Runtime : Immovable {
 public:
  Runtime(ControlMutex& control, const Settings& settings, Inventory& inventory);
  ~Runtime() { engine_.progress().stop(); }

  engine::Engine& engine() { return engine_; }
  roce::Wire& wire() { return wire_; }
  srd::Service& srd() { return srd_.value(); }  // Only on EFA.
  progress::DoorbellWatcher& doorbells() { return doorbells_; }
  Inventory& inventory() { return inventory_; }
  Registry& objects() { return inventory_.objects; }
  inspect::QpCounters& qp_counters() { return inventory_.qp_counters; }
  MulticastGroups& groups() { return groups_; }
  // Null unless is_audited.
  inspect::Audit* audit() { return audit_.get(); }
  // Under an audit or --trace, held from posting a receive until that is noted, and around noting a completion.
  std::mutex& posting_receives() { return posting_receives_; }
  const Settings& settings() const { return settings_; }

  // True in the child of a fork, for the parent's runtime. Its memory and descriptors are gone.
  bool inherited() const { return inherited_; }
  void disinherit() noexcept { inherited_ = true; }
  // The program's main thread has left.
  void end_with_last_thread() noexcept;

  // The rest needs the control lock.

  // These two are the connection manager's, which never lets go of the runtime.
  std::function<void(Device&)> on_device_failure;
  std::function<Leaks()> leaked_ids;
  // Whether something would be lost with it, although no device is open.
  bool is_needed() { return on_device_failure || qp_counters().has_open_qps() || engine_.pages().any_shared(); }

  // Chooses the transport for a connection from QP `own` to QP `peer`. May let go of the control lock.
  void plan(engine::Route& route, QueueNumber own, QueueNumber peer);

 private:
  engine::Engine::Handlers handlers();
  void on_control_alarm();
  void on_interface_change();
  void recover_from_death();

  bool inherited_ = false;
  const Settings& settings_;
  Inventory& inventory_;
  engine::Engine engine_;
  std::optional<srd::Service> srd_;  // The threads of the wire call it until they end.
  roce::Wire wire_;
  progress::DoorbellWatcher doorbells_{engine_.progress()};
  Fd interface_changes_;
  std::unique_ptr<inspect::Audit> audit_;
  std::mutex posting_receives_;
  admin::AdminSocket admin_socket_;
  Instant read_counters_at_{};
  MulticastGroups groups_;
};

}  // namespace uroce::verbs
