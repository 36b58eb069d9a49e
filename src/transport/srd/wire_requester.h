// The sending half of SRD's packets, for one QP. Each message is acknowledged by itself, so none waits for another;
// within one, a loss is mended by going back. It has no socket or clock. Needs the lock of the QP's wire shard.
#pragma once

#include <map>

#include "link/sink.h"
#include "transport/roce/paths.h"
#include "transport/srd/request.h"

namespace uroce::srd {

// One QP of a peer.
struct Destination {
  Destination(const engine::QpContext& qp, Duration early_resend, std::shared_ptr<roce::Path> way)
      : path(std::move(way)), window(path->limit()), retries(qp.attr, early_resend) {}

  std::shared_ptr<roce::Path> path;  // For what ICMP has said of it.
  roce::CongestionWindow window;
  engine::RetryPolicy retries;
  uint32_t in_flight = 0;  // In weight.
  uint32_t requests = 0;
  std::list<Request*> ready;       // They have segments to send.
  std::list<Request*> unanswered;  // In the order of their newest packets.
  Instant lossy_until{};
  bool has_answered = false;
  bool is_timed = false;
};

class WireRequester : Immovable {
 public:
  WireRequester(engine::Engine& engine, engine::SendQueue& queue, link::PacketSink& sink, roce::Paths& paths);

  void add(Request& request, Instant now);
  // Its listener is not told.
  void cancel(Request& request);
  // `from` leads back to the packet's sender.
  void on_response(const proto::Packet& packet, const engine::Route& from, Instant now);
  void run_timers(Instant now);
  Instant deadline() const { return deadline_; }
  // So many are on their way there that an answer is sure to come soon.
  static bool is_in_stream(const Request& request) { return request.flight.destination->unanswered.size() > kStream; }

 private:
  static constexpr size_t kStream = 8;
  using Key = std::tuple<uint32_t, OtherUser, std::array<uint8_t, 16>>;

  Destination& destination_of(const engine::SendWqe::Datagram& datagram);
  Request* addressee_of(const proto::Packet& packet, const engine::Route& from) const;
  uint32_t weight_of(const Request& request) const;
  void update(Request& request);
  void transmit(Destination& destination, Instant now);
  void start_timers(Destination& destination, Instant now);
  bool send(Request& request, uint32_t first, uint32_t count);
  void finish(Request& request, Answer answer);
  void advance(Request& request, uint32_t done);
  bool on_ack(Request& request, const proto::Packet& packet, Instant now);
  bool on_data(Request& request, const proto::Packet& packet);
  void take_as_lost(Destination& destination, Psn before, Instant now);
  void on_silence(Destination& destination, Instant now);
  void give_up(Destination& destination, EfaStatus status, Status cause);

  engine::Initiator& own_;
  engine::SendQueue& queue_;
  const engine::QpContext& qp_;
  link::PacketSink& sink_;
  roce::Paths& paths_;
  Duration early_resend_;
  uint16_t segment_bytes_;
  uint64_t last_id_ = random_bits() << 32;
  Psn next_psn_{0};
  std::map<Key, Destination> destinations_;
  std::vector<Destination*> timed_;
  std::vector<Request*> by_slot_;
  std::list<Request*> paused_;
  Instant deadline_ = kNever;
};

}  // namespace uroce::srd
