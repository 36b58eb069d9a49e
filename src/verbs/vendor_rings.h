// The rings in a vendor's format that its library adds to a QP, an SRQ or a CQ, which then owns them.
#pragma once

#include <infiniband/verbs.h>

#include <span>

#include "base/system.h"
#include "engine/cqe.h"

namespace uroce::verbs {

// The rings that the program writes. They need the control lock.
class WorkRings : Immovable {
 public:
  virtual ~WorkRings() = default;
  // The QP has been reset.
  virtual void rewind() = 0;
};

// The ring that the program reads. Once a CQ has one, all of its completions go there.
class CqRing : Immovable {
 public:
  virtual ~CqRing() = default;
  // For a program that goes on calling verbs. The first two take the control lock.
  virtual int poll(std::span<ibv_wc> completions, engine::CqeDetail* detail) noexcept = 0;
  virtual void arm(bool solicited_only) noexcept = 0;
  // False if it holds more.
  virtual bool resize(uint32_t /*capacity*/) { return false; }
};

}  // namespace uroce::verbs
