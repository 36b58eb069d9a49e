// The sending half of an RC, UC or XRC QP on the wire: segmentation, acknowledgements, go-back-N and its timers.
#pragma once

#include <vector>

#include "engine/transport.h"
#include "link/sink.h"
#include "transport/roce/congestion_window.h"

namespace uroce::roce {

// A long READ is asked for in parts, since nothing else paces its responses.
inline constexpr uint32_t kReadPartBytes = 64 << 10;

// Calls need the wire's lock.
class Requester : Immovable {
 public:
  Requester(engine::Engine& engine, engine::QpContext& qp, engine::SendQueue& queue, link::PacketSink& sink);

  void start_at(Psn psn);
  Psn next_psn() const { return high_water_; }
  bool under_way() const { return begun_ != 0; }
  uint32_t messages_under_way() const { return begun_; }

  // Acts on timers that have run out, and sends what the window allows. Call it after each of the others too.
  void run(Instant now);
  void on_response(const proto::Packet& packet, Instant now);
  void on_congestion() { window_.on_congestion(in_flight()); }
  void stop();

  // When run() next has something to do, unless a packet comes first.
  Instant deadline() const { return retries_.deadline(); }

 private:
  // The next packet to send.
  struct Cursor {
    uint32_t entry;  // Counted from the front of the queue.
    Psn entry_psn;
    Psn psn;
  };

  const char* what_is_known() const;
  void provoke_refusal(ibv_wc_status status);
  void check_timers(Instant now);
  void transmit(Instant now);
  bool may_start(const engine::SendWqe& entry) const;
  bool send_data(engine::SendWqe& entry);
  bool send_request(const engine::SendWqe& entry);
  bool run_locally(const engine::SendWqe& entry, Instant now);
  void note_sent(const engine::SendWqe& entry, uint32_t packets);

  void on_nak(const proto::Packet& packet, Instant now);
  void on_data(const proto::Packet& packet, Instant now);
  bool acknowledge_before(Psn psn, Instant now);
  void advance(Psn psn, Instant now);
  void recover_from_gap();
  void go_back();
  void fail(ibv_wc_status status, Status cause);

  uint32_t packets_of(const engine::SendWqe& entry) const;
  uint32_t in_flight() const { return cursor_.psn.ahead_of(unacknowledged_); }
  uint32_t mtu() const;
  bool reliable() const { return qp_.type != IBV_QPT_UC; }

  engine::Engine& engine_;
  engine::Initiator& own_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  link::PacketSink& sink_;
  CongestionWindow window_;

  Psn front_psn_{0};
  Psn unacknowledged_{0};
  Psn high_water_{0};
  Cursor cursor_{};
  uint32_t begun_ = 0;  // Entries of which some packet has been sent.
  uint32_t since_ack_request_ = 0;
  std::vector<Psn> awaited_;  // Where each READ or atomic in flight ends.
  engine::LocalOperation local_;

  engine::RetryPolicy retries_;
  bool went_back_ = false;  // Since the last progress.
};

}  // namespace uroce::roce
