// The receiving half of an RC, UC or XRC QP on the wire: sequence, duplicates and answers. nic/ places the data.
#pragma once

#include <vector>

#include "engine/engine.h"
#include "engine/errands.h"
#include "engine/responder.h"
#include "link/sink.h"

namespace uroce::roce {

// Calls need the initiator's shard lock. on_request also needs an EpochGuard to this process.
class Responder : Immovable {
 public:
  Responder(engine::Engine& engine, engine::QpContext& qp, engine::Initiator initiator, link::PacketSink& sink)
      : engine_(engine), qp_(qp), initiator_(initiator), sink_(sink) {}

  void on_request(const proto::Packet& packet);

  // ACKs wait for this, so that one covers many packets.
  bool owes_ack() const { return owes_ack_; }
  void send_ack();
  // Acknowledges all that has arrived.
  proto::Packet latest_ack() const { return response_packet(proto::AethSyndrome::kAck, qp_.expected_psn.previous()); }

  // Call when a peer process has rung or left.
  void attend_to_errand();
  // The QP has stopped: flushes a receive that was being filled.
  void abandon();

 private:
  // The SEND or WRITE whose first packet has come.
  struct Message {
    proto::Kind kind;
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

  void on_unreliable(const proto::Packet& packet);
  void on_gap(const proto::Packet& packet);
  void on_duplicate(const proto::Packet& packet);
  Status check_form(const proto::Packet& packet) const;
  engine::Reply execute(const proto::Packet& packet, bool duplicate);
  engine::Reply place(const engine::Target& target, const proto::Packet& packet);
  engine::Reply stream_read(const engine::Target& target, const proto::Packet& packet, bool duplicate);
  engine::Reply run_atomic(const engine::Target& target, const proto::Packet& packet);
  void finish_atomic(proto::Kind kind, uint64_t original);
  void answer_atomic(proto::Kind kind, Psn psn, uint64_t original);
  void refuse(const engine::Reply& reply, Psn psn, std::string_view what);
  void consume(uint32_t packets, bool ends_message);
  proto::Packet response_packet(proto::AethSyndrome syndrome, Psn psn, proto::Kind kind = proto::Kind::kAck,
                                uint8_t position = proto::kOnly) const;

  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::Initiator initiator_;
  link::PacketSink& sink_;

  std::optional<Message> message_;
  engine::RecvWqe* arriving_ = nullptr;
  engine::Process* arriving_at_ = nullptr;  // With XRC, the receive may be another process's.
  QueueNumber arriving_srq_{0};
  uint32_t msn_ = 0;
  bool owes_ack_ = false;
  std::optional<Psn> last_dropped_;  // Set from a NAK until the expected packet comes.
  std::vector<SavedResult> results_;
  engine::PendingErrand errand_;
  proto::Packet errand_request_;
};

}  // namespace uroce::roce
