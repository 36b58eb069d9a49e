#include "engine/errands.h"

#include "diag/explain.h"
#include "engine/keys.h"

namespace uroce::engine {
namespace {

// The requester checked all this, but its visit has ended since.
bool carry_out(Process& self, Errand& errand) {
  SharedMemory& shared = self.shared();
  const QpContext& qp = shared.qps[errand.qpn.index()];
  if (errand.qpn.peer_id() == self.peer_id() && (qp.qpn != errand.qpn || !can_receive(qp.state))) return false;
  const OpcodeInfo& info = kOpcodes.at(errand.opcode);
  const Mkey* key =
      look_up(shared, {errand.rkey, info.remote_right, errand.pd, errand.qpn, errand.address, sizeof(uint64_t)});
  if (key == nullptr) return false;
  const uint64_t address = place_of(shared, *key, errand.address, sizeof(uint64_t)).address;
  if (!mem::fault_in({address, address + sizeof(uint64_t)}, true)) return false;
  errand.result = apply_atomic(pointer_to(address), info.operation, errand.operand, errand.swap);
  return true;
}

}  // namespace

Status errand_refusal(uint64_t address, uint32_t rkey) {
  return reject(rule::kMemoryGone, "{:#x} of rkey {:#x} is unmapped, or was withdrawn meanwhile", address, rkey);
}

void run_errand(Process& self, Errand& errand) {
  using enum Errand::State;
  auto state = errand.state.load();
  if (state == kRequested && errand.state.compare_exchange_strong(state, carry_out(self, errand) ? kDone : kRefused))
    return;
  if (state == kAbandoned) errand.state = kIdle;
}

PendingErrand::Outcome PendingErrand::collect(Peers& peers, uint64_t& found) {
  using enum Errand::State;
  const bool reachable = peers.reach(owner_->peer_id()).process == owner_;
  const auto state = errand_->state.load();
  if (state == kRequested && reachable) return Outcome::kWaiting;
  found = errand_->result;
  abandon();
  if (state == kDone) return Outcome::kDone;
  return state == kRefused ? Outcome::kRefused : Outcome::kOwnerGone;
}

void PendingErrand::abandon() {
  if (std::exchange(owner_, nullptr) == nullptr) return;
  auto requested = Errand::State::kRequested;
  if (!errand_->state.compare_exchange_strong(requested, Errand::State::kAbandoned))
    errand_->state = Errand::State::kIdle;
}

}  // namespace uroce::engine
