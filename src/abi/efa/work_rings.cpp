#include "abi/efa/work_rings.h"

#include "abi/efa/send_entry.h"
#include "abi/ibverbs/watched.h"

namespace uroce::abi::efa {
namespace {

using proto::EfaStatus;

uint32_t descriptors_for(const ibv_qp_cap& cap) {
  return cap.max_recv_wr == 0 ? 0 : std::bit_ceil(cap.max_recv_wr * cap.max_recv_sge);
}

uint32_t* as_plain(std::atomic<uint32_t>& doorbell) { return reinterpret_cast<uint32_t*>(&doorbell); }

// What the card says of an entry that libefa would have refused.
EfaStatus status_for(Status cause) {
  const auto is = [&](const auto&... rules) { return ((cause.broken->id == rules.id) || ...); };
  if (is(rule::kSendOpcode)) return EfaStatus::kUnsupportedOperation;
  if (is(rule::kSendAh)) return EfaStatus::kInvalidAh;
  if (is(rule::kSendLength, rule::kSendInlineLimit, rule::kSendSgeLimit)) return EfaStatus::kBadLength;
  return EfaStatus::kInternalError;
}

}  // namespace

WorkRings::Ring::Ring(uint32_t count, uint32_t bytes_of_each)
    : entries(count),
      entry_bytes(bytes_of_each),
      memory(count == 0 ? Mapping{} : Mapping::anonymous(size_t{count} * bytes_of_each)) {}

efadv::WqAttr WorkRings::Ring::describe(uint32_t* doorbell, uint32_t max_batch) const {
  return {.buffer = reinterpret_cast<uint8_t*>(memory.data()),
          .entry_size = entry_bytes,
          .num_entries = entries,
          .doorbell = doorbell,
          .max_batch = max_batch};
}

WorkRings::WorkRings(verbs::Qp& qp)
    : qp_(qp),
      sends_(qp.capacity().max_send_wr, qp.sender().entry_bytes()),
      receives_(descriptors_for(qp.capacity()), sizeof(ReceiveDescriptor)),
      watch_(qp.owner().runtime().doorbells(), *this, progress::DoorbellWatcher::Kind::kOfWorkQueue) {
  // Each descriptor may be a receive of its own.
  if (receives_.entries > qp.capacity().max_recv_wr) qp.receives()->resize(receives_.entries);
}

// The card cannot take a whole send queue at one doorbell.
efadv::WqAttr WorkRings::describe_sends() const {
  return sends_.describe(as_plain(send_doorbell_), std::max(sends_.entries, 2U) - 1);
}

// This doorbell is in shared memory, so that a sender can tell a receive that we have yet to see from none.
efadv::WqAttr WorkRings::describe_receives() const {
  return receives_.describe(as_plain(qp_.receives()->list().doorbell), receives_.entries);
}

void WorkRings::rewind() {
  send_doorbell_ = sends_.taken = receives_.taken = 0;
  has_failed_ = false;
}

// Receives come first, since the answer to a send may need one.
bool WorkRings::look() {
  const uint32_t before = sends_.taken + receives_.taken;
  shm::ReceiveList& list = qp_.receives()->list();
  const uint32_t doorbell = list.doorbell.load(std::memory_order_acquire);
  for (uint32_t rung = rung_in(receives_, doorbell, "receive"); rung != 0;) {
    const uint32_t descriptors = take_receive(rung);
    receives_.taken += descriptors;
    rung = descriptors == 0 ? 0 : rung - descriptors;
  }
  if (list.doorbell_followed != doorbell) list.doorbell_followed = doorbell;
  for (uint32_t rung = rung_in(sends_, send_doorbell_.load(std::memory_order_acquire), "send");
       rung != 0 && take_send(); --rung)
    ++sends_.taken;
  return sends_.taken + receives_.taken != before;
}

// A doorbell holds the count of all entries ever written, of which the card reads 16 bits.
uint32_t WorkRings::rung_in(const Ring& ring, uint32_t doorbell, std::string_view name) {
  const auto rung = static_cast<uint16_t>(doorbell - ring.taken);
  if (rung > ring.entries && !has_failed_) {
    fail(reject(rule::kRingEntry,
                "the doorbell holds {}, which is {} past the last entry taken, and the ring has {}\n  fix: ring it "
                "with the count of all entries written since the QP was reset",
                doorbell, rung, ring.entries),
         name);
  }
  return has_failed_ ? 0 : rung;
}

// False if it has to wait for room.
bool WorkRings::take_send() {
  std::array<std::byte, 2 * verbs::kNarrowEntryBytes> copy;
  std::memcpy(copy.data(), sends_.entry(), sends_.entry_bytes);
  DecodedSend send;
  Status status = decode_send(std::span{copy}.first(sends_.entry_bytes), sends_.taken / sends_.entries % 2 != 0, send);
  if (status.ok()) {
    send.wr.wr.ud.ah = qp_.owner().runtime().srd().addresses().find(qp_.qp_context().pd, send.ah);
    if (send.wr.wr.ud.ah == nullptr) {
      status = reject(rule::kSendAh,
                      "ah is {}, and the QP's PD has no address handle with that number\n  fix: write the number that "
                      "efadv_query_ah gives",
                      static_cast<unsigned>(send.ah));
    }
  }
  if (ibv_send_wr* wr = &send.wr; status.ok()) {
    if (inspect::Audit* audit = running_audit()) audit->before_posting(wr);
    status = qp_.sender().post(wr, verbs::Sender::Via::kRing, nullptr);
  }
  return status.ok() || qp_.sender().post_failure(send.wr.wr_id, status_for(status), status);
}

// Gives the number of descriptors that it took, which is 0 if the rest of the receive has yet to be rung.
uint32_t WorkRings::take_receive(uint32_t rung) {
  std::array<ibv_sge, kSgeCeiling> sges;
  ibv_recv_wr receive{.sg_list = sges.data()};
  for (bool is_last = false; !is_last; ++receive.num_sge) {
    const auto count = static_cast<uint32_t>(receive.num_sge);
    if (count == qp_.capacity().max_recv_sge)
      return fail(
                 reject(
                     rule::kRecvSgeLimit,
                     "descriptor {} begins a receive, and none of the {} that the QP allows it (max_recv_sge) has LAST",
                     receives_.taken % receives_.entries, count),
                 "receive"),
             0;
    if (count == rung) return 0;
    ReceiveDescriptor descriptor{};
    std::memcpy(&descriptor, receives_.entry(count), sizeof descriptor);
    if (count == 0 && (descriptor.key_and_flags & ReceiveDescriptor::kFirst) == 0)
      return fail(reject(rule::kRingEntry, "descriptor {} begins a receive, and lacks FIRST",
                         receives_.taken % receives_.entries),
                  "receive"),
             0;
    receive.wr_id = descriptor.request_id;
    sges.at(count) = {descriptor.address, descriptor.length, engine::whole_key(descriptor.key_and_flags)};
    is_last = (descriptor.key_and_flags & ReceiveDescriptor::kLast) != 0;
  }
  const Status status = post_from_ring(qp_, receive, [&](ibv_recv_wr*& wr) { return qp_.post_receives(wr, true); });
  if (status.ok()) return receive.num_sge;
  return fail(status, "receive"), 0;
}

void WorkRings::fail(Status cause, std::string_view ring) {
  has_failed_ = true;
  qp_.fail_on_ring(cause, ring);
}

}  // namespace uroce::abi::efa
