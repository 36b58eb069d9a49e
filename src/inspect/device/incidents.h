// Faults that happen to a device: a port going down, a fatal error, a CQ or SRQ failing. Needs the control lock.
#pragma once

#include "base/clock.h"

namespace uroce::verbs {

class Runtime;

// Brings about those that are due, and has the engine thread woken for the next.
void run_incidents(Runtime& runtime);
void bring_ports_up(Runtime& runtime);

}  // namespace uroce::verbs
