#include "engine/responder.h"

#include "diag/explain.h"
#include "engine/errands.h"
#include "engine/failure.h"
#include "engine/loopback.h"
#include "engine/names.h"
#include "proto/timers.h"

namespace uroce::engine {
namespace {

using mem::LocalBytes;

constexpr Reply kAck{Syndrome::kAck, {}};
constexpr Reply kNotReady{Syndrome::kNotReady, {}};

bool is_reliable(const QpContext& qp) { return qp.type == IBV_QPT_RC || qp.type == IBV_QPT_XRC_RECV; }

bool stop_receiving(QpContext& qp) {
  for (ibv_qp_state state = qp.state; can_receive(state);) {
    if (qp.state.compare_exchange_weak(state, IBV_QPS_ERR)) return true;
  }
  return false;
}

// In its own process, the responder's caller explains. A datagram's sender only warns.
bool is_told_by_transport(const Process& process, const QpContext& qp) { return process.is_ours() && is_reliable(qp); }

Reply refuse_at(const Target& target, Syndrome syndrome, Status cause) {
  return refuse_request(target.qp_process, target.qp, syndrome, cause);
}

Status memory_gone(uint32_t key, uint64_t iova) {
  return reject(rule::kMemoryGone, "key {:#x} is valid, but nothing usable is mapped at {:#x}", key, iova);
}

KeyUse remote_use(const Target& target, const Request& request) {
  return {request.rkey,    request.info().remote_right,
          target.pd,       target.qp.qpn,
          request.address, uint64_t{request.length} + request.still_to_come};
}

RecvWqe* claim(const Target& target, Initiator initiator) {
  if (target.arriving != nullptr) return std::exchange(target.arriving, nullptr);
  if (target.inbox.list == Offset::kNone) return nullptr;
  prepare_to_publish(target.process, target.process.shared().cqs[target.inbox.cq]);
  return claim_receive(target.process, target.inbox, initiator.peer_id,
                       target.qp.type == IBV_QPT_RC ? target.qp.qpn.index() : 0);
}

// The completion tells the owner, so there is no event.
[[gnu::cold]] Reply fail_receive(const Target& target, RecvWqe& receive, ibv_wc_status status, Reply reply) {
  record_failure(target.qp_process, target.qp, reply.cause, is_told_by_transport(target.qp_process, target.qp));
  fail_qp(target.qp_process, target.qp);
  complete_receive(target.process, target.inbox, receive, {status, target.qp.qpn});
  return reply;
}

void finish_receive(const Target& target, RecvWqe& receive, const Request& request, const Pocket* pocket = nullptr) {
  const OpcodeInfo& info = request.info();
  const unsigned flags =
      request.wc_flags | (info.immediate ? IBV_WC_WITH_IMM : 0) | (info.invalidates ? IBV_WC_WITH_INV : 0);
  complete_receive(target.process, target.inbox, receive,
                   {.status = IBV_WC_SUCCESS,
                    .qpn = target.qp.qpn,
                    .opcode = info.operation == Operation::kSend ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                    .byte_len = request.offset + request.length,
                    .immediate = info.immediate || info.invalidates ? request.immediate : 0,
                    .source_qpn = request.source_qpn,
                    .wc_flags = static_cast<uint8_t>(flags),
                    .service_level = request.service_level,
                    .source_lid = request.source_lid,
                    .solicited = request.solicited,
                    .pocket = pocket});
}

// As on hardware, a key is checked only for the bytes that arrive.
Status scatter(const Target& target, std::span<const ibv_sge> sges, uint32_t skip, uint32_t length, LocalBytes& data) {
  SharedMemory& shared = target.process.shared();
  for (auto sge = sges.begin(); length > 0; ++sge) {
    if (skip >= sge->length) {
      skip -= sge->length;
      continue;
    }
    const uint32_t part = std::min(length, sge->length - skip);
    const uint64_t iova = sge->addr + std::exchange(skip, 0);
    const KeyUse use{sge->lkey, IBV_ACCESS_LOCAL_WRITE, target.inbox.pd, target.qp.qpn, iova, part};
    const Mkey* key = look_up(shared, use);
    if (key == nullptr) [[unlikely]]
      return key_refusal(shared, use);
    if (key->kind == KeyKind::kNullRegion) [[unlikely]] {
      data.skip(part);
    } else if (!target.process.memory().write(place_of(shared, *key, iova, part), data)) [[unlikely]] {
      return memory_gone(sge->lkey, iova);
    }
    length -= part;
  }
  return {};
}

// Null for a message that must be scattered, or can be with no system call.
const Pocket* put_in_pocket(const Target& target, Initiator initiator, const RecvWqe& receive, const Request& request,
                            LocalBytes& data) {
  const bool whole = request.offset == 0 && !request.more_follows && !request.info().invalidates;
  if (request.length > Pocket::kLongestShort || request.length == 0 || !whole || receive.sge_count != 1) return nullptr;
  const ibv_sge& sge = receive.first_sge;
  SharedMemory& shared = target.process.shared();
  const Mkey* key =
      look_up(shared, {sge.lkey, IBV_ACCESS_LOCAL_WRITE, target.inbox.pd, target.qp.qpn, sge.addr, request.length});
  Pockets pockets{target.process, initiator};
  if (key == nullptr || !takes_pockets(*key) || !pockets.make_room(request.length)) return nullptr;
  Pocket& pocket = pockets.take(sge.lkey, place_of(shared, *key, sge.addr, request.length).address, request.length);
  data.copy_out(pocket.bytes(), request.length);
  return &pocket;
}

Reply place_send(const Target& target, Initiator initiator, const Request& request, LocalBytes& data) {
  RecvWqe* receive = claim(target, initiator);
  if (receive == nullptr) return kNotReady;
  const std::span sges{receive->sges(), receive->sge_count};
  uint64_t room = 0;
  for (const ibv_sge& sge : sges) room += sge.length;
  const uint64_t arrived = uint64_t{request.offset} + request.length;
  if (arrived > room) [[unlikely]] {
    // On the wire, the packets that fit would have been placed by now.
    const uint64_t fitting =
        target.qp.type == IBV_QPT_UD ? 0 : round_down(room - request.offset, proto::mtu_bytes(target.qp.attr.path_mtu));
    if (const Status placed = scatter(target, sges, request.offset, fitting, data); !placed.ok())
      return fail_receive(target, *receive, IBV_WC_LOC_PROT_ERR, {Syndrome::kOperationError, placed});
    const Status cause = reject(rule::kRecvTooShort, "{} bytes arrived at QP {:#x}{}, whose receive {} holds {}",
                                arrived, target.qp.qpn.raw(),
                                target.qp.type == IBV_QPT_UD ? ", 40 of them for the GRH" : "", receive->wr_id, room);
    return fail_receive(target, *receive, IBV_WC_LOC_LEN_ERR, {Syndrome::kInvalidRequest, cause});
  }
  const Pocket* pocket = put_in_pocket(target, initiator, *receive, request, data);
  const Status placed = pocket != nullptr ? Status{} : scatter(target, sges, request.offset, request.length, data);
  if (!placed.ok()) [[unlikely]]
    return fail_receive(target, *receive, IBV_WC_LOC_PROT_ERR, {Syndrome::kOperationError, placed});
  if (request.more_follows) {
    target.arriving = receive;
    return kAck;
  }
  if (request.info().invalidates) [[unlikely]] {
    // Only this connection could use the window, so there is no other initiator to wait for.
    const Status status = invalidate_window(target.process.shared(), request.immediate, target.pd, target.qp.qpn);
    if (!status.ok()) return fail_receive(target, *receive, IBV_WC_MW_BIND_ERR, {Syndrome::kAccessError, status});
  }
  finish_receive(target, *receive, request, pocket);
  return kAck;
}

// An empty request needs no valid key.
Status transfer(const Target& target, const Request& request, LocalBytes& data) {
  if (request.length == 0) return {};
  SharedMemory& shared = target.process.shared();
  const KeyUse use = remote_use(target, request);
  const Mkey* key = look_up(shared, use);
  if (key == nullptr) [[unlikely]]
    return key_refusal(shared, use);
  const mem::Place place = place_of(shared, *key, request.address, request.length);
  mem::AddressSpace& memory = target.process.memory();
  const bool copied =
      request.info().operation == Operation::kWrite ? memory.write(place, data) : memory.read(place, data);
  return copied ? Status{} : memory_gone(request.rkey, request.address);
}

Reply place_write_with_immediate(const Target& target, Initiator initiator, const Request& request, LocalBytes& data) {
  // UC drops a bad request without using up a receive.
  if (!is_reliable(target.qp) && request.length != 0 &&
      look_up(target.process.shared(), remote_use(target, request)) == nullptr) {
    return {Syndrome::kAccessError, key_refusal(target.process.shared(), remote_use(target, request))};
  }
  RecvWqe* receive = claim(target, initiator);
  if (receive == nullptr) return kNotReady;
  if (const Status status = transfer(target, request, data); !status.ok()) [[unlikely]]
    return fail_receive(target, *receive, IBV_WC_LOC_ACCESS_ERR, {Syndrome::kAccessError, status});
  finish_receive(target, *receive, request);
  return kAck;
}

Reply ask_owner(const Target& target, Initiator initiator, const Request& request) {
  Errand& errand = initiator.epoch_at(target.process).errand;
  if (errand.state != Errand::State::kIdle) return {Syndrome::kOwnerBusy, {}};
  errand.opcode = request.opcode;
  errand.qpn = target.qp.qpn;
  errand.pd = target.pd;
  errand.rkey = request.rkey;
  errand.address = request.address;
  errand.operand = request.operand;
  errand.swap = request.swap;
  errand.state = Errand::State::kRequested;
  target.process.signal(Subject::kEpoch, initiator.epoch_index());
  return {Syndrome::kOwnerWorking, {}};
}

Reply run_atomic(const Target& target, Initiator initiator, const Request& request, LocalBytes& data) {
  const auto misaligned = [&](uint64_t address) {
    return refuse_at(target, Syndrome::kInvalidRequest,
                     reject(rule::kAtomicAlignment, "address {:#x} is not a multiple of 8", address));
  };
  if (request.address % sizeof(uint64_t) != 0) return misaligned(request.address);
  SharedMemory& shared = target.process.shared();
  const Mkey* key = look_up(shared, remote_use(target, request));
  if (key == nullptr)
    return refuse_at(target, Syndrome::kAccessError, key_refusal(shared, remote_use(target, request)));
  const mem::Place place = place_of(shared, *key, request.address, request.length);
  if (place.address % sizeof(uint64_t) != 0) return misaligned(place.address);

  std::byte* word = target.process.memory().mapped(place);
  if (word == nullptr) {
    if (!target.process.is_ours()) return ask_owner(target, initiator, request);
    if (!mem::fault_in({place.address, place.address + place.size}, true)) {
      return refuse_at(target, Syndrome::kAccessError, memory_gone(request.rkey, request.address));
    }
    word = pointer_to(place.address);
  }
  const uint64_t found = apply_atomic(word, request.info().operation, request.operand, request.swap);
  if (request.info().fetches()) data.put(found);
  return kAck;
}

// Earlier writes are already visible, which leaves the key to check. A length of 0 means the whole region.
Reply check_flush(const Target& target, const Request& request) {
  const SharedMemory& shared = target.process.shared();
  KeyUse use = remote_use(target, request);
  if (use.length == 0) use.iova = shared.keys[key_index(use.key)].iova;
  return look_up(shared, use) != nullptr ? kAck : refuse_at(target, Syndrome::kAccessError, key_refusal(shared, use));
}

PortCounters& counters_of(const Process& process, const QpContext& qp) {
  return process.shared().ports[qp.route.from.device][qp.route.from.port];
}

Reply carry_out_request(const Target& target, Initiator initiator, const Request& request, LocalBytes& data) {
  const OpcodeInfo& info = request.info();
  if ((target.qp.attr.qp_access_flags & info.remote_right) != info.remote_right) [[unlikely]] {
    return refuse_at(
        target, Syndrome::kInvalidRequest,
        reject(rule::kQpRight, "QP {:#x} lacks IBV_ACCESS_{}", target.qp.qpn.raw(), name_of_right(info.remote_right)));
  }
  switch (info.operation) {
    case Operation::kSend: return place_send(target, initiator, request, data);
    case Operation::kWrite:
      if (info.immediate) return place_write_with_immediate(target, initiator, request, data);
      [[fallthrough]];
    case Operation::kRead: {
      const Status status = transfer(target, request, data);
      return status.ok() ? kAck : refuse_at(target, Syndrome::kAccessError, status);
    }
    case Operation::kFlush: return check_flush(target, request);
    default: return run_atomic(target, initiator, request, data);
  }
}

}  // namespace

Reply respond(const Target& target, Initiator initiator, const Request& request, LocalBytes& data) noexcept {
  const Reply reply = carry_out_request(target, initiator, request, data);
  if (reply.syndrome == Syndrome::kAck || reply.syndrome == Syndrome::kOwnerWorking) [[likely]]
    target.qp.inflow.count_alone(request.info(), request.length,
                                 proto::packets_for(request.length, target.qp.attr.path_mtu),
                                 !request.more_follows && request.still_to_come == 0);
  return reply;
}

Reply refuse_request(const Process& process, QpContext& qp, Syndrome syndrome, Status cause) noexcept {
  if (!is_reliable(qp)) return {syndrome, cause};
  record_failure(process, qp, cause, is_told_by_transport(process, qp));
  if (stop_receiving(qp))
    process.raise_event(qp, syndrome == Syndrome::kAccessError ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
  return {syndrome, cause};
}

bool fail_qp(const Process& process, QpContext& qp) noexcept {
  const bool stopped = stop_receiving(qp);
  if (stopped) process.signal(Subject::kQp, qp.qpn.index());
  return stopped;
}

Status refuse_pkey(const Process& process, const QpContext& qp, Pkey sent) noexcept {
  ++counters_of(process, qp).bad_pkeys;
  return reject(rule::kPkeyMismatch, "P_Key {:#x} does not match {:#x} of QP {:#x}", sent.raw(), qp.pkey.raw(),
                qp.qpn.raw());
}

Status place_datagram(Process& process, QpContext& qp, Initiator initiator, const Datagram& datagram,
                      const proto::NetworkHeader& header, LocalBytes& data) noexcept {
  if (qp.attr.qkey != datagram.qkey) {
    ++counters_of(process, qp).bad_qkeys;
    return reject(rule::kQkeyMismatch, "Q_Key {:#x} is not {:#x} of QP {:#x}", datagram.qkey, qp.attr.qkey,
                  qp.qpn.raw());
  }
  // On RoCE, ConnectX reports the kind of network header in wc.sl, and UCX depends on it.
  const uint8_t header_kind = header.is_grh ? 0 : (header.travels_in_ipv4() ? 2 : 1);
  Request request{.opcode = datagram.opcode,
                  .solicited = datagram.solicited,
                  .wc_flags = IBV_WC_GRH,
                  .service_level = header_kind,
                  .length = proto::kNetworkHeaderBytes + datagram.length,
                  .immediate = datagram.immediate,
                  .source_qpn = datagram.source};
  if (qp.route.infiniband) {
    request.wc_flags = datagram.without_grh ? 0 : IBV_WC_GRH;
    request.service_level = datagram.service_level;
    request.source_lid = lid_of(loopback_port_with(header.source).value_or(kNetdevPort));
  }
  RecvWqe* arriving = nullptr;
  const Reply reply = place_send({process, qp, process, qp.inbox, qp.pd, arriving}, initiator, request, data);
  if (reply.syndrome == Syndrome::kAck) {
    ++qp.inflow.messages;
    ++qp.inflow.segments;
    qp.inflow.bytes += datagram.length;
  }
  return reply.syndrome == Syndrome::kNotReady
             ? reject(rule::kNoReceive, "QP {:#x} has no receive posted", qp.qpn.raw())
             : reply.cause;
}

}  // namespace uroce::engine
