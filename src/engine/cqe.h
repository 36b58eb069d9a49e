#pragma once

#include <cstdint>

namespace uroce::engine {

// The start of whatever waits in a CQ to be polled: a SendWqe or a Receive.
struct Cqe {
  Cqe* next;
  uint64_t wr_id;
  uint32_t position;  // In its queue.
  bool is_send;
  uint8_t vendor_error;  // Of a send.
};

// What an ibv_wc has no room for.
struct CqeDetail {
  uint64_t timestamp;
  uint32_t wqe_index;  // In a vendor's ring. For a request that a call posted, how many came before it.
  uint8_t opcode;      // Of a send.
  bool is_solicited;
};

}  // namespace uroce::engine
