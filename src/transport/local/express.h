// The short way for the commonest requests, on an RC connection that the long way has just found sound. It makes the
// checks that depend on the request. If one fails it declines, having changed nothing, so that every failure is the
// long way's to explain.
#pragma once

#include "engine/engine.h"
#include "engine/opcodes.h"
#include "engine/receive_list.h"
#include "proto/timers.h"

namespace uroce::local {

class Express {
 public:
  Express(engine::Engine& engine, engine::QpContext& qp, engine::Initiator initiator, Psn& next_psn)
      : engine_(engine), shared_(engine.shared()), qp_(qp), initiator_(initiator), next_psn_(next_psn) {}

  // `revised` is the peer's, from before it was checked.
  void open(const engine::QpContext& peer, Instant revised);
  void close() { opcodes_ = 0; }
  void forget_pocket() { long_pocket_.reset(); }

  // `flags` are those that the QP heeds. The request has one SGE, which is not empty.
  template <ibv_wr_opcode kOpcode>
  bool carry(const ibv_send_wr& wr, uint8_t flags) noexcept;

  // During an EpochGuard. False while the last message is not yet in its buffer, which the next request must not
  // reveal.
  bool settle(const engine::Process& process, const engine::QpContext& peer) noexcept {
    return !long_pocket_ || await_pocket(process, peer);
  }

 private:
  std::byte* local_bytes(const ibv_sge& sge, bool writing) const;
  static const engine::Mkey* remote_key(const engine::Process& process, const engine::QpContext& peer,
                                        const ibv_send_wr& wr, uint32_t right);
  template <ibv_wr_opcode kOpcode>
  bool deliver(engine::Process& process, engine::QpContext& peer, const ibv_send_wr& wr, uint8_t flags,
               const std::byte* data);
  [[gnu::noinline]] static bool copy_in_parts(mem::AddressSpace& memory, mem::Place place, std::byte* local,
                                              bool reading);
  bool may_pocket_long(const engine::Process& process, const engine::CqContext& cq, uint32_t length);
  bool await_pocket(const engine::Process& process, const engine::QpContext& peer) noexcept;

  engine::Engine& engine_;
  engine::SharedMemory& shared_;
  engine::QpContext& qp_;
  engine::Initiator initiator_;
  Psn& next_psn_;
  uint32_t opcodes_ = 0;  // A bit for each that both QPs allow.
  Instant peer_revised_{};
  std::optional<uint32_t> long_pocket_;  // Its position, until it is seen to be empty.
  uint32_t long_pockets_shunned_ = 0;    // For this many more messages.
};

inline std::byte* Express::local_bytes(const ibv_sge& sge, bool writing) const {
  const uint32_t right = writing ? uint32_t{IBV_ACCESS_LOCAL_WRITE} : engine::kAccessLocalRead;
  const engine::Mkey* key = engine::look_up(shared_, {sge.lkey, right, qp_.pd, qp_.qpn, sge.addr, sge.length});
  if (key == nullptr || !engine::is_pinned_region(*key)) [[unlikely]]
    return nullptr;
  return pointer_to(key->address + (sge.addr - key->iova));
}

inline const engine::Mkey* Express::remote_key(const engine::Process& process, const engine::QpContext& peer,
                                               const ibv_send_wr& wr, uint32_t right) {
  return engine::look_up(process.shared(),
                         {wr.wr.rdma.rkey, right, peer.pd, peer.qpn, wr.wr.rdma.remote_addr, wr.sg_list->length});
}

template <ibv_wr_opcode kOpcode>
bool Express::carry(const ibv_send_wr& wr, uint8_t flags) noexcept {
  constexpr const engine::OpcodeInfo& kInfo = engine::kOpcodes[kOpcode];
  if ((opcodes_ >> kOpcode & 1) == 0) [[unlikely]]
    return false;
  const ibv_sge& sge = *wr.sg_list;
  const uint32_t length = sge.length;
  std::byte* local = (flags & IBV_SEND_INLINE) != 0 ? pointer_to(sge.addr) : local_bytes(sge, kInfo.fetches());
  const QueueNumber peer_qpn{qp_.attr.dest_qp_num};
  engine::Process* process = engine_.peers().reach(peer_qpn.peer_id()).process;
  if (local == nullptr || process == nullptr) [[unlikely]]
    return false;

  const engine::EpochGuard visit{*process, initiator_};
  engine::QpContext& peer = process->shared().qps[peer_qpn.index()];
  if (!visit.admitted() || !engine::can_receive(peer.state.load(std::memory_order_acquire)) ||
      peer.revised.load(std::memory_order_relaxed) != peer_revised_ || peer.unplugged.load(std::memory_order_relaxed) ||
      peer.expected_psn != next_psn_ || !settle(*process, peer)) [[unlikely]]
    return false;

  if constexpr (kInfo.operation == engine::Operation::kSend || kInfo.immediate) {
    if (!deliver<kOpcode>(*process, peer, wr, flags, local)) return false;
  } else {
    const engine::Mkey* key = remote_key(*process, peer, wr, kInfo.remote_right);
    if (key == nullptr) [[unlikely]]
      return false;
    const mem::Place place = engine::place_of(process->shared(), *key, wr.wr.rdma.remote_addr, length);
    if (std::byte* remote = process->memory().mapped(place)) [[likely]] {
      kInfo.fetches() ? mem::copy_tail_last(local, remote, length) : mem::copy_tail_last(remote, local, length);
    } else if (!copy_in_parts(process->memory(), place, local, kInfo.fetches())) {
      return false;  // The long way copies the same bytes, as far as the same fault.
    }
  }
  const uint32_t packets = proto::packets_for(length, qp_.attr.path_mtu);
  peer.expected_psn = next_psn_ = next_psn_ + packets;
  peer.inflow.count_alone(kInfo, length, packets, true);
  return true;
}

// A request that uses up a receive.
template <ibv_wr_opcode kOpcode>
bool Express::deliver(engine::Process& process, engine::QpContext& peer, const ibv_send_wr& wr, uint8_t flags,
                      const std::byte* data) {
  constexpr const engine::OpcodeInfo& kInfo = engine::kOpcodes[kOpcode];
  constexpr bool kIsSend = kInfo.operation == engine::Operation::kSend;
  engine::SharedMemory& shared = process.shared();
  engine::CqContext& cq = shared.cqs[peer.inbox.cq];
  const uint32_t length = wr.sg_list->length;
  engine::FirstReceive first{process, peer.inbox};
  if (!first.exists()) [[unlikely]]
    return false;

  const ibv_sge into = first.entry().first_sge;
  engine::Pockets pockets{process, initiator_};
  mem::Place place{};
  std::byte* target = nullptr;
  if constexpr (kIsSend) {
    if (first.entry().sge_count == 0 || into.length < length) [[unlikely]]
      return false;
    const engine::Mkey* key =
        engine::look_up(shared, {into.lkey, IBV_ACCESS_LOCAL_WRITE, peer.inbox.pd, peer.qpn, into.addr, length});
    if (key == nullptr) [[unlikely]]
      return false;
    place = engine::place_of(shared, *key, into.addr, length);
    target = process.memory().mapped(place);
    if (target == nullptr && !(engine::takes_pockets(*key) &&
                               (length <= engine::Pocket::kLongestShort || may_pocket_long(process, cq, length)) &&
                               pockets.make_room(length)))
      return false;
  } else {
    const engine::Mkey* key = remote_key(process, peer, wr, kInfo.remote_right);
    if (key != nullptr)
      target = process.memory().mapped(engine::place_of(shared, *key, wr.wr.rdma.remote_addr, length));
    if (target == nullptr) return false;
  }
  if (!first.claim(initiator_.peer_id, peer.qpn.index())) [[unlikely]]
    return false;

  engine::Pocket* pocket = nullptr;
  if (target == nullptr) {
    if (length > engine::Pocket::kLongestShort) long_pocket_ = pockets.next_position();
    pocket = &pockets.take(into.lkey, place.address, length);
    target = pocket->bytes();
  }
  mem::copy_tail_last(target, data, length);
  engine::complete_receive(process, peer.inbox, first.entry(),
                           {.status = IBV_WC_SUCCESS,
                            .qpn = peer.qpn,
                            .opcode = kIsSend ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                            .byte_len = length,
                            .immediate = kInfo.immediate ? wr.imm_data : 0,
                            .source_qpn = qp_.qpn,
                            .wc_flags = kInfo.immediate ? IBV_WC_WITH_IMM : 0,
                            .solicited = (flags & IBV_SEND_SOLICITED) != 0,
                            .pocket = pocket});
  if (pocket != nullptr) pockets.prepare_next(length);
  // The owner looks in on the CQ for as long as such pockets come, in case the program stops polling.
  using enum engine::CqContext::LongPockets;
  if (long_pocket_ && cq.long_pockets != kSome && cq.long_pockets.exchange(kSome) == kNone) [[unlikely]]
    process.signal(engine::Subject::kCq, peer.inbox.cq);
  return true;
}

}  // namespace uroce::local
