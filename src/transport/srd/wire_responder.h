// The receiving half of SRD's packets, for all QPs of one wire shard. It has no socket or clock. Needs that shard's
// lock.
#pragma once

#include <map>

#include "engine/engine.h"
#include "link/sink.h"
#include "transport/srd/responder.h"

namespace uroce::srd {

class WireResponder : Immovable {
 public:
  WireResponder(engine::Engine& engine, engine::Shard shard, AddressBook& addresses, link::PacketSink& sink)
      : engine_(engine), shard_(shard), addresses_(addresses), sink_(sink) {}

  struct Delivery {
    const proto::Packet& packet;
    const engine::Route& back;
    const engine::QpContext* qp;  // If it is there; only faults look at it.
    bool is_congested;
  };
  // False if the packet makes no sense.
  bool on_request(const Delivery& delivery);

 private:
  struct Slot {
    uint32_t incarnation;
    uint16_t index;
    uint32_t source;
    OtherUser user;
    std::array<uint8_t, 16> gid;
    auto operator<=>(const Slot&) const = default;  // NOLINT(modernize-use-nullptr): clang 14 mistakes the 0.
  };
  // The last one in a slot. It outlasts its QP, so a repeat is still acknowledged.
  struct Message {
    uint32_t sequence = 0;
    uint32_t taken = 0;  // Segments.
    EfaStatus status = EfaStatus::kOk;
    std::optional<Psn> turned_away{};  // Its sender may have given up, so older copies must not get in.
    std::vector<std::byte> start{};    // Of a SEND, which takes a receive only once it is whole.
    std::string reason{};              // For `status`, since the first ACK may be lost.

    size_t bytes_held() const { return start.size() + reason.size(); }
  };

  Message* message_for(const Delivery& delivery);
  Answer take(const Delivery& delivery, Message& message);
  void serve_read(const Delivery& delivery);
  Answer carry_out(const Delivery& delivery, engine::Request request, mem::Piece bytes);
  void acknowledge(const Delivery& delivery, uint32_t segments, Answer answer, std::string_view reason);

  engine::Engine& engine_;
  engine::Shard shard_;
  AddressBook& addresses_;
  link::PacketSink& sink_;
  engine::QpView qp_{};
  // When the first has cost enough, it takes the place of the second. So a stranger cannot fill our memory.
  std::map<Slot, Message> recent_;
  std::map<Slot, Message> older_;
  size_t recent_cost_ = 0;
};

}  // namespace uroce::srd
