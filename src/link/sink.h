// Where protocol code puts its packets. It has no socket, clock, lock or thread of its own.
#pragma once

#include "engine/opcodes.h"
#include "engine/qp_context.h"
#include "proto/packet.h"

namespace uroce::link {

class PacketSink {
 public:
  // Returns where the payload goes. A packet that is begun and not sent is forgotten.
  virtual std::byte* begin(const engine::Route& route, const proto::Packet& packet, size_t payload_bytes) noexcept = 0;
  // `sender` is null for a packet that no QP of the program sends.
  virtual void send(const engine::QpContext* sender) noexcept = 0;

  // False while this host's own queue towards that QP is long.
  virtual bool has_room_towards(const engine::Route& /*route*/, QueueNumber /*destination*/) noexcept { return true; }

  // True only if it is known that no process is there.
  virtual bool finds_nobody_at(const engine::Route& /*route*/, QueueNumber /*destination*/) noexcept { return false; }

  void send_headers(const engine::QpContext& qp, const proto::Packet& packet) noexcept {
    begin(qp.route, packet, 0);
    send(&qp);
  }

 protected:
  ~PacketSink() = default;
};

constexpr proto::Service service_of(ibv_qp_type type) {
  switch (type) {
    case IBV_QPT_RC: return proto::Service::kRc;
    case IBV_QPT_UC: return proto::Service::kUc;
    case IBV_QPT_UD: return proto::Service::kUd;
    default: return engine::is_dc_type(type) ? proto::Service::kDc : proto::Service::kXrc;
  }
}

inline proto::Packet packet_to_peer(const engine::QpContext& qp, proto::Kind kind, Psn psn,
                                    uint8_t position = proto::kOnly, uint16_t extra = 0) {
  return {.opcode = proto::opcode_for(service_of(qp.type), kind, position, extra),
          .pkey = qp.pkey,
          .destination = QueueNumber{qp.attr.dest_qp_num},
          .psn = psn,
          .qkey = qp.dc_connection,
          .source = qp.qpn,
          .dc_key = qp.dc_key};
}

constexpr uint8_t position_of(uint32_t index, uint32_t count) {
  return (index == 0 ? proto::kFirst : 0) | (index + 1 == count ? proto::kLast : 0);
}

// FLUSH's header: global visibility, of a range or of the whole region.
inline constexpr uint32_t kFlushPlacementTypes = 0x03;
inline constexpr uint32_t kFlushWholeRegion = 0x10;

}  // namespace uroce::link
