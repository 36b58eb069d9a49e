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

}  // namespace uroce::engine
