// Accepts a request at its target QP and places its data: rights, depth, receive, key, bounds, completion.
// Every transport calls it, during an epoch in the target: one with whole messages, the other with each packet.
#pragma once

#include "diag/explain.h"
#include "engine/failure.h"
#include "engine/initiator.h"
#include "engine/names.h"
#include "engine/opcodes.h"
#include "engine/receive_list.h"
#include "mem/local_bytes.h"

namespace uroce::engine {

struct Request {
  uint8_t opcode;
  bool solicited;
  uint8_t wc_flags;
  uint8_t service_level;
  uint32_t length;
  uint32_t immediate;  // Or the key to invalidate.
  uint32_t rkey;
  uint64_t address;
  uint64_t operand;
  uint64_t swap;
  QueueNumber source_qpn;
  uint32_t reads_in_flight = 1;  // READs and atomics that were sent before any of them was answered, with this one.
  uint32_t packets = 1;          // That it would take on the wire.

  bool is_signalled = true;  // Else the requester cannot tell yet whether its data is in place.

  // A packet is `length` bytes of its message, from `offset`. `address` is where those bytes go.
  uint32_t offset = 0;
  uint32_t still_to_come = 0;  // Of a WRITE or READ, so that its first packet checks the whole range.
  bool more_follows = false;
  uint16_t source_lid = 0;

  const OpcodeInfo& info() const { return kOpcodes[opcode]; }
};

enum class Syndrome : uint8_t {
  kAck,
  kInRing,    // Accepted. The target's RingWaiter hears when the copy has been made.
  kProxied,   // Accepted. The initiator's ProxiedAtomic holds the result once it is done.
  kNotReady,  // No receive is posted.
  kInvalidRequest,
  kAccessError,
  kOperationError,
  kBusy,             // Ask again shortly. Nothing has happened.
  kLocalMemoryGone,  // The requester's own.
};
constexpr bool is_accepted(Syndrome syndrome) { return syndrome <= Syndrome::kProxied; }

struct Reply {
  Syndrome syndrome;
  Status cause;  // Of an error.
};

// Under --chaos, a copy that the responder has accepted and left to its caller, so that later requests overtake it.
// It does that for a READ, and for a WRITE into a region with relaxed ordering.
struct LateCopy {
  KeyView key;
  uint64_t address;
};

// With XRC, the memory and the receives may be in another process than the QP.
struct Target {
  const Process& qp_process;
  const QpView& qp;
  Initiator& initiator;  // In the process that has the memory.
  const InboxView& inbox;
  PdId pd;
  ClaimedReceive& arriving;  // The receive that a SEND's earlier packets went to.
  bool may_use_ring = false;
  RingWaiter* waiter = nullptr;                  // For a WRITE or READ that does.
  std::optional<LateCopy>* late_copy = nullptr;  // Only for a READ, or a WRITE with no immediate data.
};

// `data` is the payload, or the place for what a READ or an atomic fetches.
Reply respond(const Target& target, const Request& request, mem::LocalBytes& data) noexcept;
// The same, at a QP that other requesters may be at too. `runner` names the process and the wire shard whose lock is
// held.
Reply respond_to_one_of_many(const Target& target, const Request& request, mem::LocalBytes& data,
                             QpBlock runner) noexcept;

// For what a transport finds wrong. Fails a reliable QP, as hardware would.
[[gnu::cold, gnu::noinline]] Reply refuse_request(const Process& process, const QpView& qp, Syndrome syndrome,
                                                  Status cause) noexcept;
// `explained` if the caller explains it in the QP's own process.
[[gnu::cold, gnu::noinline]] void fail_for_request(const Process& process, QpRef qp, Syndrome syndrome, Status cause,
                                                   bool explained) noexcept;

// Places a UD message, which `data` holds after its network header. A failure is for the caller to warn of, and kBusy
// has a cause for when it gives up.
struct Datagram {
  uint32_t qkey;
  QueueNumber source;
  uint8_t opcode;
  bool solicited;
  uint32_t immediate;
  uint32_t length;
  // InfiniBand's, which packets do not carry.
  bool without_grh = false;
  uint8_t service_level = 0;
};
Reply place_datagram(Initiator& initiator, const QpView& qp, const Datagram& datagram,
                     const proto::NetworkHeader& header, mem::LocalBytes& data) noexcept;

Status check_dc_key(const QpView& dct, uint64_t key) noexcept;

// Raises COMM_EST at a QP's first packet.
inline void note_first_packet(const Process& process, QpRef qp) noexcept {
  if (qp.shared.established.load(std::memory_order_relaxed) != 0) [[likely]]
    return;
  qp.shared.established = 1;
  if (qp.shared.state == IBV_QPS_RTR) raise_event(process, qp.shared, qp.id, IBV_EVENT_COMM_EST);
}

// Counts the violation at the port.
[[gnu::cold, gnu::noinline]] Status refuse_pkey(const Process& process, Endpoint port, QueueNumber qpn, Pkey expected,
                                                Pkey sent) noexcept;

// Whether a packet would get as far as the responder.
struct Arrival {
  enum class Kind : uint8_t { kArrives, kDropped, kDelayed };
  Kind kind;
  Status cause;
};
// During an epoch. Brings `qp` up to date. `type` is that of the QP that the packet's sender can talk to. With
// no port, it may be on any.
Arrival check_arrival(const Process& process, QpView& qp, QpId id, ibv_qp_type type, std::optional<Endpoint> port,
                      Pkey pkey) noexcept;

}  // namespace uroce::engine
