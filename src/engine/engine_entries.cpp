// The engine's tables of QPs, XRC SRQs and completion channels.
#include "diag/explain.h"
#include "engine/engine.h"

namespace uroce::engine {

Engine::QpEntry::QpEntry(Engine& engine, uint8_t device, ibv_qp_type type, size_t wire_shard)
    : engine_(engine), id_(engine.qp_numbers_.take(device, wire_shard)) {
  try {
    const auto id = static_cast<uint32_t>(id_);
    engine.failures_.entry(id);
    context_.emplace(id_, type, *std::construct_at(&engine.shared_qps_.entry(id)));
    context_->shared.state.store(IBV_QPS_RESET);
    context_->failure = engine.failures_.offset_of(id);
    context_->route.from.device = device;  // Until it is on a port, its device is known all the same.
    engine.qps_.set(id_, &*context_);
  } catch (...) {
    engine.qp_numbers_.give_back(id_);
    throw;
  }
}

Engine::QpEntry::~QpEntry() {
  withdraw();
  engine_.qp_numbers_.give_back(id_);
}

void Engine::QpEntry::withdraw() {
  context_->shared.config.clear();
  context_->handler = nullptr;
  engine_.qps_.set(id_, nullptr);
}

Engine::XrcEntry::XrcEntry(Engine& engine, ReceiveQueue& queue) : engine_(engine) {
  const auto index = engine.xrc_indexes_.take();
  if (!index)
    refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is {} XRC SRQs in a process",
           kLastQueueIndex);
  number_ = {engine.self_.peer_id(), static_cast<uint16_t>(*index)};
  entry_ = &engine.xrc_srqs_.entry(*index);
  engine.xrc_queues_.set(number_.index(), &queue);
}

Engine::XrcEntry::~XrcEntry() {
  withdraw();
  engine_.xrc_queues_.set(number_.index(), nullptr);
  engine_.xrc_indexes_.give_back(number_.index());
}

ChannelId Engine::add_channel(const EventCounter& counter) {
  const uint32_t index = channel_indexes_.take().value();  // Descriptors run out first.
  const auto id = static_cast<ChannelId>(++channels_made_ * kChannelIndexes + index);
  const ScopedLock lock{channels_lock_};
  own_.channels.set(index, &counter);
  channels_lent_.emplace(id, false);
  return id;
}

void Engine::remove_channel(ChannelId channel) {
  channel_indexes_.give_back(index_of(channel));
  {
    const ScopedLock lock{channels_lock_};
    own_.channels.set(index_of(channel), nullptr);
    if (!channels_lent_.extract(channel).mapped()) return;
  }
  peers_.tell_all({shm::Note::Kind::kChannelClosed, static_cast<uint32_t>(channel)});
}

}  // namespace uroce::engine
