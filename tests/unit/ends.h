// QPs with no sockets, on a seeded network that loses, repeats, reorders, corrupts and delays.
#pragma once

#include <map>
#include <random>

#include "nic/completion_queue.h"
#include "roce/requester.h"
#include "roce/responder.h"
#include "wire/icrc.h"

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

class Network final : public PacketSink {
 public:
  Network(uint64_t seed, Weather conditions) : weather(conditions), random_(seed) {}

  std::byte* begin(const nic::Route& /*route*/, const wire::Packet& packet, size_t payload_bytes) noexcept override {
    staged_.resize(wire::packet_bytes(packet.info(), payload_bytes));
    return wire::encode(packet, payload_bytes, staged_.data());
  }
  void send() noexcept override {
    ++sent;
    wire::seal({}, staged_);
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

inline nic::QpContext& connected_context(nic::Nic& nic, uint16_t index, uint16_t peer, ibv_qp_type type, uint16_t cq) {
  nic::QpContext& qp = *std::construct_at(&nic.segment().qps[index]);
  qp.state = IBV_QPS_RTS;
  qp.type = type;
  qp.qpn = {nic.self().slot(), index};
  qp.pd = kPd;
  qp.inbox = {nic.segment().offset_of(&qp.receives), kPd, cq, 0};
  qp.attr = {.path_mtu = IBV_MTU_256,
             .dest_qp_num = QueueNumber{nic.self().slot(), peer}.raw(),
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
  End(nic::Nic& nic, Network& network, uint16_t index, uint16_t peer, ibv_qp_type type)
      : memory(Mapping::anonymous(kDepth * kLongest)),
        key(nic.keys().reserve(nic::KeyKind::kRegion, kPd)),
        cq(nic, 2 * kDepth, false),
        qp(connected_context(nic, index, peer, type, cq.index())),
        sends(nic.self(), nic.heap(), qp.qpn, cq.context(), {kDepth, 0, 1, 0, 0}, tally),
        receives(nic.self(), nic.heap(), qp.receives, nic::ReceiveQueue::Order::kAsPosted, kDepth, 1),
        requester(nic, qp, sends, network),
        responder(nic, qp, {nic.self().slot(), nic::Stripe{0}}, network) {
    nic.keys().grant(
        key,
        {nic::KeyKind::kRegion, kPd, kRights | nic::kAccessLocalRead, 0, memory.size(), address_of(memory.data()), {}});
    requester.start_at(qp.expected_psn);
  }

  std::span<std::byte> lane(size_t index, size_t size) const { return {memory.data() + index * kLongest, size}; }
  void post(uint32_t lane_index, uint8_t opcode, uint32_t length, uint32_t rkey) {
    nic::SendEntry& entry = sends.past_end(0);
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
  nic::CompletionQueue cq;
  nic::QpContext& qp;
  diag::Tally tally;
  nic::SendQueue sends;
  nic::ReceiveQueue receives;
  Requester requester;
  Responder responder;
};

}  // namespace uroce::roce
