// The rings in a vendor's format that its library adds to a QP or a CQ, which then owns them.
#pragma once

#include <infiniband/verbs.h>

#include <span>

#include "base/system.h"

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
  // For a program that goes on calling verbs. These take the control lock.
  virtual int poll(std::span<ibv_wc> completions) noexcept = 0;
  virtual void arm() noexcept = 0;
};

}  // namespace uroce::verbs
