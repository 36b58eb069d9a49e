// What a vendor's library asks of a QP or a request, beyond what verbs' structures have room for.
#pragma once

#include <optional>
#include <vector>

#include "engine/send_queue.h"

namespace uroce::verbs {

struct VendorQpOptions {
  // Of SRD.
  bool unsolicited_writes = false;
  bool inline_writes = false;
  // Of libmlx5.
  uint64_t send_ops = 0;  // As engine::OpcodeInfo has them.
  uint64_t dc_key = 0;
  uint32_t streams_to_fail = 1;
};

struct VendorFields {
  std::optional<engine::SendWqe::Datagram> address;
  engine::KeyChange key_change{};
  std::vector<shm::KeyPart> key_parts;
  uint16_t most_key_parts = 0;

  // The rest is of an entry in the card's own format, whose ibv_send_wr has the opcode kWrDecided. No call can refuse
  // it, so what is wrong with it goes into its completion.
  uint8_t opcode = engine::kWrDecided;
  uint16_t flags = 0;
  Status fault;
  std::string fault_reason;
  std::vector<ibv_sge> sges;  // Those with engine::kInlineKey point into `bytes`.
  std::vector<std::byte> bytes;
};

// Every request that does not come from ibv_post_send or ibv_bind_mw is one of these.
struct WorkRequest : ibv_send_wr {
  VendorFields* vendor;
};

}  // namespace uroce::verbs
