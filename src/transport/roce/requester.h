// The sending half of an RC, UC or XRC QP or a DCI on the wire: segmentation, acknowledgements, go-back-N and its
// timers.
#pragma once

#include <vector>

#include "engine/transport.h"
#include "link/sink.h"
#include "transport/roce/path.h"

namespace uroce::roce {

// A long READ is asked for in parts, since nothing else paces its responses.
inline constexpr uint32_t kReadPartBytes = 64 << 10;

// Calls need the lock of the QP's wire shard.
class Requester : Immovable {
 public:
  Requester(engine::Engine& engine, engine::QpContext& qp, engine::SendQueue& queue, link::PacketSink& sink,
            Path& path);
  ~Requester() { stop(); }

  void start_at(Psn psn);
  Psn next_psn() const { return high_water_; }
  bool under_way() const { return begun_ != 0; }
  uint32_t messages_under_way() const { return begun_; }
  // And that one is no shorter than an ACK.
  bool has_one_packet_to_send() const;

  // Acts on timers that have run out, and sends what the window allows. Call it after each of the others too.
  void run(Instant now);
  void on_response(const proto::Packet& packet, Instant now);
  [[gnu::cold, gnu::noinline]] void on_reason(const proto::Packet& packet);
  void stop();

  // When run() next has something to do, unless a packet comes first.
  Instant deadline() const { return std::min({retries_.deadline(), silent_at_, paced_until_}); }

 private:
  // The next packet to send.
  struct Cursor {
    uint32_t entry;  // Counted from the front of the queue.
    Psn entry_psn;
    Psn psn;
  };

  [[gnu::cold, gnu::noinline]] Status out_of_retries(Instant now) const;
  void provoke_refusal(ibv_wc_status status);
  void check_timers(Instant now);
  void fall_silent();
  void repeat_newest();
  void transmit(Instant now);
  uint32_t packets_allowed(const engine::SendWqe& entry, Instant now);
  void settle_with_path(bool wants_turn);
  void start_timers(Instant now);
  bool may_start(const engine::SendWqe& entry) const;
  bool send_next(engine::SendWqe& entry, uint32_t most_packets, Instant now);
  bool send_data(engine::SendWqe& entry, uint32_t most_packets);
  void send_request(const engine::SendWqe& entry);
  bool run_locally(engine::SendWqe& entry, Instant now);
  void note_sent(const engine::SendWqe& entry, uint32_t packets);

  void on_nak(const proto::Packet& packet, Instant now);
  void on_data(proto::Packet packet);
  bool acknowledge_before(Psn psn);
  void advance(Psn psn);
  void recover_from_gap();
  void go_back();
  void fail(ibv_wc_status status, Status cause);

  uint32_t packets_of(const engine::SendWqe& entry) const;
  uint32_t in_flight() const { return cursor_.psn.ahead_of(unacknowledged_); }
  uint32_t mtu() const;
  uint32_t weight() const { return weight_of(mtu()); }
  bool reliable() const { return qp_.type != IBV_QPT_UC; }

  engine::Engine& engine_;
  engine::Initiator& own_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  link::PacketSink& sink_;
  Path& path_;

  Psn front_psn_{0};
  Psn unacknowledged_{0};
  Psn high_water_{0};
  Cursor cursor_{};
  uint32_t begun_ = 0;  // Entries of which some packet has been sent.
  uint32_t since_ack_request_ = 0;
  std::vector<Psn> awaited_;  // Where each READ or atomic in flight ends.
  engine::LocalOperation local_;

  std::pair<Psn, std::string> peers_reason_;
  engine::RetryPolicy retries_;
  bool went_back_ = false;  // These two are since the last progress.
  uint8_t repeats_ = 0;

  uint32_t counted_in_path_ = 0;
  bool awaits_turn_ = false;
  Instant paced_until_ = kNever;
  // A QP that gets no answer gives its share of the path to the others, and sends only what its timers ask for.
  Instant unanswered_since_{};
  Instant silent_at_ = kNever;
  bool is_silent_ = false;
  bool owes_oldest_ = false;
};

}  // namespace uroce::roce
