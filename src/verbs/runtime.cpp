#include "verbs/runtime.h"

#include "diag/report_memory.h"
#include "engine/loopback.h"
#include "inspect/device/answers.h"
#include "inspect/device/incidents.h"
#include "inspect/fault/injector.h"
#include "verbs/cq.h"
#include "verbs/process.h"
#include "verbs/qp.h"
#include "verbs/srq.h"

namespace uroce::verbs {
namespace {

engine::Engine::Options engine_options(const Settings& settings) {
  return {settings.memory,
          std::chrono::microseconds{settings.profile.early_resend_us},
          std::chrono::milliseconds{settings.profile.min_ack_timeout_ms},
          settings.profile.send_completes_first,
          settings.profile.datagram_read_ahead,
          settings.profile.is_efa()};
}

// The first opening of a device also counts the process in the report.
diag::Counters& wire_counters_of(Inventory& inventory) {
  if (inventory.wire_counters == nullptr) {
    inventory.wire_counters = &inventory.qp_counters.take_counters();
    if (diag::report_memory() != nullptr) ++diag::report_memory()->processes;
  }
  return *inventory.wire_counters;
}

}  // namespace

Runtime::Runtime(ControlMutex& control, const Settings& settings, Inventory& inventory)
    : settings_(settings),
      inventory_(inventory),
      engine_(control, engine_options(settings), handlers()),
      wire_(engine_, settings, wire_counters_of(inventory)),
      audit_(is_audited(settings) ? std::make_unique<inspect::Audit>(engine_.self(), engine_.keys(), settings.strict)
                                  : nullptr),
      admin_socket_(engine_.self().peer_id(), engine_.progress(),
                    [this](std::string_view question) { return answer(*this, question); }),
      groups_(engine_, wire_) {
  if (settings.profile.is_efa()) srd_.emplace(engine_, wire_);
  if (wire_.reaches_other_hosts()) {
    interface_changes_ = link::watch_interfaces();
    engine_.progress().watch(interface_changes_, [this] { on_interface_change(); });
    devices().front().refresh_netdev();
  }
  for (const Device& device : devices()) {
    for (uint32_t port = 1; port <= device.profile().phys_port_cnt; ++port)
      engine_.set_unplugged({device.index(), static_cast<uint8_t>(port)}, device.is_unplugged(port));
  }
  engine_.start(wire_.is_always_taken());
  fault::injector().start_clock();
  if (diag::report_memory() != nullptr || fault::hooks_enabled()) engine_.progress().wake_by(Clock::now());
}

engine::Engine::Handlers Runtime::handlers() {
  return {.on_alarm = [this] { wire_.for_each(roce::kFirstShardOnly, std::mem_fn(&roce::WireShard::on_alarm)); },
          .on_peer_change = [this] { wire_.for_each(std::mem_fn(&roce::WireShard::on_peer_change)); },
          .on_control_alarm = [this] { on_control_alarm(); },
          .on_death_inside = [this] { recover_from_death(); },
          .on_new_peer_id = [this](PeerId peer_id) { wire_.add_peer_id(peer_id); },
          .on_access =
              [this](const engine::RemoteAccess& access) {
                if (audit_) audit_->on_access(access);
              }};
}

void Runtime::plan(engine::Route& route, QueueNumber own, QueueNumber peer) {
  if (route.by_lid && !route.is_local()) return;  // A LID reaches no other host.
  if (route.is_local()) engine_.await_contact(peer.peer_id());
  wire_.plan(route, own, peer);
}

void Runtime::end_with_last_thread() noexcept {
  engine_.progress().end_with_last_thread();
  wire_.for_each(std::mem_fn(&roce::WireShard::end_with_last_thread));
}

void Runtime::on_interface_change() {
  link::discard_pending(interface_changes_);
  Device& device = devices().front();
  std::set<uint32_t> held_gids;
  objects().for_each<Qp>([&](const Qp& qp) {
    const engine::QpContext& context = qp.qp_context();
    if (device.profile().shared_with_host && device.is_roce() && context.route.from == engine::kNetdevPort &&
        context.attr.ah_attr.is_global != 0)
      held_gids.insert(context.attr.ah_attr.grh.sgid_index);
  });
  for (const ibv_event_type event : device.refresh_netdev(held_gids))
    Context::raise_port_event(device, engine::kNetdevPort.port, event);
  objects().for_each<Qp>([](Qp& qp) { qp.follow_addresses(); });
}

void Runtime::on_control_alarm() {
  if (fault::hooks_enabled()) run_incidents(*this);
  wire_.start_if_requested();
  if (diag::report_memory() == nullptr) return;
  // So that the report has what a process received, also if it is killed.
  if (Clock::now() >= read_counters_at_) {
    qp_counters().read_all();
    read_counters_at_ = Clock::now() + std::chrono::milliseconds{100};
  }
  engine_.progress().wake_by(read_counters_at_);
}

// The dead process may have claimed a receive and not completed it, or changed something and not said so. Its claims
// are listed first, so that all it did complete has been taken in by the time they are taken back.
void Runtime::recover_from_death() {
  const auto has_died = [this](ProcessId process) { return engine_.peers().has_died(process); };
  const auto can_flush = [this](QpId id) {
    const engine::QpContext* qp = engine_.qps().find(id);
    return qp != nullptr && qp->type == IBV_QPT_RC;
  };
  std::vector<std::pair<engine::Receive*, Cq*>> claimed;
  const auto list_claims = [&](engine::ReceiveQueue& queue, Cq* cq) {
    for (engine::Receive* receive : queue.claimed_by(has_died)) claimed.emplace_back(receive, cq);
  };
  objects().for_each<Srq>([&](Srq& srq) { list_claims(srq.queue(), nullptr); });
  objects().for_each<Qp>([&](Qp& qp) {
    if (qp.receives() != nullptr) list_claims(*qp.receives(), qp.recv_cq());
  });
  engine_.rings().finish_for_the_dead(has_died);
  objects().for_each<Cq>([](Cq& cq) { cq.recover(); });
  for (const auto& [receive, cq] : claimed) {
    const auto reap = [&, &taken = *receive](const auto& report) {
      taken.queue->reap(taken, has_died, can_flush, report);
    };
    cq != nullptr ? cq->queue().with_receives(reap) : reap([](engine::Receive&) {});
  }
  engine_.header().pending_events.raise_all();
  engine_.self().ring_doorbell();
}

}  // namespace uroce::verbs
