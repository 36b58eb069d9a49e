#include "verbs/adapter.h"

#include <thread>

#include "verbs/cq.h"
#include "verbs/process.h"
#include "verbs/qp.h"
#include "verbs/srq.h"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;

memory::SharedPages::Policy policy_for(MemoryChoice choice) {
  using enum memory::SharedPages::Policy;
  if (choice == MemoryChoice::kCopy) return kNever;
  return choice == MemoryChoice::kShare ? kAlsoWithThreads : kWhenSingleThreaded;
}

}  // namespace

Adapter::Adapter(std::mutex& control, MemoryChoice memory)
    : nic_(std::make_unique<nic::Nic>(
          control, policy_for(memory),
          nic::Nic::Handlers{[this] { backlog_.retry_all(); }, [this](Slot dead) { clean_up_after(dead); }})),
      backlog_(*nic_),
      groups_(*nic_) {
  nic_->start([this] { on_alarm(); });
}

void Adapter::disinherit() noexcept {
  inherited_ = true;
  nic_->pages().make_all_private();
  nic_.reset();
}

void Adapter::await_contact(std::span<const Slot> slots) {
  const auto is_pending = [&](Slot slot) {
    const nic::Contact contact = nic_->peers().reach(slot);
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

void Adapter::on_alarm() {
  backlog_.retry_all();
  while (!reminders_.empty()) {
    const auto [when, cq] = *reminders_.begin();
    if (when > Clock::now()) return nic_->progress().wake_by(when);
    reminders_.erase(reminders_.begin());
    if (nic::Attendee* attendee = nic_->segment().cqs[cq].attendee) attendee->attend();
  }
}

// The dead process may have claimed a receive and not completed it, or changed something and not said so.
void Adapter::clean_up_after(Slot dead) {
  std::unordered_set<const nic::ReceiveEntry*> completed;
  objects_.for_each<Cq>([&](Cq& cq) { cq.recover(completed); });
  objects_.for_each<Srq>([&](Srq& srq) {
    srq.queue().reap(dead, completed);
    srq.attend();
  });
  objects_.for_each<Qp>([&](Qp& qp) { qp.recover(dead, completed); });
}

}  // namespace uroce::verbs
