// The receiving half of an RC, UC or XRC QP on the wire: sequence, duplicates and answers. nic/ places the data.
#pragma once

#include <vector>

#include "nic/errands.h"
#include "nic/nic.h"
#include "nic/responder.h"
#include "roce/sink.h"

namespace uroce::roce {

// Calls need the visitor's stripe lock. on_request also needs a Visit to this process.
class Responder : Immovable {
 public:
  Responder(nic::Nic& nic, nic::QpContext& qp, nic::Visitor visitor, PacketSink& sink)
      : nic_(nic), qp_(qp), visitor_(visitor), sink_(sink) {}

  void on_request(const wire::Packet& packet);

  // ACKs wait for this, so that one covers many packets.
  bool owes_ack() const { return owes_ack_; }
  void send_ack();
  // Acknowledges all that has arrived.
  wire::Packet latest_ack() const { return answer(wire::Syndrome::kAck, qp_.expected_psn.previous()); }

  // Call when a peer process has rung or left.
  void attend_to_errand();
  // The QP has stopped: flushes a receive that was being filled.
  void abandon();

 private:
  // The SEND or WRITE whose first packet has come.
  struct Message {
    wire::Kind kind;
    QueueNumber srq;
    uint64_t address;
    uint32_t rkey;
    uint32_t length;
    uint32_t placed;
  };
  struct SavedResult {
    Psn psn;
    uint64_t original;
  };

  void on_unreliable(const wire::Packet& packet);
  void on_gap(const wire::Packet& packet);
  void on_duplicate(const wire::Packet& packet);
  Status check_form(const wire::Packet& packet) const;
  nic::Reply execute(const wire::Packet& packet, bool duplicate);
  nic::Reply place(const nic::Target& target, const wire::Packet& packet);
  nic::Reply stream_read(const nic::Target& target, const wire::Packet& packet, bool duplicate);
  nic::Reply run_atomic(const nic::Target& target, const wire::Packet& packet);
  void finish_atomic(wire::Kind kind, uint64_t original);
  void answer_atomic(wire::Kind kind, Psn psn, uint64_t original);
  void refuse(const nic::Reply& reply, Psn psn, std::string_view what);
  void consume(uint32_t packets, bool ends_message);
  wire::Packet answer(wire::Syndrome syndrome, Psn psn, wire::Kind kind = wire::Kind::kAck,
                      uint8_t position = wire::kOnly) const;

  nic::Nic& nic_;
  nic::QpContext& qp_;
  nic::Visitor visitor_;
  PacketSink& sink_;

  std::optional<Message> message_;
  nic::ReceiveEntry* arriving_ = nullptr;
  nic::Node* arriving_at_ = nullptr;  // With XRC, the receive may be another process's.
  QueueNumber arriving_srq_{0};
  uint32_t msn_ = 0;
  bool owes_ack_ = false;
  std::optional<Psn> last_dropped_;  // Set from a NAK until the expected packet comes.
  std::vector<SavedResult> results_;
  nic::PendingErrand errand_;
  wire::Packet errand_request_;
};

}  // namespace uroce::roce
