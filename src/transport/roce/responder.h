// The receiving half of an RC, UC or XRC QP on the wire, or of a DCT towards one DCI: sequence, duplicates and answers.
// The engine's responder places the data.
#pragma once

#include <list>
#include <vector>

#include "engine/atomics.h"
#include "engine/engine.h"
#include "engine/responder.h"
#include "link/sink.h"
#include "transport/roce/late_writes.h"

namespace uroce::roce {

// Calls need the lock of the QP's wire shard.
class Responder : Immovable {
 public:
  Responder(engine::Engine& engine, engine::QpContext& qp, link::PacketSink& sink)
      : engine_(engine),
        qp_(qp),
        own_(engine.self().initiator(engine::wire_shard_of(qp.qpn))),
        sink_(sink),
        proxied_(engine.peers()) {}

  void on_request(proto::Packet packet);

  // Goes on with a long READ.
  void run(Instant now) {
    if (now >= deadline()) [[unlikely]]
      resume_read(now);
  }
  Instant deadline() const { return long_read_ ? long_read_->resume_at : kNever; }

  // The requests that were read from the sockets together were in flight together.
  void end_batch() {
    reads_in_batch_ = 0;
    late_writes_.place();
  }

  // ACKs wait for this, so that one covers many packets.
  bool owes_ack() const { return owes_ack_ && !long_read_; }
  void send_ack();
  // Acknowledges all that has arrived.
  proto::Packet latest_ack() const { return response_packet(proto::AethSyndrome::kAck, expected_psn().previous()); }

  // Call when a peer process has answered or left.
  void collect_proxied_atomic();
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
  // uroce asks for a READ in parts, and other requesters for all of it at once. Its responses then leave in bursts, so
  // that other QPs get their turn. The requests behind it wait, since no answer may overtake them.
  struct LongRead {
    struct Waiting {
      proto::Packet packet;
      std::vector<std::byte> payload;
    };
    proto::Packet rest;
    bool is_repeat;
    Instant resume_at{};
    std::list<Waiting> waiting{};
  };
  enum class Turn : uint8_t { kFirst, kDuplicate, kResumed };
  struct SavedResult {
    Psn psn;
    uint64_t original;
  };

  Psn expected_psn() const { return expected_psn_.load(std::memory_order_relaxed); }
  void expect(Psn psn) { expected_psn_.store(psn, std::memory_order_relaxed); }
  bool refresh_view();
  bool refuses_dc_request(const proto::Packet& packet);
  engine::Reply respond(const engine::Target& target, const engine::Request& request, mem::LocalBytes& data);
  void count_read(const proto::Packet& packet);
  bool waits_behind_read(const proto::Packet& packet);
  void answer_read(const proto::Packet& packet, Turn turn, bool is_repeat);
  void resume_read(Instant now);
  void on_unreliable(const proto::Packet& packet);
  void on_gap(const proto::Packet& packet);
  void on_duplicate(const proto::Packet& packet);
  Status check_form(const proto::Packet& packet) const;
  engine::Reply execute(const proto::Packet& packet, Turn turn);
  engine::Reply place(const engine::Target& target, const proto::Packet& packet);
  engine::Reply stream_read(const engine::Target& target, const proto::Packet& packet, Turn turn);
  engine::Reply run_atomic(const engine::Target& target, const proto::Packet& packet);
  void finish_atomic(proto::Kind kind, uint64_t original);
  void answer_atomic(proto::Kind kind, Psn psn, uint64_t original);
  void refuse(const engine::Reply& reply, Psn psn, std::string_view what);
  [[gnu::cold, gnu::noinline]] void send_reason(const Rule& rule, std::string_view reason, Psn psn);
  void consume(uint32_t packets, bool ends_message);
  proto::Packet response_packet(proto::AethSyndrome syndrome, Psn psn, proto::Kind kind = proto::Kind::kAck,
                                uint8_t position = proto::kOnly) const;

  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::Initiator& own_;
  link::PacketSink& sink_;

  std::atomic<Psn> psn_of_dci_{Psn{0}};
  std::atomic<Psn>& expected_psn_ = qp_.type == engine::kDct ? psn_of_dci_ : qp_.shared.expected_psn;
  std::optional<proto::Packet> final_nak_;  // A DCT goes on after a NAK, and it is the connection that has ended.
  std::optional<Message> message_;
  engine::QpView view_{};
  engine::ClaimedReceive arriving_;
  ProcessId arriving_at_ = ProcessId::kNone;  // With XRC, the receive may be another process's.
  QueueNumber arriving_srq_{0};
  uint32_t msn_ = 0;
  uint32_t reads_in_batch_ = 0;
  uint64_t read_goes_on_at_ = 0;  // Where the next part would begin, if the last READ was a whole part.
  bool owes_ack_ = false;
  std::optional<Psn> last_dropped_;  // Set from a NAK until the expected packet comes.
  std::unique_ptr<LongRead> long_read_;
  Duration between_bursts_{};
  std::vector<SavedResult> results_;
  engine::PendingAtomic proxied_;
  proto::Packet proxied_request_;
  LateWrites late_writes_{engine_.self(), qp_};
};

}  // namespace uroce::roce
