#include "transport/srd/delivery.h"

#include "engine/gather.h"
#include "transport/local/arrival.h"

namespace uroce::srd {

Answer Delivery::attempt(engine::SendWqe& wqe, Request& state, engine::EpochGuard& epoch) noexcept {
  const bool is_one_piece = wqe.length != 0 && (wqe.has(IBV_SEND_INLINE) || wqe.sge_count == 1);
  return is_one_piece && wqe.opcode == IBV_WR_SEND ? attempt_simple_send(wqe, state, epoch)
                                                   : attempt_any(wqe, state, epoch);
}

Answer Delivery::attempt_simple_send(engine::SendWqe& wqe, Request& state, engine::EpochGuard& epoch) noexcept {
  if (wqe.length == 0) __builtin_unreachable();
  return attempt({wqe, IBV_WR_SEND, wqe.length, 1}, state, epoch);
}

Answer Delivery::attempt_any(engine::SendWqe& wqe, Request& state, engine::EpochGuard& epoch) noexcept {
  return attempt({wqe, wqe.opcode, wqe.length, wqe.sge_count}, state, epoch);
}

Answer Delivery::attempt(Work work, Request& state, engine::EpochGuard& epoch) {
  engine::SendWqe& wqe = work.wqe;
  const bool is_send = work.info().operation == engine::Operation::kSend;
  if (const uint32_t largest = is_send ? limits_.largest_send : limits_.largest_rdma; wqe.length > largest)
      [[unlikely]] {
    return Answer::failure(EfaStatus::kBadLength,
                           reject(rule::kSendLength, "the message is {} bytes, {} is {}{}", wqe.length,
                                  is_send ? "max_msg_sz" : "max_rdma_size", largest,
                                  is_send ? "" : "\n  fix: split the request; efadv_query_device gives max_rdma_size"));
  }
  engine::Pieces pieces;
  if (const Status local = engine::gather(own_, qp_, wqe, pieces.data(), work.info(), work.sge_count); !local.ok())
      [[unlikely]]
    return Answer::failure(EfaStatus::kInvalidLkey, local);

  engine::SendWqe::Datagram& to = wqe.datagram();
  roce::Wire& wire = service_.wire();
  const engine::Contact contact = to.route.is_local() && !wire.is_other_users(to.qpn.peer_id())
                                      ? service_.engine().peers().reach(to.qpn.peer_id())
                                      : engine::Contact{};
  if (contact.process == nullptr && contact.pending) return {Answer::Kind::kDelayed};
  using enum engine::DatagramWire::Choice;
  if (const auto way = wire.choose_unpaced(qp_, to, contact.process); way != kSharedMemory)
    return {way == kWire ? Answer::Kind::kOnWire : Answer::Kind::kDelayed};
  if (qp_.unplugged.load(std::memory_order_relaxed) || !to.route.is_local()) [[unlikely]]
    return {Answer::Kind::kUnanswered, {}, qp_.unplugged ? local::own_port_is_down() : local::leads_nowhere(to.route)};
  if (contact.process == nullptr) [[unlikely]]
    return Answer::failure(EfaStatus::kRemoteBadQp, local::no_process(to.qpn, contact));
  mem::LocalBytes data = engine::bytes_of(wqe, pieces.data());
  const Answer answer = deliver(*contact.process, work, state, data, epoch);
  // A process that dies during a copy takes its memory along, but refuses nothing.
  if (answer.status != EfaStatus::kOk && !contact.process->alive()) [[unlikely]]
    return Answer::failure(EfaStatus::kRemoteBadQp, local::no_process(to.qpn, {}, true));
  return answer;
}

Answer Delivery::deliver(engine::Process& process, Work work, Request& state, mem::LocalBytes& data,
                         engine::EpochGuard& epoch) {
  const engine::SendWqe& wqe = work.wqe;
  const engine::SendWqe::Datagram& to = wqe.datagram();
  const QpId target = qp_id(to.route.to.device, to.qpn);
  const bool is_one_sided = work.info().remote_right != 0;
  engine::Initiator& initiator = process.initiator(own_.shard());
  if (!epoch.enter(initiator, target, is_one_sided ? std::optional{wqe.remote.rkey} : std::nullopt)) [[unlikely]]
    return {Answer::Kind::kDelayed};
  if (std::exchange(last_process_, process.id()) != process.id()) last_qp_ = {};
  if (const auto refusal = check_arrival(process, last_qp_, to.route.to, to.qpn, qp_.type)) [[unlikely]]
    return *refusal;
  devices_reached_ |= 1U << to.route.to.device;
  if (last_qp_.audited && is_one_sided &&
      !state.announcer.is_heard(initiator,
                                {target, qp_.qpn, wqe.remote.rkey, wqe.remote.address, wqe.length, wqe.opcode},
                                Psn{state.posted_at})) [[unlikely]]
    return {Answer::Kind::kDelayed};

  const uint8_t device = qp_.route.from.device;
  const bool has_ah = (last_qp_.shared->devices_with_ah.load(std::memory_order_acquire) >> device & 1) != 0;
  const Answer answer =
      respond(initiator, last_qp_,
              {to.qkey, {static_cast<AhNumber>(device), has_ah}, qp_.unsolicited_writes != nullptr, qp_.qpn.block()},
              {.opcode = work.opcode,
               .length = work.length,
               .immediate = wqe.immediate,
               .rkey = wqe.remote.rkey,
               .address = wqe.remote.address,
               .source_qpn = qp_.qpn,
               .packets = proto::packets_for(work.length, qp_.attr.path_mtu)},
              data, &state);
  state.ring = &initiator.ring();
  return answer;
}

}  // namespace uroce::srd
