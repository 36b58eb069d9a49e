#include "inspect/hooks/remote_bytes.h"

#include "engine/initiator.h"
#include "proto/icrc.h"

namespace uroce::inspect {
namespace {

// Null if packets lead there. Only our own memory is known to us then.
engine::Process* owner_of(engine::Engine& engine, const engine::QpContext& qp, engine::Addressee to, uint32_t rkey) {
  if (!to.route.is_local()) return nullptr;
  if (engine::KeyView own{}; own.read(engine.self(), rkey)) return &engine.self();
  if (to.route.on_wire || qp.shared.on_wire != 0 || qp.type == IBV_QPT_XRC_SEND) return nullptr;
  return engine.peers().reach(to.qpn.peer_id()).process;
}

// A target that has stopped its QP may do as it likes with its memory.
bool would_arrive(const engine::Process& owner, engine::Addressee to) {
  const auto id = static_cast<uint32_t>(qp_id(to.route.to.device, to.qpn));
  const engine::SharedQp* peer = owner.header().qps.find(owner.shared(), id);
  return peer != nullptr && engine::can_receive(peer->state);
}

// Junk comes and goes by the target's own --strict, so bytes that hold some prove nothing.
std::optional<uint32_t> digest_of_start(engine::Process& owner, engine::Shard shard, mem::Range range) {
  constexpr size_t kJunkRun = 8;
  std::array<std::byte, 1024> room;
  const std::span start = std::span{room}.first(std::min(range.size(), room.size()));
  if (engine::Initiator* initiator = owner.initiator_if_any(shard)) initiator->ring().settle();
  const mem::Copied copied = owner.memory().kernel().copy(mem::Direction::kFromOwner, range.begin,
                                                          {start.data(), start.size()}, mem::Paging::kPinned);
  checkers::mark_defined(start.data(), start.size());
  if (copied != mem::Copied::kAll ||
      std::search_n(start.begin(), start.end(), std::min(kJunkRun, start.size()), kJunk) != start.end())
    return std::nullopt;
  return proto::extend_checksum(0, start);
}

}  // namespace

std::optional<RemoteBytes> remote_bytes_of(engine::Engine& engine, engine::Shard shard, const engine::QpContext& qp,
                                           const engine::SendWqe& entry) {
  constexpr uint64_t kOnWire = uint64_t{1} << 63;
  const engine::OpcodeInfo& info = entry.info();
  const auto& [iova, operand, swap, rkey, srq] = entry.remote;
  if (info.remote_right == 0 || info.operation == engine::Operation::kFlush || entry.length == 0 ||
      iova > UINT64_MAX - entry.length)
    return std::nullopt;
  const engine::Addressee to = engine::addressee_of(qp, entry);
  engine::Process* owner = owner_of(engine, qp, to, rkey);
  if (owner == nullptr)
    return RemoteBytes{Checksum{rkey}.add_all(to.route.header.destination.bytes).wide() | kOnWire,
                       {iova, iova + entry.length}};
  engine::KeyView key{};
  if (!key.read(*owner, rkey) || key.kind == engine::KeyKind::kIndirect || (key.access & info.remote_right) == 0 ||
      !engine::covers(key, iova, entry.length))
    return std::nullopt;
  const uint64_t address = engine::address_at(key, iova);
  const mem::Range range{address, address + entry.length};
  // A word that is read, or changed by an atomic, is meant to be shared.
  const bool should_stay = info.carries_data() || entry.length > sizeof(uint64_t);
  RemoteBytes bytes{static_cast<uint64_t>(owner->id()), range, (key.access & IBV_ACCESS_RELAXED_ORDERING) != 0};
  if (should_stay && engine::is_pinned_region(key)) bytes.digest = digest_of_start(*owner, shard, range);
  if (!would_arrive(*owner, to) || !key.entry->has(key.seal)) bytes.digest.reset();
  return bytes;
}

}  // namespace uroce::inspect
