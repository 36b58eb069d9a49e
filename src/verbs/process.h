// The library's only global state: the settings, the devices, and the adapter with its lock.
#pragma once

#include <deque>

#include "verbs/device.h"
#include "verbs/runtime.h"

namespace uroce::verbs {

// Held by every verb but those of the data path, and by the engine thread while it is awake.
// A thread cannot be cancelled while it holds it.
class ControlLock : Immovable {
 public:
  ControlLock();
  ~ControlLock();

 private:
  int cancel_state_ = 0;
};

class ControlReleased : Immovable {
 public:
  ControlReleased();
  ~ControlReleased();
};

// These need the control lock. Each creates its result on first use; only adapter() starts a thread.
std::deque<Device>& devices();
Runtime& runtime();

// What a call returns when it is refused by this rule: the profile's number, which may be negative. Needs no lock.
int error_of(const Rule& rule) noexcept;

// Whether devices() has succeeded.
bool is_configured() noexcept;
// From _exit, which may be in a signal handler or the child of a vfork.
void before_abrupt_exit() noexcept;

// Null until a device is opened.
Runtime* current_runtime() noexcept;

}  // namespace uroce::verbs
