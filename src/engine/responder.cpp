#include "engine/responder.h"

#include "engine/atomics.h"
#include "engine/indirect_keys.h"
#include "engine/loopback.h"
#include "inspect/fault/chaos.h"
#include "proto/timers.h"

namespace uroce::engine {
namespace {

using mem::Direction;
using mem::LocalBytes;

constexpr Reply kAck{Syndrome::kAck, {}};
constexpr Reply kNotReady{Syndrome::kNotReady, {}};

// In its own process, the responder's caller explains. A datagram's sender only warns.
bool is_told_by_transport(const Process& process, const QpView& qp) { return process.is_ours() && qp.is_reliable(); }

Process& memory_owner(const Target& target) { return target.initiator.process(); }

Reply refuse_at(const Target& target, Syndrome syndrome, Status cause) {
  return refuse_request(target.qp_process, target.qp, syndrome, cause);
}

KeyUse remote_use(const Target& target, const Request& request) {
  return {request.rkey,    request.info().remote_right,
          target.pd,       target.qp.id,
          request.address, uint64_t{request.length} + request.still_to_come};
}

ClaimedReceive claim(const Target& target) {
  if (target.arriving) return std::exchange(target.arriving, {});
  if (target.inbox.receives == nullptr) return {};
  return claim_receive(memory_owner(target), target.inbox, target.qp.id);
}

// A card would already have seen a receive whose doorbell has been rung. The owner's engine thread may also have posted
// one since we looked.
[[gnu::cold, gnu::noinline]] Reply find_no_receive(Target target) {
  const shm::ReceiveList* list = target.inbox.receives;
  if (!target.qp.may_have_rings || list == nullptr) return kNotReady;
  const uint32_t followed = list->doorbell_followed;
  if (list->doorbell == followed && (followed == 0 || list->posted == list->head >> 32)) return kNotReady;
  target.qp_process.signal(target.qp.id);
  return {Syndrome::kBusy, {}};
}

void complete(const Target& target, const ClaimedReceive& receive, const shm::ReceiveCqe& cqe, bool solicited) {
  target.initiator.ring().settle();
  if (publish_receive(memory_owner(target), target.inbox.cq, *target.inbox.shared_cq, *receive.wqe, receive.offset,
                      cqe))
    target.initiator.raise_cq_event(target.inbox, solicited);
}

// What is not inlined takes its arguments by value, so that the caller's can stay in registers.

// The completion tells the owner, so there is no event.
[[gnu::cold, gnu::noinline]] Reply fail_receive(Target target, ClaimedReceive receive, ibv_wc_status status,
                                                Reply reply) {
  const diag::ReasonKept while_the_ring_settles;
  record_failure(target.qp_process, target.qp, reply.cause, is_told_by_transport(target.qp_process, target.qp));
  if (!outlives_bad_requests(target.qp.type)) fail_qp(target.qp_process, target.qp);
  complete(target, receive,
           {.qp = target.qp.id,
            .xrc_srq = target.inbox.xrc_srq,
            .status = static_cast<uint8_t>(status),
            .opcode = IBV_WC_RECV,
            .wc_flags = target.inbox.wc_flags},
           true);
  return reply;
}

shm::ReceiveCqe cqe_for(const Target& target, const Request& request) {
  const OpcodeInfo& info = request.info();
  const unsigned flags = request.wc_flags | (info.immediate ? IBV_WC_WITH_IMM : 0) |
                         (info.invalidates ? IBV_WC_WITH_INV : 0) |
                         (request.solicited ? shm::ReceiveCqe::kSolicited : 0);
  return {.qp = target.qp.id,
          .byte_len = request.offset + request.length,
          .immediate = info.immediate || info.invalidates ? request.immediate : 0,
          .source_qpn = request.source_qpn.raw(),
          .source_lid = request.source_lid,
          .xrc_srq = target.inbox.xrc_srq,
          .status = IBV_WC_SUCCESS,
          .opcode = static_cast<uint8_t>(info.operation == Operation::kSend ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM),
          .wc_flags = static_cast<uint8_t>(flags),
          .service_level = request.service_level};
}

// Whether only a system call would reach those bytes from here, and the target could copy them instead.
bool suits_ring(const Target& target, KeyView& key, uint64_t address, uint32_t length) {
  const mem::Stretch& stretch = memory_owner(target).memory().stretch_at(key.region, address);
  return target.may_use_ring && !stretch.is_mapped &&
         address + length <= std::min(stretch.range.end, uint64_t{1} << 48) &&
         key.region.paging == mem::Paging::kPinned;
}

RingFields ring_fields(RingEntry::Kind kind, const Target& target, const KeyView& key, uint64_t address,
                       uint32_t length) {
  return {.address = address, .length = length, .key = key.key, .qp = target.qp.id, .kind = kind};
}

void complete_by_ring(const Target& target, const ClaimedReceive& receive, const Request& request, RingFields fields) {
  const shm::ReceiveCqe cqe = cqe_for(target, request);
  fields.receive = receive.offset;
  fields.immediate = cqe.immediate;
  fields.source_qpn = cqe.source_qpn;
  fields.source_lid = cqe.source_lid;
  fields.service_level = cqe.service_level;
  fields.wc_flags = cqe.wc_flags;
  fields.byte_len = cqe.byte_len;
  target.initiator.ring().add_receive(fields, target.inbox, request.solicited);
  target.initiator.raise_cq_event(target.inbox, request.solicited);
}

template <Direction kDirection>
bool copy_part(Target target, KeyView& key, uint64_t address, mem::Piece piece, LocalBytes& data) {
  LocalBytes part{&piece, LocalBytes::Kind::kRegistered};
  const bool copied = memory_owner(target).memory().copy<kDirection>(key.region, address, piece.size, part);
  if (part.is_gone()) data.note_gone();
  return copied;
}

// The target is offered the first half of each piece. The tail waits for it.
template <Direction kDirection>
[[gnu::noinline]] bool copy_with_help(Target target, KeyView& key, uint64_t address, uint32_t length,
                                      LocalBytes& data) {
  RingWriter& ring = target.initiator.ring();
  for (const uint64_t end = address + length; address != end;) {
    const mem::Piece piece = data.take(std::min<uint64_t>(end - address, CopySharer::kLongest));
    const auto copy = [&](size_t from, size_t to) {
      return copy_part<kDirection>(target, key, address + from, {piece.data + from, to - from}, data);
    };
    const size_t half = round_up(address + piece.size / 2, page_size()) - address;
    if (piece.data != nullptr && piece.size >= CopySharer::kShortest && half < piece.size - mem::kTailBytes &&
        ring.offer_copy(kDirection, address, {piece.data, half}, target.inbox.shared_cq)) {
      const size_t tail = piece.size - (address + piece.size == end ? mem::kTailBytes : 0);
      const bool copied = copy(half, tail);
      const bool helped = ring.finish_offered_copy();
      if (!copied || (!helped && !copy(0, half)) || !copy(tail, piece.size)) return false;
    } else if (!copy(0, piece.size)) {
      return false;
    }
    address += piece.size;
  }
  return true;
}

// The start comes after the rest, and after a pause in which the program can look. No aligned word is torn.
template <Direction kDirection>
[[gnu::cold, gnu::noinline]] bool copy_chaotically(Target target, KeyView& key, uint64_t address, uint32_t length,
                                                   LocalBytes& data) {
  constexpr uint64_t kWord = mem::kTailBytes;
  const bool is_relaxed = (key.access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  if (target.late_copy != nullptr && (kDirection == Direction::kFromOwner || is_relaxed)) {
    *target.late_copy = {key, address};
    return true;
  }
  const auto copy = [&](uint64_t from, uint64_t to, LocalBytes& bytes) {
    return memory_owner(target).memory().copy<kDirection>(key.region, address + from, to - from, bytes);
  };
  const uint64_t body =
      length - (chaos::options.last_word_placed_last && !is_relaxed ? std::min<uint64_t>(length, kWord) : 0);
  const shm::Inflow& inflow = target.qp.shared->inflow;
  chaos::Choice choice{chaos::Freedom::kBytesOutOfOrder, target.qp.generation, inflow.packets};
  const bool fills_packet = kDirection == Direction::kFromOwner && !target.may_use_ring;
  if (body < 2 * kWord || fills_packet || choice.one_in(2)) return copy(0, length, data);

  const uint64_t late = round_down(address + kWord + choice.below(body - kWord), kWord) - address;
  choice.take(target.qp.id, "{} bytes for QP {:#x} were placed before the {} in front of them", body - late,
              target.qp.qpn().raw(), late);
  LocalBytes start = data;
  data.skip(late);
  if (!copy(late, body, data)) return false;
  chaos::pause();
  const bool copied = copy(0, late, start);
  if (start.is_gone()) data.note_gone();
  return copied && copy(body, length, data);
}

template <Direction kDirection>
bool copy_somehow(const Target& target, KeyView& key, uint64_t address, uint32_t length, LocalBytes& data) {
  if (chaos::is_on()) [[unlikely]]
    return copy_chaotically<kDirection>(target, key, address, length, data);
  if (length >= CopySharer::kShortest && suits_ring(target, key, address, length))
    return copy_with_help<kDirection>(target, key, address, length, data);
  return memory_owner(target).memory().copy<kDirection>(key.region, address, length, data);
}

template <Direction kDirection>
Status copy_now(const Target& target, KeyView& key, uint64_t iova, uint32_t length, LocalBytes& data) {
  target.initiator.ring().settle();
  if (copy_somehow<kDirection>(target, key, address_at(key, iova), length, data)) [[likely]]
    return {};
  return data.is_gone() ? local_memory_gone() : memory_gone(key.key, iova);
}

// For a key that does not allow a use directly. It may be indirect.
template <class Visit>
Status follow_key(const Target& target, const KeyUse& use, uint64_t length, Visit visit) {
  target.initiator.use_any_key();
  return for_each_part(memory_owner(target), use, length, [&](const KeyUse& part) {
    KeyView* key = target.initiator.look_up(part);
    return key != nullptr ? visit(*key, part) : key_refusal(memory_owner(target), part);
  });
}

template <Direction kDirection>
[[gnu::cold, gnu::noinline]] Status copy_indirectly(Target target, KeyUse use, uint32_t length, LocalBytes& data) {
  target.late_copy = nullptr;
  return follow_key(target, use, length, [&](KeyView& key, const KeyUse& part) {
    if (key.kind != KeyKind::kNullRegion) return copy_now<kDirection>(target, key, part.iova, part.length, data);
    static constexpr std::array<std::byte, 256> kZeros{};
    for (uint64_t left = part.length, bytes = 0; left != 0; left -= bytes) {
      bytes = std::min<uint64_t>(left, kZeros.size());
      kDirection == Direction::kToOwner ? data.skip(bytes) : data.copy_in(kZeros.data(), bytes);
    }
    return Status{};
  });
}

struct Scattered {
  Status status;
  bool is_complete = false;  // The receive's completion went into the ring with the data.
};

// As on hardware, a key is checked only for the bytes that arrive. `is_whole` if they are all of the message.
Scattered scatter(const Target& target, const ClaimedReceive& receive, std::span<const ibv_sge> sges,
                  const Request& request, uint32_t length, LocalBytes& data, bool is_whole) {
  uint32_t skip = request.offset;
  RingWriter& ring = target.initiator.ring();
  const uint32_t payload = length - (target.qp.type == IBV_QPT_UD ? proto::kNetworkHeaderBytes : 0);
  bool by_ring = is_whole && sges.size() <= RingWriter::kMostParts && !target.inbox.cq.timestamps;
  for (auto sge = sges.begin(); sge != sges.end() && length > 0; ++sge) {
    if (skip >= sge->length) {
      skip -= sge->length;
      continue;
    }
    const uint32_t part = std::min(length, sge->length - skip);
    const uint64_t iova = sge->addr + std::exchange(skip, 0);
    const KeyUse use{sge->lkey, IBV_ACCESS_LOCAL_WRITE, target.inbox.pd, target.qp.id, iova, part};
    KeyView* key = target.initiator.use_key(use);
    if (key == nullptr) [[unlikely]] {
      if (const Status status = copy_indirectly<Direction::kToOwner>(target, use, part, data); !status.ok())
        return {status};
      by_ring = false;
      length -= part;
      continue;
    }
    by_ring = by_ring && key->kind != KeyKind::kNullRegion && suits_ring(target, *key, address_at(*key, iova), part) &&
              (sge != sges.begin() || ring.accepts(length, payload <= RingWriter::kLongestShort));
    length -= part;
    if (by_ring) {
      data.copy_out(ring.data_for(part), part);
      if (data.is_gone()) [[unlikely]]
        return {local_memory_gone()};
      const auto kind = length == 0 ? RingEntry::kSend : RingEntry::kPartOfSend;
      const RingFields fields = ring_fields(kind, target, *key, address_at(*key, iova), part);
      length == 0 ? complete_by_ring(target, receive, request, fields) : ring.add(fields, nullptr);
    } else if (key->kind == KeyKind::kNullRegion) [[unlikely]] {
      data.skip(part);
    } else {
      if (key->region.paging == mem::Paging::kOnDemand) [[unlikely]] {
        const uint32_t needed = target.inbox.srq == SrqId::kNone ? IBV_ODP_SUPPORT_RECV : IBV_ODP_SUPPORT_SRQ_RECV;
        if (const Status paged = check_paging(key->key, target.qp.odp_caps, needed); !paged.ok()) return {paged};
      }
      prepare_to_publish(memory_owner(target), *target.inbox.shared_cq);
      if (const Status status = copy_now<Direction::kToOwner>(target, *key, iova, part, data); !status.ok())
          [[unlikely]]
        return {status};
    }
  }
  return {{}, by_ring};
}

[[gnu::cold, gnu::noinline]] Reply fail_placing(Target target, ClaimedReceive receive, const LocalBytes& data,
                                                Status cause) {
  // The message was cut short at its source, so the receive is not at fault.
  if (data.is_gone()) return fail_receive(target, receive, IBV_WC_REM_ABORT_ERR, {Syndrome::kLocalMemoryGone, cause});
  return fail_receive(target, receive, IBV_WC_LOC_PROT_ERR, {Syndrome::kOperationError, cause});
}

[[gnu::cold, gnu::noinline]] Reply refuse_long_send(Target target, ClaimedReceive receive, const ReceiveSges& sges,
                                                    Request request, LocalBytes& data) {
  // On the wire, the packets that fit would have been placed by now.
  const bool is_datagram = target.qp.type == IBV_QPT_UD;
  const uint64_t fitting =
      is_datagram_type(target.qp.type) ? 0 : round_down(sges.room() - request.offset, proto::mtu_bytes(target.qp.mtu));
  if (const Status placed = scatter(target, receive, sges.get(), request, fitting, data, false).status; !placed.ok())
    return fail_placing(target, receive, data, placed);
  const Status cause = reject(rule::kRecvTooShort, "{} bytes arrived at QP {:#x}{}, whose receive {} holds {}",
                              uint64_t{request.offset} + request.length, target.qp.qpn().raw(),
                              is_datagram ? ", 40 of them for the GRH" : "", receive.wqe->posted.wr_id, sges.room());
  return fail_receive(target, receive, IBV_WC_LOC_LEN_ERR, {Syndrome::kInvalidRequest, cause});
}

Reply place_send(const Target& target, const Request& request, LocalBytes& data) {
  const ClaimedReceive receive = claim(target);
  if (!receive) return find_no_receive(target);
  ReceiveSges sges;
  if (!sges.read(memory_owner(target), receive)) [[unlikely]]
    return fail_placing(target, receive, data, memory_owner(target).garbled("a receive"));
  if (uint64_t{request.offset} + request.length > sges.room()) [[unlikely]]
    return refuse_long_send(target, receive, sges, request, data);
  const bool whole = request.offset == 0 && request.length != 0 && !request.more_follows && !request.info().invalidates;
  const auto [placed, is_complete] = specialised<size_t{1}>(sges.get().size(), [&](size_t count) {
    return scatter(target, receive, sges.get().first(count), request, request.length, data, whole);
  });
  if (!placed.ok()) [[unlikely]]
    return fail_placing(target, receive, data, placed);
  if (is_complete) {
    if (target.initiator.ring().is_probing()) [[unlikely]]
      target.initiator.ring().settle();
    return kAck;
  }
  if (request.more_follows) {
    target.arriving = receive;
    return kAck;
  }
  if (request.info().invalidates) [[unlikely]] {
    // Only this connection could use the window, so there is no other initiator to wait for.
    target.initiator.ring().settle();
    const Status status =
        invalidate_key(memory_owner(target), request.immediate, target.pd, target.qp.id, Invalidator::kPeer);
    if (!status.ok()) return fail_receive(target, receive, IBV_WC_MW_BIND_ERR, {Syndrome::kAccessError, status});
  }
  complete(target, receive, cqe_for(target, request), request.solicited);
  return kAck;
}

Reply reply_after_copy(const Target& target, Status status, const LocalBytes& data) {
  if (status.ok()) [[likely]]
    return kAck;
  return data.is_gone() ? Reply{Syndrome::kLocalMemoryGone, status} : refuse_at(target, Syndrome::kAccessError, status);
}

// An empty request needs no valid key.
template <Direction kDirection>
Reply transfer(const Target& target, const Request& request, LocalBytes& data) {
  if (request.length == 0) return kAck;
  const KeyUse use = remote_use(target, request);
  KeyView* key = target.initiator.use_key(use);
  if (key == nullptr) [[unlikely]]
    return reply_after_copy(target, copy_indirectly<kDirection>(target, use, request.length, data), data);
  RingWriter& ring = target.initiator.ring();
  const uint64_t address = address_at(*key, request.address);
  if (target.waiter != nullptr && suits_ring(target, *key, address, request.length) &&
      ring.accepts(request.length, false)) {
    if (kDirection == Direction::kToOwner) data.copy_out(ring.data_for(request.length), request.length);
    if (data.is_gone()) [[unlikely]]
      return {Syndrome::kLocalMemoryGone, local_memory_gone()};
    const auto kind = kDirection == Direction::kToOwner ? RingEntry::kWrite : RingEntry::kRead;
    ring.add(ring_fields(kind, target, *key, address, request.length), target.waiter);
    ring.name_to_pollers(target.inbox.shared_cq);
    return {Syndrome::kInRing, {}};
  }
  return reply_after_copy(target, copy_now<kDirection>(target, *key, request.address, request.length, data), data);
}

// Its data is in place when it returns, even by the ring: the receiver may be watching the memory and not the CQ. Only
// an unsignalled one may wait for the poll that its event brings; its requester settles the ring before it reports
// more.
Reply place_write_with_immediate(const Target& target, const Request& request, LocalBytes& data) {
  const KeyUse use = remote_use(target, request);
  KeyView* key = request.length == 0 ? nullptr : target.initiator.use_key(use);
  const Status refusal =
      key != nullptr || request.length == 0 ? Status{} : copy_indirectly<Direction::kToOwner>(target, use, 0, data);
  // UC drops a bad request without using up a receive. So does a key that fails before the last packet, since only
  // that one tells of immediate data.
  if (!refusal.ok() && (!target.qp.is_reliable() || request.packets > 1))
    return refuse_at(target, Syndrome::kAccessError, refusal);
  const ClaimedReceive receive = claim(target);
  if (!receive) return find_no_receive(target);
  Status status = refusal;
  if (key != nullptr) {
    RingWriter& ring = target.initiator.ring();
    const uint64_t address = address_at(*key, request.address);
    const uint64_t armed = target.inbox.shared_cq->arming.load().armed;
    const bool may_wait = armed == shm::Arming::kForAny && !request.is_signalled && ring.is_polled();
    if ((may_wait || armed == shm::Arming::kNo) && !target.inbox.cq.timestamps &&
        suits_ring(target, *key, address, request.length) && ring.accepts(request.length, may_wait)) {
      data.copy_out(ring.data_for(request.length), request.length);
      if (data.is_gone()) return fail_placing(target, receive, data, local_memory_gone());
      complete_by_ring(target, receive, request,
                       ring_fields(RingEntry::kWriteWithImmediate, target, *key, address, request.length));
      if (!may_wait) ring.settle();
      return kAck;
    }
    prepare_to_publish(memory_owner(target), *target.inbox.shared_cq);
    status = copy_now<Direction::kToOwner>(target, *key, request.address, request.length, data);
  } else if (refusal.ok() && request.length != 0) {
    status = copy_indirectly<Direction::kToOwner>(target, use, request.length, data);
  }
  if (!status.ok()) [[unlikely]] {
    return data.is_gone() ? fail_placing(target, receive, data, status)
                          : fail_receive(target, receive, IBV_WC_LOC_ACCESS_ERR, {Syndrome::kAccessError, status});
  }
  complete(target, receive, cqe_for(target, request), request.solicited);
  return kAck;
}

[[gnu::noinline]] Reply respond_to_atomic(Target target, Request request, LocalBytes& data) {
  const auto misaligned = [&](uint64_t address) {
    return refuse_at(target, Syndrome::kInvalidRequest,
                     reject(rule::kAtomicAlignment, "address {:#x} is not a multiple of 8", address));
  };
  if (request.address % sizeof(uint64_t) != 0) return misaligned(request.address);
  KeyUse use = remote_use(target, request);
  KeyView* key = target.initiator.use_key(use);
  if (key == nullptr) {
    const Status found = follow_key(target, KeyUse{use}, use.length, [&](KeyView& inner, const KeyUse& part) {
      key = &inner;
      use = part;
      return part.length == sizeof(uint64_t) && inner.kind == KeyKind::kRegion
                 ? Status{}
                 : reject(rule::kIndirectKey, "the word at {:#x} of rkey {:#x} is not in one piece of memory",
                          request.address, request.rkey);
    });
    if (!found.ok()) return refuse_at(target, Syndrome::kAccessError, found);
  }
  const uint64_t address = address_at(*key, use.iova);
  if (address % sizeof(uint64_t) != 0) return misaligned(address);
  if (key->region.paging == mem::Paging::kOnDemand && request.info().is_atomic()) {
    if (const Status paged = check_paging(key->key, target.qp.odp_caps, IBV_ODP_SUPPORT_ATOMIC); !paged.ok())
      return refuse_at(target, Syndrome::kAccessError, paged);
  }

  target.initiator.ring().settle();
  const Atomic atomic{request.info().operation, request.operand, request.swap};
  uint64_t found = 0;
  switch (run_atomic(target.initiator, *key, address, atomic, found)) {
    case AtomicOutcome::kDone: break;
    case AtomicOutcome::kMemoryGone:
      return refuse_at(target, Syndrome::kAccessError, memory_gone(request.rkey, request.address));
    case AtomicOutcome::kBusy: return {Syndrome::kBusy, {}};
    case AtomicOutcome::kNeedsOwner:
      return {ask_owner(target.initiator, use, atomic) ? Syndrome::kProxied : Syndrome::kBusy, {}};
  }
  if (request.info().fetches()) data.put(found);
  return data.is_gone() ? Reply{Syndrome::kLocalMemoryGone, local_memory_gone()} : kAck;
}

// Once earlier writes are in place, that leaves the key to check. A length of 0 means the whole region.
[[gnu::noinline]] Reply respond_to_flush(Target target, Request request) {
  constexpr uint64_t kToPersistence = 2;
  if ((request.swap & kToPersistence) != 0) {
    return refuse_at(target, Syndrome::kAccessError,
                     reject(rule::kKeyRight,
                            "rkey {:#x} lacks IBV_ACCESS_FLUSH_PERSISTENT, as there is no persistent memory\n  fix: "
                            "flush with IBV_FLUSH_GLOBAL",
                            request.rkey));
  }
  target.initiator.ring().settle();
  KeyUse use = remote_use(target, request);
  if (KeyView region{}; use.length == 0 && region.read(memory_owner(target), use.key)) use.iova = region.iova;
  return target.initiator.use_key(use) != nullptr
             ? kAck
             : refuse_at(target, Syndrome::kAccessError, key_refusal(memory_owner(target), use));
}

Reply carry_out_request(const Target& target, const Request& request, LocalBytes& data) {
  const OpcodeInfo& info = request.info();
  const QpView& qp = target.qp;
  if (info.needs_read_depth() && request.reads_in_flight > qp.read_depth) [[unlikely]] {
    return refuse_at(
        target, Syndrome::kInvalidRequest,
        reject(rule::kReadDepth, "{} READs and atomics are in flight, and max_dest_rd_atomic of QP {:#x} is {}",
               request.reads_in_flight, qp.qpn().raw(), qp.read_depth));
  }
  if ((qp.access & info.remote_right) != info.remote_right) [[unlikely]] {
    return refuse_at(target, Syndrome::kInvalidRequest,
                     reject(rule::kQpRight, "qp_access_flags of QP {:#x} is {:#x}, which lacks IBV_ACCESS_{}",
                            qp.qpn().raw(), qp.access, name_of_right(info.remote_right)));
  }
  switch (info.operation) {
    case Operation::kSend: return place_send(target, request, data);
    case Operation::kWrite:
      return info.immediate ? place_write_with_immediate(target, request, data)
                            : transfer<Direction::kToOwner>(target, request, data);
    case Operation::kRead: return transfer<Direction::kFromOwner>(target, request, data);
    case Operation::kFlush: return respond_to_flush(target, request);
    default: return respond_to_atomic(target, request, data);
  }
}

constexpr auto kAddAlone = [](std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
};

template <class Add>
void count_inflow(shm::Inflow& inflow, const Request& request, Add add) {
  const OpcodeInfo& info = request.info();
  const uint32_t messages = !request.more_follows && request.still_to_come == 0 ? 1 : 0;
  add(inflow.messages, messages);
  add(inflow.packets, info.carries_data() ? request.packets : messages);
  if (info.carries_data() || info.fetches()) add(info.fetches() ? inflow.bytes_served : inflow.bytes, request.length);
}

[[gnu::cold, gnu::noinline]] Reply refuse_for_want_of_receive(Target target) {
  return refuse_at(target, Syndrome::kOperationError,
                   reject(rule::kNoReceive,
                          "QP {:#x} had no receive posted, and iWARP has no RNR retries\n  fix: post the receive "
                          "before the peer can send",
                          target.qp.qpn().raw()));
}

shm::PortCounters& counters_of(const Process& process, Endpoint port) {
  return process.header().ports[port.device % kMaxDevices][port.port];
}

}  // namespace

Reply respond_to_one_of_many(const Target& target, const Request& request, LocalBytes& data, QpBlock runner) noexcept {
  const Reply reply = carry_out_request(target, request, data);
  if (!is_accepted(reply.syndrome)) [[unlikely]]
    return reply;
  SharedQp& shared = *target.qp.shared;
  QpBlock first = shared.first_sender.load(std::memory_order_relaxed);
  if (first == runner || (first == QpBlock{} && shared.first_sender.compare_exchange_strong(first, runner))) {
    count_inflow(shared.inflow, request, kAddAlone);
  } else {
    count_inflow(shared.inflow_of_others, request,
                 [](std::atomic<uint64_t>& counter, uint64_t amount) { counter += amount; });
  }
  return reply;
}

Reply respond(const Target& target, const Request& request, LocalBytes& data) noexcept {
  const Reply reply = carry_out_request(target, request, data);
  if (is_accepted(reply.syndrome)) [[likely]] {
    count_inflow(target.qp.shared->inflow, request, kAddAlone);  // A connected QP has one requester.
  } else if (reply.syndrome == Syndrome::kNotReady && target.qp.iwarp) {
    return refuse_for_want_of_receive(target);
  }
  return reply;
}

[[gnu::noinline]] void fail_for_request(const Process& process, QpRef qp, Syndrome syndrome, Status cause,
                                        bool explained) noexcept {
  record_failure(process, qp, cause, explained);
  const ibv_event_type otherwise = syndrome == Syndrome::kOperationError ? IBV_EVENT_QP_FATAL : IBV_EVENT_QP_REQ_ERR;
  if (stop_receiving(qp.shared))
    raise_event(process, qp.shared, qp.id, syndrome == Syndrome::kAccessError ? IBV_EVENT_QP_ACCESS_ERR : otherwise);
}

[[gnu::noinline]] Reply refuse_request(const Process& process, const QpView& qp, Syndrome syndrome,
                                       Status cause) noexcept {
  if (qp.is_reliable() && !qp.is_repeating)
    fail_for_request(process, qp, syndrome, cause, is_told_by_transport(process, qp));
  return {syndrome, cause};
}

Status refuse_pkey(const Process& process, Endpoint port, QueueNumber qpn, Pkey expected, Pkey sent) noexcept {
  ++counters_of(process, port).bad_pkeys;
  return reject(rule::kPkeyMismatch, "P_Key {:#x} does not match {:#x} of QP {:#x}", sent.raw(), expected.raw(),
                qpn.raw());
}

Arrival check_arrival(const Process& process, QpView& qp, QpId id, ibv_qp_type type, std::optional<Endpoint> port,
                      Pkey pkey) noexcept {
  constexpr std::string_view kAdviceOnFailedPeer =
      "\n  fix: look at the peer: it has disconnected, or had an error of its own";
  const auto dropped = [](Status cause) { return Arrival{Arrival::Kind::kDropped, cause}; };
  const uint32_t qpn = qpn_of(id).raw();
  // The state comes first: whoever makes a QP ready to receive publishes its configuration before that.
  ibv_qp_state state = qp.shared != nullptr && qp.id == id ? qp.shared->state.load() : IBV_QPS_RESET;
  for (int looks = 0; qp.id != id || !qp.is_current(); ++looks) {
    const shm::Reading reading = looks < 2 ? qp.read(process, id) : shm::Reading::kChanging;
    if (reading == shm::Reading::kChanging) return {Arrival::Kind::kDelayed, {}};
    if (reading == shm::Reading::kEmpty) return dropped(reject(rule::kPeerAbsent, "there is no QP {:#x}", qpn));
    if (reading != shm::Reading::kSound) return dropped(process.garbled("a QP"));
    state = qp.shared->state;
  }
  if (!can_receive(state)) [[unlikely]] {
    return dropped(qp.shared->state.is_garbage() ? process.garbled("a QP's state")
                                                 : reject(rule::kPeerState, "QP {:#x} is in {}{}", qpn, name_of(state),
                                                          state == IBV_QPS_ERR ? kAdviceOnFailedPeer : ""));
  }
  if (qp.type != type) [[unlikely]]
    return dropped(reject(rule::kPeerAbsent, "QP {:#x} is {}, not {}\n  fix: connect QPs of one type", qpn,
                          name_of(qp.type), name_of(type)));
  if (qp.unplugged) [[unlikely]]
    return dropped(reject(rule::kPortDown, "the port of QP {:#x} is down", qpn));
  if (port && qp.port != *port) [[unlikely]]
    return dropped(reject(rule::kPeerAddress, "QP {:#x} is on another port than the destination GID", qpn));
  if (!qp.pkey.admits(pkey)) [[unlikely]]
    return dropped(refuse_pkey(process, qp.port, qp.qpn(), qp.pkey, pkey));
  return {Arrival::Kind::kArrives, {}};
}

Reply place_datagram(Initiator& initiator, const QpView& qp, const Datagram& datagram,
                     const proto::NetworkHeader& header, LocalBytes& data) noexcept {
  if (qp.qkey != datagram.qkey) {
    ++counters_of(initiator.process(), qp.port).bad_qkeys;
    return {Syndrome::kAccessError, reject(rule::kQkeyMismatch, "Q_Key {:#x} is not {:#x} of QP {:#x}", datagram.qkey,
                                           qp.qkey, qp.qpn().raw())};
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
  if (qp.infiniband) {
    request.wc_flags = datagram.without_grh ? 0 : IBV_WC_GRH;
    request.service_level = datagram.service_level;
    request.source_lid = lid_at(header.source);
  }
  ClaimedReceive arriving;
  const Reply reply =
      place_send({initiator.process(), qp, initiator, qp.own_inbox, qp.pd, arriving, true}, request, data);
  if (reply.syndrome == Syndrome::kAck) {
    ++qp.shared->inflow.messages;
    ++qp.shared->inflow.packets;
    qp.shared->inflow.bytes += datagram.length;
  }
  if (reply.syndrome != Syndrome::kNotReady && reply.syndrome != Syndrome::kBusy) return reply;
  return {
      reply.syndrome,
      reject(rule::kNoReceive, "QP {:#x} has no receive posted{}", qp.qpn().raw(),
             reply.syndrome == Syndrome::kBusy ? " but those that its process has yet to take from their ring" : "")};
}

Status check_dc_key(const QpView& dct, uint64_t key) noexcept {
  if (key == dct.dc_key) return {};
  return reject(rule::kDcKey, "DC key {:#x} is not that of DCT {:#x}", key, dct.qpn().raw());
}

}  // namespace uroce::engine
