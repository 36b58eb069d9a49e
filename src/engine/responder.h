// Accepts a request at its target QP and places its data: rights, receive, key, bounds, completion.
// Both transports call it, during an EpochGuard to the target: one with whole messages, the other with each packet.
#pragma once

#include "base/status.h"
#include "diag/explain.h"
#include "engine/keys.h"
#include "engine/names.h"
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

  // A packet is `length` bytes of its message, from `offset`. `address` is where those bytes go.
  uint32_t offset = 0;
  uint32_t still_to_come = 0;  // Of a WRITE or READ, so that its first packet checks the whole range.
  bool more_follows = false;
  uint16_t source_lid = 0;

  const OpcodeInfo& info() const { return kOpcodes[opcode]; }
};

enum class Syndrome : uint8_t {
  kAck,
  kNotReady,  // No receive is posted.
  kInvalidRequest,
  kAccessError,
  kOperationError,
  kOwnerBusy,     // Ask again shortly. Nothing has happened.
  kOwnerWorking,  // The initiator's Errand holds the result once it is done.
};

struct Reply {
  Syndrome syndrome;
  Status cause;  // Of an error.
};

// With XRC, the memory and the receives may be in another process than the QP.
struct Target {
  const Process& qp_process;
  QpContext& qp;
  Process& process;
  const Inbox& inbox;
  PdId pd;
  RecvWqe*& arriving;  // The receive that a SEND's earlier packets went to.
};

// `data` is the payload, or the place for what a READ or an atomic fetches.
Reply respond(const Target& target, Initiator initiator, const Request& request, mem::LocalBytes& data) noexcept;

// For what a transport finds wrong. Fails a reliable QP, as hardware would.
[[gnu::cold]] Reply refuse_request(const Process& process, QpContext& qp, Syndrome syndrome, Status cause) noexcept;

// Any process may do this. The owner then flushes the queues. False if the QP had stopped receiving already.
bool fail_qp(const Process& process, QpContext& qp) noexcept;

// Places a UD message, which `data` holds after its network header. A failure is for the caller to warn of.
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
Status place_datagram(Process& process, QpContext& qp, Initiator initiator, const Datagram& datagram,
                      const proto::NetworkHeader& header, mem::LocalBytes& data) noexcept;

// Raises COMM_EST at a QP's first packet.
inline void note_first_packet(const Process& process, QpContext& qp) noexcept {
  if (qp.established.load(std::memory_order_relaxed)) [[likely]]
    return;
  qp.established = true;
  if (qp.state == IBV_QPS_RTR) process.raise_event(qp, IBV_EVENT_COMM_EST);
}

// Counts the violation at the QP's port.
[[gnu::cold]] Status refuse_pkey(const Process& process, const QpContext& qp, Pkey sent) noexcept;

// Why a packet would not get as far as the responder. `type` is that of the QP that its sender can talk to.
inline Status check_arrival(const Process& process, QueueNumber qpn, ibv_qp_type type, Endpoint port,
                            Pkey pkey) noexcept {
  const QpContext& qp = process.shared().qps[qpn.index()];
  const ibv_qp_state state = qp.state.load(std::memory_order_acquire);
  if (qp.qpn != qpn) [[unlikely]]
    return reject(rule::kPeerAbsent, "there is no QP {:#x}", qpn.raw());
  if (!can_receive(state)) [[unlikely]]
    return reject(rule::kPeerState, "QP {:#x} is in {}", qpn.raw(), name_of(state));
  if (qp.type != type) [[unlikely]]
    return reject(rule::kPeerAbsent, "QP {:#x} is {}, not {}", qpn.raw(), name_of(qp.type), name_of(type));
  if (qp.unplugged.load(std::memory_order_relaxed)) [[unlikely]]
    return reject(rule::kPortDown, "the port of QP {:#x} is down", qpn.raw());
  if (qp.route.from != port) [[unlikely]]
    return reject(rule::kPeerAddress, "QP {:#x} is on another port than the destination GID", qpn.raw());
  return qp.pkey.admits(pkey) ? Status{} : refuse_pkey(process, qp, pkey);
}

}  // namespace uroce::engine
