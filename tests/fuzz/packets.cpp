// Packets from a stranger who knows the key and the PSN, at a QP with receives posted and requests under way.
#include <mutex>

#include "diag/options.h"
#include "fuzz/input.h"
#include "unit/ends.h"

namespace uroce::fuzz {
namespace {

constexpr uint32_t kLanes = 8;
constexpr size_t kGranted = size_t{kLanes} * roce::kLongest;

engine::Engine& the_engine() {
  static roce::QuietEngine quiet;
  static std::once_flag configured;
  std::call_once(configured, [] { diag::configure({.quiet = true}); });
  return quiet.engine;
}

void deliver(roce::End& end, proto::Packet packet, Instant now) {
  // So that zeros are right.
  packet.rkey ^= end.key;
  packet.psn = (packet.info().is_request() ? end.qp.shared.expected_psn.load() : Psn{0xff'ff00}) + packet.psn.raw();
  if (proto::service_of(packet.opcode) != link::service_of(end.qp.type) || !engine::can_receive(end.qp.state)) return;
  packet.info().is_request() ? end.responder.on_request(packet) : end.requester.on_response(packet, now);
  end.responder.end_batch();
  end.responder.send_ack();
}

}  // namespace

void run(Input input) {
  engine::Engine& engine = the_engine();
  roce::Network network{0, {100, 0, 0, 0}};
  const bool reliable = input.byte() % 4 != 0;
  roce::Path path{roce::CongestionWindow::kMost, {}};
  roce::End end{engine, network, path, reliable ? IBV_QPT_RC : IBV_QPT_UC, kGranted};
  constexpr auto kRequests =
      std::to_array<uint8_t>({IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD});
  for (uint32_t lane = 0; lane < kLanes / 2; ++lane) {
    end.post_receive(lane);
    const uint8_t opcode = kRequests.at(input.byte() % (reliable ? 4 : 2));
    end.post(kLanes / 2 + lane, opcode, engine::kOpcodes[opcode].is_atomic() ? 8 : input.byte() * 4, end.key);
  }
  while (!input.empty()) {
    end.requester.run(network.now += std::chrono::microseconds{1 << input.byte() % 18});
    end.responder.run(network.now);
    const size_t size = size_t{input.byte()} * 4 + proto::kIcrcBytes;
    const std::span train = input.bytes(size * (1 + input.byte() % 4));
    const uint32_t count = proto::run_length(train, size);
    if (train.size() < size) continue;
    if (const auto packet = proto::parse_run(train.first(size * count), count)) deliver(end, *packet, network.now);
  }
  end.responder.abandon();
  const bool stayed_inside =
      std::ranges::all_of(end.lane(kLanes, roce::kLongest), [](std::byte byte) { return byte == std::byte{}; });
  if (end.completions().size() > kLanes || !stayed_inside) std::abort();
  engine.keys().withdraw(end.key);
  engine.keys().release(end.key);
}

}  // namespace uroce::fuzz
