// What the engine thread does for peers, and for objects that have events pending.
#include "engine/announcer.h"
#include "engine/atomics.h"
#include "engine/engine.h"

namespace uroce::engine {

void Engine::on_note(Peers::Delivery& delivery) {
  using enum shm::Note::Kind;
  const shm::Note& note = delivery.note;
  Process* const sender = delivery.process;
  switch (note.kind) {
    case kDoorbell: return progress_.want_control();
    case kWantRing:
      if (const auto grant = rings_.grant(delivery.sender, sender != nullptr ? sender->identity() : shm::Identity{}))
        delivery.answer({kRing, note.subject, {grant->index, static_cast<uint32_t>(grant->ring)}});
      return;
    case kRing:
      if (sender != nullptr)
        sender->ring_grant(static_cast<Shard>(note.subject % kShards)) = {static_cast<uint32_t>(note.details[0]),
                                                                          static_cast<Offset>(note.details[1])};
      return;
    case kServe: return static_cast<void>(rings_.serve(uint64_t{1} << note.subject % 64));
    case kStayAwake:
      if (progress_.is_crowded()) return;
      rings_.attend_to(note.subject);
      return progress_.start_spinning();
    case kWantChannel: {
      const ScopedLock lock{channels_lock_};
      const auto open = channels_lent_.find(ChannelId{note.subject});
      if (open == channels_lent_.end()) return;
      const int descriptor = own_.channels.find(index_of(open->first))->descriptor_to_add_to();
      open->second |= shm::send_note(delivery.socket, {kChannel, note.subject}, std::array{descriptor});
      return;
    }
    case kChannel:
      if (sender != nullptr && delivery.file) sender->keep_channel(ChannelId{note.subject}, std::move(delivery.file));
      return;
    case kChannelClosed:
      if (sender != nullptr) sender->drop_channel(ChannelId{note.subject});
      return;
    case kFileWithdrawn:
      if (sender != nullptr) sender->memory().files().drop(note.subject);
      return;
    case kAtomic:
      if (const auto answer = run_proxied_atomic(self_, delivery.sender, note)) delivery.answer(*answer);
      return;
    case kAtomicDone:
      if (sender != nullptr) on_proxied_atomic_done(*sender, note);
      return on_peer_change();
    case kAccess: return delivery.answer(hear_of(self_, delivery.sender, note));
    case kAccessHeard: return on_peer_change();
    default: return;
  }
}

void Engine::on_peer_change() {
  handlers_.on_peer_change();
  shards_.retry_all();
}

void Engine::remind(Subject subject, uint32_t id, Instant when) {
  reminders_.emplace(when, subject, id);
  progress_.wake_by(when);
}

void Engine::handle_events_of(Subject subject, uint32_t id) {
  EventHandler* handler = nullptr;
  if (subject == Subject::kCq) handler = cqs_.handlers.find(CqId{id});
  if (subject == Subject::kSrq) handler = srqs_.handlers.find(SrqId{id});
  if (const QpContext* qp = subject == Subject::kQp ? qps_.find(QpId{id}) : nullptr) handler = qp->handler;
  if (handler != nullptr) handler->handle_events();
}

void Engine::handle_pending_events() {
  try {
    std::vector<uint32_t> pending;
    const bool is_all = header().pending_events.take_all([&](uint32_t id) { pending.push_back(id); });
    for (const uint32_t id : pending) handle_events_of(static_cast<Subject>(id >> 28), id % (1 << 28));
    if (is_all) return;
    qps_.for_each([&](const QpContext& qp) { handle_events_of(Subject::kQp, static_cast<uint32_t>(qp.id)); });
    cqs_.handlers.for_each([](EventHandler& cq) { cq.handle_events(); });
    srqs_.handlers.for_each([](EventHandler& srq) { srq.handle_events(); });
  } catch (...) {
    header().pending_events.raise_all();  // The thread comes back after a pause, and nothing is dropped.
    throw;
  }
}

void Engine::on_control_alarm() {
  if (peer_has_left_ || header().initiator_died_inside != 0) reap_dead_peers();
  if (std::exchange(peer_has_left_, false)) peers_.free_departed();
  handlers_.on_control_alarm();
  handle_pending_events();
  // What a handler asks for now waits for the next round, so that none can keep the control lock for ever.
  for (const Instant now = Clock::now(); !reminders_.empty();) {
    const auto [when, subject, id] = *reminders_.begin();
    if (when > now) return progress_.wake_by(when);
    handle_events_of(subject, id);
    reminders_.erase({when, subject, id});
  }
}

}  // namespace uroce::engine
