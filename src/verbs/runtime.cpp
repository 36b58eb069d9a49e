#include "verbs/runtime.h"

#include <thread>

#include "diag/report_memory.h"
#include "engine/loopback.h"
#include "inspect/fault/injector.h"
#include "verbs/answers.h"
#include "verbs/cq.h"
#include "verbs/incidents.h"
#include "verbs/process.h"
#include "verbs/qp.h"
#include "verbs/srq.h"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;

}  // namespace

Runtime::Runtime(std::mutex& control, const Settings& settings)
    : settings_(settings),
      engine_(std::make_unique<engine::Engine>(
          control, settings.memory,
          engine::Engine::Handlers{[this] { on_peer_change(); }, [this](PeerId dead) { clean_up_after(dead); }})),
      backlog_(*engine_),
      wire_(std::make_unique<roce::Wire>(*engine_, settings, qp_counters_.take_counters())),
      audit_(settings.strict ? std::make_unique<inspect::Audit>(engine_->shared()) : nullptr),
      admin_socket_(
          std::make_unique<admin::AdminSocket>(engine_->self().peer_id(), engine_->progress(),
                                               [this](std::string_view question) { return answer(*this, question); })),
      groups_(*engine_, *wire_) {
  if (wire_->reaches_other_hosts()) {
    interface_changes_ = link::watch_interfaces();
    engine_->progress().watch(interface_changes_, [this] { on_interface_change(); });
    devices().front().refresh_netdev();
  }
  engine_->start([this] { on_alarm(); });
  fault::injector().start_clock();
  if (diag::report_memory() != nullptr) ++diag::report_memory()->processes;
  if (diag::report_memory() != nullptr || fault::hooks_enabled()) engine_->progress().wake_by(Clock::now());
}

void Runtime::disinherit() noexcept {
  inherited_ = true;
  engine_->pages().make_all_private();
  interface_changes_ = {};
  admin_socket_.reset();
  wire_.reset();
  engine_.reset();
}

void Runtime::await_contact(std::span<const PeerId> peer_ids) {
  const auto is_pending = [&](PeerId peer_id) {
    const engine::Contact contact = engine_->peers().reach(peer_id);
    return contact.process == nullptr && contact.pending;
  };
  std::vector<PeerId> waiting{peer_ids.begin(), peer_ids.end()};
  for (const Instant deadline = Clock::now() + 1s; Clock::now() < deadline;) {
    std::erase_if(waiting, std::not_fn(is_pending));
    if (waiting.empty()) return;
    const ControlReleased for_the_progress_thread;
    std::this_thread::sleep_for(50us);
  }
}

void Runtime::remind(uint16_t cq, Instant when) {
  reminders_.emplace(when, cq);
  engine_->progress().wake_by(when);
}

void Runtime::plan(engine::Route& route, QueueNumber peer) {
  if (route.by_lid && !route.is_local()) return;  // A LID reaches no other host.
  if (route.is_local()) await_contact(std::array{peer.peer_id()});
  wire_->plan(route, peer.peer_id());
}

void Runtime::on_peer_change() {
  wire_->on_peer_change();
  backlog_.retry_all();
}

void Runtime::on_interface_change() {
  link::discard_pending(interface_changes_);
  Device& device = devices().front();
  for (const ibv_event_type event : device.refresh_netdev())
    Context::raise_port_event(device, engine::kNetdevPort.port, event);
  objects_.for_each<Qp>([](Qp& qp) { qp.follow_addresses(); });
}

void Runtime::on_alarm() {
  if (fault::hooks_enabled()) run_incidents(*this);
  engine_->handle_pending_events();
  // So that the report has what a process received, also if it is killed.
  if (diag::report_memory() != nullptr) {
    if (Clock::now() >= read_counters_at_) {
      qp_counters_.read_all();
      read_counters_at_ = Clock::now() + 100ms;
    }
    engine_->progress().wake_by(read_counters_at_);
  }
  wire_->on_alarm();
  backlog_.retry_held();
  while (!reminders_.empty()) {
    const auto [when, cq] = *reminders_.begin();
    if (when > Clock::now()) return engine_->progress().wake_by(when);
    reminders_.erase(reminders_.begin());
    if (engine::EventHandler* handler = engine_->shared().cqs[cq].handler) handler->handle_events();
  }
}

// The dead process may have claimed a receive and not completed it, or changed something and not said so.
void Runtime::clean_up_after(PeerId dead) {
  std::unordered_set<const engine::RecvWqe*> completed;
  objects_.for_each<Cq>([&](Cq& cq) { cq.recover(completed); });
  for (engine::ReaderEpoch& epoch : engine_->shared().epochs[index_of(dead)]) epoch.oldest_pocket = epoch.next_pocket;
  objects_.for_each<Srq>([&](Srq& srq) {
    srq.queue().reap(dead, completed);
    srq.handle_events();
  });
  objects_.for_each<Qp>([&](Qp& qp) { qp.recover(dead, completed); });
}

}  // namespace uroce::verbs
