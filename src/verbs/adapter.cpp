#include "verbs/adapter.h"

#include <thread>

#include "diag/ledger.h"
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

mem::SharedPages::Policy policy_for(MemoryChoice choice) {
  using enum mem::SharedPages::Policy;
  if (choice == MemoryChoice::kCopy) return kNever;
  return choice == MemoryChoice::kShare ? kAlsoWithThreads : kWhenSingleThreaded;
}

}  // namespace

Adapter::Adapter(std::mutex& control, const Settings& settings)
    : settings_(settings),
      nic_(std::make_unique<engine::Nic>(
          control, policy_for(settings.memory),
          engine::Nic::Handlers{[this] { on_peer_change(); }, [this](Slot dead) { clean_up_after(dead); }})),
      backlog_(*nic_),
      wire_(std::make_unique<roce::Wire>(*nic_, settings, meters_.take_tally())),
      audit_(settings.strict ? std::make_unique<inspect::Audit>(nic_->segment()) : nullptr),
      desk_(
          std::make_unique<admin::InquiryDesk>(nic_->self().slot(), nic_->progress(),
                                               [this](std::string_view question) { return answer(*this, question); })),
      groups_(*nic_, *wire_) {
  if (wire_->reaches_other_hosts()) {
    interface_changes_ = link::watch_interfaces();
    nic_->progress().watch(interface_changes_, [this] { on_interface_change(); });
    devices().front().refresh_netdev();
  }
  nic_->start([this] { on_alarm(); });
  fault::injector().start_clock();
  if (diag::ledger() != nullptr) ++diag::ledger()->processes;
  if (diag::ledger() != nullptr || fault::is_watching()) nic_->progress().wake_by(Clock::now());
}

void Adapter::disinherit() noexcept {
  inherited_ = true;
  nic_->pages().make_all_private();
  interface_changes_ = {};
  desk_.reset();
  wire_.reset();
  nic_.reset();
}

void Adapter::await_contact(std::span<const Slot> slots) {
  const auto is_pending = [&](Slot slot) {
    const engine::Contact contact = nic_->peers().reach(slot);
    return contact.node == nullptr && contact.pending;
  };
  std::vector<Slot> waiting{slots.begin(), slots.end()};
  for (const Instant deadline = Clock::now() + 1s; Clock::now() < deadline;) {
    std::erase_if(waiting, std::not_fn(is_pending));
    if (waiting.empty()) return;
    const ControlReleased for_the_progress_thread;
    std::this_thread::sleep_for(50us);
  }
}

void Adapter::remind(uint16_t cq, Instant when) {
  reminders_.emplace(when, cq);
  nic_->progress().wake_by(when);
}

void Adapter::plan(engine::Route& route, QueueNumber peer) {
  if (route.by_lid && !route.is_local()) return;  // A LID reaches no other host.
  if (route.is_local()) await_contact(std::array{peer.slot()});
  wire_->plan(route, peer.slot());
}

void Adapter::on_peer_change() {
  wire_->on_peer_change();
  backlog_.retry_all();
}

void Adapter::on_interface_change() {
  link::discard_pending(interface_changes_);
  Device& device = devices().front();
  for (const ibv_event_type event : device.refresh_netdev())
    Context::raise_port_event(device, engine::kNetdevPort.port, event);
  objects_.for_each<Qp>([](Qp& qp) { qp.follow_addresses(); });
}

void Adapter::on_alarm() {
  if (fault::is_watching()) run_incidents(*this);
  nic_->attend_to_signals();
  // So that the report has what a process received, also if it is killed.
  if (diag::ledger() != nullptr) {
    if (Clock::now() >= read_meters_at_) {
      meters_.read_all();
      read_meters_at_ = Clock::now() + 100ms;
    }
    nic_->progress().wake_by(read_meters_at_);
  }
  wire_->on_alarm();
  backlog_.retry_held();
  while (!reminders_.empty()) {
    const auto [when, cq] = *reminders_.begin();
    if (when > Clock::now()) return nic_->progress().wake_by(when);
    reminders_.erase(reminders_.begin());
    if (engine::Attendee* attendee = nic_->segment().cqs[cq].attendee) attendee->attend();
  }
}

// The dead process may have claimed a receive and not completed it, or changed something and not said so.
void Adapter::clean_up_after(Slot dead) {
  std::unordered_set<const engine::ReceiveEntry*> completed;
  objects_.for_each<Cq>([&](Cq& cq) { cq.recover(completed); });
  for (engine::Gate& gate : nic_->segment().gates[index_of(dead)]) gate.oldest_pocket = gate.next_pocket;
  objects_.for_each<Srq>([&](Srq& srq) {
    srq.queue().reap(dead, completed);
    srq.attend();
  });
  objects_.for_each<Qp>([&](Qp& qp) { qp.recover(dead, completed); });
}

}  // namespace uroce::verbs
