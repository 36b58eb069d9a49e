// QPs with no sockets, on a seeded network that loses, repeats, reorders, corrupts and delays.
#pragma once

#include <map>
#include <random>

#include "engine/completion_queue.h"
#include "proto/icrc.h"
#include "transport/roce/requester.h"
#include "transport/roce/responder.h"

namespace uroce::roce {

using namespace std::chrono_literals;
using Bytes = std::vector<std::byte>;

inline constexpr PdId kPd{1};
inline constexpr uint32_t kRights =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr uint32_t kDepth = 256;
inline constexpr uint32_t kLongest = 3000;

// Percentages.
struct Weather {
  unsigned loss, duplication, reordering, corruption;
};

class Network final : public link::PacketSink {
 public:
  Network(uint64_t seed, Weather conditions) : weather(conditions), random_(seed) {}

  std::byte* begin(const engine::Route& /*route*/, const proto::Packet& packet,
                   size_t payload_bytes) noexcept override {
    staged_.resize(proto::packet_bytes(packet.info(), payload_bytes));
    return proto::encode(packet, payload_bytes, staged_.data());
  }
  void send(const engine::QpContext* /*sender*/) noexcept override {
    ++sent;
    proto::seal({}, staged_);
    if (happens(weather.corruption)) staged_[random_() % staged_.size()] ^= std::byte{0x10};
    for (int copies = (happens(weather.loss) ? 0 : 1) + (happens(weather.duplication) ? 1 : 0); copies > 0; --copies) {
      in_flight.emplace(now + 20us + (happens(weather.reordering) ? 1us * static_cast<int>(random_() % 3000) : 0us),
                        staged_);
    }
  }

  Weather weather;
  Instant now{};
  std::multimap<Instant, Bytes> in_flight;
  size_t sent = 0;

 private:
  bool happens(unsigned percent) { return random_() % 100 < percent; }
  std::mt19937_64 random_;
  Bytes staged_;
};

// Its thread is never started, and the caller stands in for all that would take its locks.
struct QuietEngine {
  QuietEngine() { engine.lock_of(engine::kFirstWireShard).lock(); }
  ControlMutex control;
  engine::Engine engine{control, {.early_resend = 4ms}, {}};
};

inline engine::QpContext& connect(engine::QpContext& qp, engine::CompletionQueue& cq, engine::ReceiveQueue& receives) {
  qp.pd = kPd;
  qp.inbox = {.list = receives.list_offset(), .pd = kPd, .cq = cq.address()};
  qp.receives = &receives;
  qp.recv_cq = &cq;
  qp.attr = {.path_mtu = IBV_MTU_256,
             .qp_access_flags = kRights,
             .max_rd_atomic = 4,
             .max_dest_rd_atomic = 4,
             .min_rnr_timer = 8,
             .timeout = 14,
             .retry_cnt = 7,
             .rnr_retry = 7};
  qp.shared.expected_psn = Psn{0xff'ff00};
  qp.publish();
  qp.state.store(IBV_QPS_RTS);
  return qp;
}

struct End {
  End(engine::Engine& engine, Network& network, Path& path, ibv_qp_type type, uint64_t granted = kDepth * kLongest)
      : memory(Mapping::anonymous(kDepth * kLongest)),
        key(engine.keys().reserve(engine::KeyKind::kRegion, kPd)),
        cq(engine, 2 * kDepth, false, nullptr, nullptr),
        receives(engine.self(), engine.heap(), engine::ReceiveQueue::Order::kAsPosted, kDepth, 1),
        qp_entry(engine, 0, type),
        qp(connect(qp_entry.context(), cq, receives)),
        sends(engine.self(), qp, cq, {kDepth, 0, 1, 0, 0}, counters),
        requester(engine, qp, sends, network, path),
        responder(engine, qp, network) {
    engine.keys().grant({.key = key,
                         .pd = kPd,
                         .access = kRights | engine::kAccessLocalRead,
                         .length = granted,
                         .address = address_of(memory.data()),
                         .kind = engine::KeyKind::kRegion});
    requester.start_at(qp.shared.expected_psn);
  }

  std::span<std::byte> lane(size_t index, size_t size) const { return {memory.data() + index * kLongest, size}; }
  void post(uint32_t lane_index, uint8_t opcode, uint32_t length, uint32_t rkey) {
    engine::SendWqe& entry = sends.past_end(0);
    entry = {};
    entry.length = length;
    entry.opcode = opcode;
    entry.flags = IBV_SEND_SIGNALED;
    entry.sge_count = 1;
    entry.wr_id = lane_index;
    const bool atomic = entry.info().is_atomic();
    entry.remote = {atomic ? 0 : uint64_t{lane_index} * kLongest, 1, 0, rkey, QueueNumber{0}};
    entry.sges()[0] = {uint64_t{lane_index} * kLongest, length, key};
    sends.commit(1);
  }
  void post_receive(uint32_t lane_index) {
    ibv_sge sge{uint64_t{lane_index} * kLongest, kLongest, key};
    const ScopedLock lock{receives.lock()};
    if (!receives.post({lane_index, nullptr, &sge, 1}).ok()) throw std::logic_error("the receive was refused");
  }
  std::vector<ibv_wc> completions() {
    std::vector<ibv_wc> found(2 * kDepth);
    found.resize(cq.take(found, nullptr));
    return found;
  }

  Mapping memory;
  uint32_t key;
  engine::CompletionQueue cq;
  engine::ReceiveQueue receives;
  engine::Engine::QpEntry qp_entry;
  engine::QpContext& qp;
  diag::Counters counters;
  engine::SendQueue sends;
  Requester requester;
  Responder responder;
};

}  // namespace uroce::roce
