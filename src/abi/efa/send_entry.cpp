#include "abi/efa/send_entry.h"

#include "engine/keys.h"
#include "verbs/sender.h"

namespace uroce::abi::efa {
namespace {

template <class T>
T take_front(std::span<const std::byte>& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes = bytes.subspan(sizeof value);
  return value;
}

Status check_framing(const SendDescriptor& meta, bool phase) {
  constexpr uint8_t kWhole = SendDescriptor::kFirst | SendDescriptor::kLast;
  if ((meta.ctrl1 & (SendDescriptor::kIsMeta | SendDescriptor::kExtension)) != SendDescriptor::kIsMeta)
    return reject(rule::kRingEntry, "ctrl1 is {:#x}; it needs META_DESC set and META_EXTENSION clear", meta.ctrl1);
  if (((meta.ctrl2 & SendDescriptor::kPhase) != 0) != phase) {
    return reject(rule::kRingEntry,
                  "its PHASE is {:d}, and this lap's is {:d}\n  fix: begin with 0, flip it each time the ring wraps, "
                  "and ring the doorbell only for entries that are written",
                  !phase, phase);
  }
  if ((meta.ctrl2 & kWhole) != kWhole)
    return reject(rule::kRingEntry, "ctrl2 is {:#x}; it needs FIRST and LAST", meta.ctrl2);
  return {};
}

std::optional<ibv_wr_opcode> opcode_of(const SendDescriptor& meta) {
  const bool has_immediate = (meta.ctrl1 & SendDescriptor::kHasImmediate) != 0;
  switch (static_cast<RingOpcode>(meta.ctrl1 & SendDescriptor::kOpcode)) {
    case RingOpcode::kSend: return has_immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
    case RingOpcode::kWrite: return has_immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    case RingOpcode::kRead: return has_immediate ? std::nullopt : std::optional{IBV_WR_RDMA_READ};
  }
  return std::nullopt;
}

Status decode_data(const SendDescriptor& meta, std::span<const std::byte> rest, DecodedSend& send) {
  send.wr.sg_list = send.sges.data();
  if ((meta.ctrl1 & SendDescriptor::kInline) != 0) {
    if (meta.length > rest.size())
      return reject(rule::kSendInlineLimit, "length is {}, and the entry has room for {} inline bytes", meta.length,
                    rest.size());
    send.wr.send_flags |= IBV_SEND_INLINE;
    send.sges[send.wr.num_sge++] = {address_of(rest.data()), meta.length, 0};
    return {};
  }
  if (const size_t room = std::min(send.sges.size(), rest.size() / sizeof(BufferDescriptor)); meta.length > room)
    return reject(rule::kSendSgeLimit, "length is {}, and the entry has room for {} SGEs", meta.length, room);
  while (send.wr.num_sge < meta.length) {
    const auto buffer = take_front<BufferDescriptor>(rest);
    send.sges.at(send.wr.num_sge++) = {buffer.address, buffer.length, engine::whole_key(buffer.key)};
  }
  return {};
}

}  // namespace

Status decode_send(std::span<const std::byte> entry, bool phase, DecodedSend& send) noexcept {
  const auto meta = take_front<SendDescriptor>(entry);
  ibv_send_wr& wr = send.wr;
  wr.wr_id = meta.request_id;
  if (const Status framing = check_framing(meta, phase); !framing.ok()) return framing;
  const auto opcode = opcode_of(meta);
  if (!opcode) return reject(rule::kSendOpcode, "ctrl1 is {:#x}, which is no operation of EFA's", meta.ctrl1);
  wr.opcode = *opcode;
  wr.send_flags = (meta.ctrl2 & SendDescriptor::kCompletionWanted) != 0 ? IBV_SEND_SIGNALED : 0;
  wr.imm_data = htobe32(meta.immediate);
  wr.wr.ud = {nullptr, meta.dest_qpn, meta.qkey};
  send.ah = static_cast<AhNumber>(meta.ah);
  if (engine::kOpcodes[*opcode].remote_right == 0) return decode_data(meta, entry, send);

  const auto remote = take_front<BufferDescriptor>(entry);
  verbs::set_srd_remote(wr, remote.key, remote.address);
  if (const Status data = decode_data(meta, entry, send); !data.ok()) return data;
  const uint64_t local = uint64_t{send.sges[0].length} + send.sges[1].length;
  if (remote.length == local) return {};
  return reject(rule::kSendLength, "remote_mem.length is {}, and the local buffer has {} bytes\n  fix: make them equal",
                remote.length, local);
}

}  // namespace uroce::abi::efa
