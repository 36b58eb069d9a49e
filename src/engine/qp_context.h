// A QP as its own process keeps it, and as a responder in any process sees it.
#pragma once

#include "diag/explain.h"
#include "engine/process.h"
#include "engine/route.h"

namespace uroce::engine {

class CompletionQueue;
class ReceiveQueue;
struct SendWqe;

// An object's side in its own process. The engine thread calls it, with the control lock, after a signal.
class EventHandler {
 public:
  virtual void handle_events() = 0;

 protected:
  ~EventHandler() = default;
};

constexpr bool can_receive(ibv_qp_state state) { return state >= IBV_QPS_RTR && state <= IBV_QPS_SQE; }

// What librdmacm took a QP's attributes from, for explanations. Each side's retries are chosen by the other.
struct CmOrigin {
  bool is_passive;
  uint8_t own_rnr_retry_count;

  std::string_view own_call() const { return is_passive ? "rdma_accept" : "rdma_connect"; }
  std::string_view peers_call() const { return is_passive ? "rdma_connect" : "rdma_accept"; }
};

// What ibv_modify_qp sets.
struct QpAttributes {
  ibv_qp_attr attr{};
  Route route{};
  Pkey pkey{0};
  std::optional<CmOrigin> cm_origin;
  uint64_t dc_key = 0;  // A DCT's own. A DCI has that of the target that it is connected to, as it has its route.
  uint32_t dc_connection = 0;  // Tells that connection's packets from an earlier one's.
};

struct QpContext : QpAttributes {
  QpContext(QpId qp, ibv_qp_type qp_type, SharedQp& entry) : id(qp), type(qp_type), shared(entry) {}

  // Lets responders see the fields as they are now.
  void publish();

  QpId id;
  QueueNumber qpn = qpn_of(id);
  ibv_qp_type type;
  SharedQp& shared;
  shm::QpState& state = shared.state;
  PdId pd{};
  Inbox inbox{};
  XrcdId xrcd{};
  Offset failure{};
  Offset extension{};
  std::atomic<bool> unplugged = false;  // Its port is down by a fault.
  std::atomic<uint32_t> revision = 0;   // Rises with each publish().
  uint32_t order = 0;                   // Of its creation in its process, from 1.

  // iWARP answers a READ with what amounts to a WRITE, so the place for it needs that right too.
  uint32_t right_to_fetch = IBV_ACCESS_LOCAL_WRITE;
  uint8_t odp_caps = UINT8_MAX;
  bool is_iwarp = false;
  bool is_efa = false;
  bool is_audited = false;
  bool may_have_rings = false;
  bool awaits_drain = false;  // A DCI has requests for another target, and is to be signalled when none is under way.
  // Of a DCI: true if the failure of this request ends only its stream.
  std::function<bool(const SendWqe&)> fail_stream;
  // The accepting side of an iWARP connection stays in RTR until then, where the program is shown RTS.
  std::atomic<bool> awaits_first_message = false;

  // No call posts a ring's requests, so they are put down to the one that asked for the ring.
  const void* ring_asked_from = nullptr;
  diag::Origin origin_of(const void* posted_from) const {
    return posted_from == nullptr && ring_asked_from != nullptr
               ? diag::Origin{"in the ring that was asked for at", ring_asked_from}
               : diag::Origin::posted_from(posted_from);
  }

  EventHandler* handler = nullptr;
  ReceiveQueue* receives = nullptr;            // Its own, or its SRQ.
  ReceiveQueue* unsolicited_writes = nullptr;  // Of EFA: what they take in place of a receive.
  CompletionQueue* recv_cq = nullptr;

  // For faults of receives, by the poller.
  bool receive_failed = false;
  uint64_t receives_polled = 0;
  // For --trace, which pairs a message with its receive by these.
  uint32_t sends_traced = 0;
  uint32_t receives_traced = 0;
};

// An Inbox whose offsets have been checked.
struct InboxView : Inbox {
  // False if they lead nowhere.
  bool resolve(const Process& process, const Inbox& inbox) noexcept;

  shm::ReceiveList* receives = nullptr;
  SharedCq* shared_cq = nullptr;
  uint8_t wc_flags = 0;  // Without which its poller would not find the queue.
};

// A private copy of a QP's configuration. Its pointers hold during an epoch in which is_current() was true.
struct QpView : QpConfig {
  // A QP that is not there is kEmpty.
  shm::Reading read(const Process& process, QpId qp) noexcept;
  bool is_current() const noexcept { return shared != nullptr && shared->config.has(seal); }
  QueueNumber qpn() const { return qpn_of(id); }
  bool is_reliable() const { return type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV; }

  SharedQp* shared = nullptr;
  shm::Seal seal{};
  InboxView own_inbox;
  // While a READ is answered for a second time. Its requester may have completed it and had the key withdrawn since, so
  // a refusal is for the requester to heed or not, and does not fail the QP.
  bool is_repeating = false;
};

inline void raise_event(const Process& process, SharedQp& qp, QpId id, ibv_event_type event) {
  qp.events.fetch_or(1U << event);
  process.signal(id);
}

}  // namespace uroce::engine
