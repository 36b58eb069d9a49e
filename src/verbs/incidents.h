// Faults that happen to a device: a port going down, a fatal error, a CQ or SRQ failing. Needs the control lock.
#pragma once

#include "base/clock.h"

namespace uroce::verbs {

class Adapter;

// Brings about those that are due, and has the progress thread woken for the next.
void run_incidents(Adapter& adapter);
void bring_ports_up(Adapter& adapter);

}  // namespace uroce::verbs
