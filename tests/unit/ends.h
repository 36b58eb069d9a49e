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
  void send() noexcept override {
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

inline engine::QpContext& connected_context(engine::Engine& engine, uint16_t index, uint16_t peer, ibv_qp_type type,
                                            uint16_t cq) {
  engine::QpContext& qp = *std::construct_at(&engine.shared().qps[index]);
  qp.state = IBV_QPS_RTS;
  qp.type = type;
  qp.qpn = {engine.self().peer_id(), index};
  qp.pd = kPd;
  qp.inbox = {engine.shared().offset_of(&qp.receives), kPd, cq, 0};
  qp.attr = {.path_mtu = IBV_MTU_256,
             .dest_qp_num = QueueNumber{engine.self().peer_id(), peer}.raw(),
             .qp_access_flags = kRights,
             .max_rd_atomic = 4,
             .max_dest_rd_atomic = 4,
             .min_rnr_timer = 8,
             .timeout = 14,
             .retry_cnt = 7,
             .rnr_retry = 7};
  qp.expected_psn = Psn{0xff'ff00};
  return qp;
}

struct End {
  End(engine::Engine& engine, Network& network, uint16_t index, uint16_t peer, ibv_qp_type type)
      : memory(Mapping::anonymous(kDepth * kLongest)),
        key(engine.keys().reserve(engine::KeyKind::kRegion, kPd)),
        cq(engine, 2 * kDepth, false),
        qp(connected_context(engine, index, peer, type, cq.index())),
        sends(engine.self(), engine.heap(), qp.qpn, cq.context(), {kDepth, 0, 1, 0, 0}, counters),
        receives(engine.self(), engine.heap(), qp.receives, engine::ReceiveQueue::Order::kAsPosted, kDepth, 1),
        requester(engine, qp, sends, network),
        responder(engine, qp, {engine.self().peer_id(), engine::Shard{0}}, network) {
    engine.keys().grant(key, {engine::KeyKind::kRegion,
                              kPd,
                              kRights | engine::kAccessLocalRead,
                              0,
                              memory.size(),
                              address_of(memory.data()),
                              {}});
    requester.start_at(qp.expected_psn);
  }

  std::span<std::byte> lane(size_t index, size_t size) const { return {memory.data() + index * kLongest, size}; }
  void post(uint32_t lane_index, uint8_t opcode, uint32_t length, uint32_t rkey) {
    engine::SendWqe& entry = sends.past_end(0);
    entry = {.wr_id = lane_index, .length = length, .opcode = opcode, .flags = IBV_SEND_SIGNALED, .sge_count = 1};
    const bool atomic = entry.info().is_atomic();
    entry.remote = {atomic ? 0 : uint64_t{lane_index} * kLongest, 1, 0, rkey, QueueNumber{0}};
    entry.sges()[0] = {uint64_t{lane_index} * kLongest, length, key};
    sends.commit(1);
  }
  void post_receive(uint32_t lane_index) {
    ibv_sge sge{uint64_t{lane_index} * kLongest, kLongest, key};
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
  engine::QpContext& qp;
  diag::Counters counters;
  engine::SendQueue sends;
  engine::ReceiveQueue receives;
  Requester requester;
  Responder responder;
};

}  // namespace uroce::roce
