// Accepts a request at its target QP and places its data: rights, receive, key, bounds, completion.
// It runs in the requester's process, during a Visit to the target.
#pragma once

#include "base/status.h"
#include "memory/local_bytes.h"
#include "nic/keys.h"
#include "nic/receive_list.h"

namespace uroce::nic {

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

  const OpcodeInfo& info() const { return kOpcodes[opcode]; }
};

enum class Answer : uint8_t {
  kAck,
  kNotReady,  // No receive is posted.
  kInvalidRequest,
  kAccessError,
  kOperationError,
  kOwnerBusy,     // Ask again shortly. Nothing has happened.
  kOwnerWorking,  // The visitor's Errand holds the result once it is done.
};

struct Reply {
  Answer answer;
  Status cause;  // Of an error.
};

// With XRC, the memory and the receives may be in another process than the QP.
struct Target {
  const Node& qp_node;
  QpContext& qp;
  Node& node;
  const Inbox& inbox;
  PdId pd;
};

// `data` is the payload, or the place for what a READ or an atomic fetches.
Reply respond(const Target& target, Visitor visitor, const Request& request, memory::LocalBytes& data) noexcept;

// For what a transport finds wrong. Fails a reliable QP, as hardware would.
[[gnu::cold]] Reply refuse_request(const Node& node, QpContext& qp, Answer answer, Status cause) noexcept;

// Any process may do this. The owner then flushes the queues. False if the QP had stopped receiving already.
bool fail_qp(const Node& node, QpContext& qp) noexcept;

// These count the violation at the QP's port.
Status check_pkey(const Node& node, const QpContext& qp, Pkey sent) noexcept;
Status check_qkey(const Node& node, const QpContext& qp, uint32_t sent) noexcept;

}  // namespace uroce::nic
