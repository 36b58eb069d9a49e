// What a process's faults do to the packets that it sends. Needs its wire shard's lock.
#pragma once

#include <map>
#include <unordered_map>

#include "engine/qp_context.h"
#include "inspect/fault/injector.h"
#include "proto/packet.h"

namespace uroce::link {

class PacketFaults {
 public:
  struct Fate {
    bool dropped = false;
    bool corrupted = false;
    bool duplicated = false;
    Duration wait_to_be_overtaken{};
    Duration delay{};
  };

  explicit PacketFaults(const std::vector<std::string>& device_names) : device_names_(device_names) {}

  // `qp` is null for QP1.
  Fate decide(const engine::QpContext* qp, const engine::Route& route, const proto::Packet& packet);
  void forget(uint32_t qp_order) { streams_.erase(qp_order); }

 private:
  // Packets are first sent in order, so their rank is the same in every run, however often some are sent again.
  struct Stream {
    std::optional<Psn> newest;
    uint64_t count = 0;
    std::map<uint32_t, std::pair<uint64_t, uint32_t>> lost;  // By PSN: the rank, and how often.
  };
  struct Streams {
    Stream requests;
    Stream responses;
    uint32_t newest_msn = 0;
    uint64_t acks = 0;
  };

  const std::vector<std::string>& device_names_;
  std::unordered_map<uint32_t, Streams> streams_;
};

// Flips one bit of a sealed packet, so that its ICRC is wrong whichever IP ID the receiver assumes.
void corrupt(proto::Envelope envelope, std::span<std::byte> packet);

}  // namespace uroce::link
