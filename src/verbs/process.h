// The library's only global state: the settings, the devices, and the runtime with its lock.
#pragma once

#include <deque>

#include "verbs/device.h"
#include "verbs/runtime.h"

namespace uroce::verbs {

// Held by every verb but those of the data path, and by the engine thread while it handles events.
// A thread cannot be cancelled while it holds it.
class ControlLock : Immovable {
 public:
  ControlLock();
  ~ControlLock();

 private:
  int cancel_state_ = 0;
};

// For a ControlReleased.
ControlMutex& control_mutex();

// These need the control lock. Each creates its result on first use; only runtime() starts a thread.
std::deque<Device>& devices();
Inventory& inventory();
Runtime& runtime();
// Once no device is open: gives back the engine thread, the peer id and the shared memory.
void release_runtime();

// What a call returns when it is refused by this rule: the profile's number, which may be negative. Needs no lock.
int error_of(const Rule& rule) noexcept;

void note_fork_init() noexcept;

// Whether devices() has succeeded.
bool is_configured() noexcept;
// From _exit, which may be in a signal handler or the child of a vfork.
void before_abrupt_exit() noexcept;

// Null until a device has been opened. Needs no lock.
inspect::Quarantine* quarantine() noexcept;
// Null while no device is open. Needs the control lock, an open device, or a RuntimeUse.
Runtime* current_runtime() noexcept;

// Keeps the runtime from being released. Takes no lock.
class RuntimeUse : Immovable {
 public:
  RuntimeUse() noexcept;
  ~RuntimeUse();
};

}  // namespace uroce::verbs
