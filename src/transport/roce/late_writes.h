// Under --chaos, holds back the bytes of WRITEs into regions with relaxed ordering, so that the next such WRITEs of the
// same batch of packets overtake them. The wire shard stays locked meanwhile, so their keys cannot go.
#pragma once

#include <vector>

#include "engine/responder.h"

namespace uroce::roce {

class LateWrites {
 public:
  LateWrites(engine::Process& self, const engine::QpContext& qp) : self_(self), qp_(qp) {}

  // Responds to a packet of a SEND or a WRITE, which is `data`.
  [[gnu::cold, gnu::noinline]] engine::Reply respond(engine::Target target, const engine::Request& request,
                                                     mem::LocalBytes& data);
  // Before any other request, and before any acknowledgement.
  void place() {
    if (!held_.empty()) [[unlikely]]
      place_held();
  }

 private:
  struct Held {
    engine::LateCopy copy;
    std::vector<std::byte> bytes;
  };

  [[gnu::cold, gnu::noinline]] void place_held();

  engine::Process& self_;
  const engine::QpContext& qp_;
  std::vector<Held> held_;
  uint64_t writes_ = 0;
  bool holds_this_write_ = false;
  bool is_overtaken_ = false;
};

}  // namespace uroce::roce
