// All that librdmacm has in a process: the ids, and the protocol joined to QP1 and a clock. Needs the control lock.
#pragma once

#include <deque>
#include <unordered_map>

#include "cm/fragments.h"
#include "cm/id.h"
#include "verbs/runtime.h"

namespace uroce::verbs {
class Cq;
}

namespace uroce::cm {

class Manager final : Protocol::Host, Immovable {
 public:
  // Made on first use, and anew in the child of a fork. `operations` is for the contexts that it opens.
  static Manager& instance(const verbs_context& operations);
  // Null if this process has made no id.
  static Manager* running();

  Id& create(Channel* events, void* user_context, rdma_port_space space, ibv_qp_type type);
  Id& find(const rdma_cm_id* pointer) const;
  // May let go of the control lock while it waits for events to be acknowledged.
  void destroy(Id& id);
  void close_all_on(const Channel& events);

  // Calls a method of the protocol with the time added, then sees to its timers.
  template <class Method, class... Args>
  decltype(auto) with_protocol(Method method, Args&&... args) {
    const auto rearm = [](Manager* manager) { manager->set_alarm(); };
    const std::unique_ptr<Manager, decltype(rearm)> afterwards{this, rearm};
    return (protocol_.*method)(std::forward<Args>(args)..., Clock::now());
  }

  void start_listening(Id& id) { listeners_.push_back(&id); }
  void stop_listening(Id& id) { std::erase(listeners_, &id); }
  std::shared_ptr<DefaultDomains> domains_of(verbs::Device& device);
  uint64_t count_connection() { return ++connections_; }
  CmPorts& ports() { return ports_; }
  Qp1& qp1() { return *qp1_; }
  const WireSettings& settings() const { return runtime_.wire().settings(); }
  bool is_iwarp() const { return runtime_.settings().profile.transport == Fabric::kIwarp; }
  Framing framing() const { return {settings().cm_uses_roce_v1, settings().vlan}; }

 private:
  struct Arrival {
    proto::CmMessage message;
    CmPath path;
    Instant due_by;
    Instant not_before;
  };

  Manager(verbs::Runtime& runtime, const verbs_context& operations);
  void on_message(const proto::CmMessage& message, const CmPath& path);
  Duration chaotic_delay(const proto::CmMessage& message);
  Duration disconnect_wait() const;
  Duration grace_before(const proto::CmMessage& message) const;
  verbs::Cq* cq_to_wait_for(const Arrival& arrival) const;
  void pass_on_arrivals();
  void set_alarm();
  void on_alarm();
  void on_interface_change();

  Admission admit(Exchange& exchange) override;
  void look_for_listener(Exchange& exchange, bool is_last_try) override;
  void send(const CmPath& path, const proto::CmMessage& message) override;
  void send_at_death(const CmPath& path, proto::CommId key,
                     const std::optional<proto::CmMessage>& mad_at_death) override;
  void on_unexpected(const proto::CmMessage& message) override;

  verbs::Runtime& runtime_;
  verbs_context operations_;
  CmPorts ports_;
  Protocol protocol_;
  Reassembly reassembly_;
  std::deque<Arrival> arrivals_;
  std::unordered_map<proto::CmKind, uint64_t> arrived_;  // Counted only under --chaos.
  Fd alarm_;
  Instant alarm_at_ = kNever;
  Fd interface_changes_;
  std::unique_ptr<Qp1> qp1_;
  std::unordered_map<const rdma_cm_id*, std::unique_ptr<Id>> ids_;
  std::vector<Id*> listeners_;
  uint64_t connections_ = 0;
  std::array<std::weak_ptr<DefaultDomains>, kMaxDevices> domains_;
};

}  // namespace uroce::cm
