// SRD's packets from a stranger who knows the keys, at a QP with receives posted and requests under way. Then the
// entries of a send ring.
#include <deque>
#include <mutex>

#include "abi/efa/send_entry.h"
#include "diag/options.h"
#include "fuzz/input.h"
#include "transport/srd/wire_requester.h"
#include "transport/srd/wire_responder.h"
#include "unit/ends.h"

namespace uroce::fuzz {
namespace {

constexpr uint32_t kLanes = 8;
constexpr size_t kGranted = size_t{kLanes} * roce::kLongest;
constexpr uint16_t kSegmentBytes = 256 - proto::kSrdExtraHeaderBytes;

void require(bool condition) {
  if (!condition) std::abort();
}

engine::Engine& the_engine() {
  static roce::QuietEngine quiet;
  static std::once_flag configured;
  std::call_once(configured, [] { diag::configure({.quiet = true}); });
  return quiet.engine;
}

class Listener final : public srd::AnswerListener {
  void on_answer(srd::Request& request, srd::Answer answer, const std::byte* /*fetched*/) noexcept override {
    if (answer.kind == srd::Answer::Kind::kFinal)
      require(std::exchange(request.stage, srd::Request::Stage::kFree) == srd::Request::Stage::kOnWire);
  }
};

// So that zeros are right. A bare parse would seldom get past the lengths.
void make_plausible(proto::Packet& packet, const roce::End& end, const std::deque<srd::Request>& requests) {
  packet.rkey ^= end.key;
  packet.destination = QueueNumber{packet.destination.raw() ^ end.qp.qpn.raw()};
  packet.srd.segment_bytes ^= kSegmentBytes;
  if (packet.info().is_request()) {
    packet.length ^= packet.payload.size();
  } else if (packet.srd.slot < requests.size()) {
    const srd::Flight& flight = requests[packet.srd.slot].flight;
    packet.srd.incarnation ^= flight.id >> 32;
    packet.srd.sequence ^= static_cast<uint32_t>(flight.id);
    packet.psn = flight.newest + packet.psn.raw();
  }
}

void send_packets(Input& input) {
  engine::Engine& engine = the_engine();
  roce::Network network{0, {100, 0, 0, 0}};
  roce::Path path{roce::CongestionWindow::kMost, {}};
  roce::Paths paths{roce::CongestionWindow::kMost, {}};
  roce::End end{engine, network, path, engine::kSrd, kGranted};
  const engine::Route back{.header = {proto::Gid{{1}}, proto::Gid{{2}}}, .from = end.qp.route.from};
  srd::AddressBook addresses;
  if (input.byte() % 4 != 0) addresses.add(roce::kPd, back, nullptr);
  srd::WireResponder responder{engine, engine::kFirstWireShard, addresses, network};
  srd::WireRequester requester{engine, end.sends, network, paths};
  Listener listener;
  std::deque<srd::Request> requests;
  constexpr auto kOpcodes = std::to_array<uint8_t>({IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ});
  for (uint16_t lane = 0; lane < kLanes / 2; ++lane) {
    end.post_receive(lane);
    end.post(kLanes / 2 + lane, kOpcodes.at(input.byte() % kOpcodes.size()), input.byte() * 4, end.key);
    srd::Request& request = requests.emplace_back(listener, end.sends, lane, Duration{});
    request.wqe = &end.sends.copy_to(request.bytes.data(), end.sends.behind_front(lane));
    request.wqe->datagram() = {back, QueueNumber{0}};
    request.stage = srd::Request::Stage::kOnWire;
    requester.add(request, network.now);
  }
  while (!input.empty()) {
    requester.run_timers(network.now += std::chrono::microseconds{1 << input.byte() % 22});
    auto packet = proto::parse(input.bytes(size_t{input.byte()} * 4));
    if (!packet || proto::service_of(packet->opcode) != proto::Service::kSrd) continue;
    make_plausible(*packet, end, requests);
    packet->info().is_request() ? void(responder.on_request({*packet, back, &end.qp, false}))
                                : requester.on_response(*packet, back, network.now);
  }
  require(std::ranges::all_of(end.lane(kLanes, roce::kLongest), [](std::byte byte) { return byte == std::byte{}; }));
  require(end.completions().size() <= kLanes / 2);
  engine.keys().withdraw(end.key);
  engine.keys().release(end.key);
}

void decode_entry(Input& input) {
  const uint8_t manner = input.byte();
  std::vector<std::byte> entry(manner % 2 == 0 ? 64 : 128);
  std::ranges::copy(input.bytes(entry.size()), entry.begin());
  abi::efa::DecodedSend send;
  if (!abi::efa::decode_send(entry, manner >= 128, send).ok() || (send.wr.send_flags & IBV_SEND_INLINE) == 0) return;
  require(send.sges[0].addr >= address_of(entry.data()) &&
          send.sges[0].addr + send.sges[0].length <= address_of(entry.data()) + entry.size());
}

}  // namespace

void run(Input input) {
  the_engine();
  input.byte() % 8 == 7 ? decode_entry(input) : send_packets(input);
}

}  // namespace uroce::fuzz
