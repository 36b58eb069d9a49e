#include "transport/local/express.h"

namespace uroce::local {
namespace {

// About what the system call would have cost.
constexpr std::chrono::microseconds kPatienceForPocket{3};
constexpr uint32_t kMessagesShunned = 1024;

}  // namespace

void Express::open(const engine::QpContext& peer, Instant revised) {
  if (qp_.type != IBV_QPT_RC || peer.attr.path_mtu != qp_.attr.path_mtu) return;
  const auto allows = [&](unsigned right) { return (peer.attr.qp_access_flags & right) != 0; };
  const bool reads = allows(IBV_ACCESS_REMOTE_READ) && qp_.attr.max_rd_atomic != 0 && peer.attr.max_dest_rd_atomic != 0;
  opcodes_ = 1U << IBV_WR_SEND | 1U << IBV_WR_SEND_WITH_IMM | (reads ? 1U << IBV_WR_RDMA_READ : 0) |
             (allows(IBV_ACCESS_REMOTE_WRITE) ? 1U << IBV_WR_RDMA_WRITE | 1U << IBV_WR_RDMA_WRITE_WITH_IMM : 0);
  peer_revised_ = revised;
}

bool Express::copy_in_parts(mem::AddressSpace& memory, mem::Place place, std::byte* local, bool reading) {
  const mem::Piece piece{local, place.size};
  mem::LocalBytes data{&piece};
  return reading ? memory.read(place, data) : memory.write(place, data);
}

// Only for a receiver that is about to poll. In our own process, that could be this very thread.
[[gnu::noinline]] bool Express::may_pocket_long(const engine::Process& process, const engine::CqContext& cq,
                                                uint32_t length) {
  if (length > engine::PocketRing::kLongestMessage || process.is_ours()) return false;
  if (long_pockets_shunned_ == 0) return cq.spinning.load(std::memory_order_relaxed);
  --long_pockets_shunned_;
  return false;
}

[[gnu::noinline]] bool Express::await_pocket(const engine::Process& process, const engine::QpContext& peer) noexcept {
  engine::Pockets pockets{process, initiator_};
  const auto is_full = [&] { return pockets.is_full(long_pocket_.value_or(0)); };
  if (long_pockets_shunned_ == 0 && is_full()) {
    for (const Instant deadline = Clock::now() + kPatienceForPocket; is_full() && Clock::now() < deadline;) {
    }
    if (is_full()) {
      long_pockets_shunned_ = kMessagesShunned;
      process.signal(engine::Subject::kCq, peer.inbox.cq);
    }
  }
  if (is_full()) return false;
  long_pocket_.reset();
  return true;
}

}  // namespace uroce::local
