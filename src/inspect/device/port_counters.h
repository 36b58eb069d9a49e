// The files of sysfs's `counters`. Needs the control lock.
#pragma once

#include <map>

#include "base/ids.h"
#include "base/words.h"

namespace uroce::verbs {

class Runtime;

Words port_counter_names();
// This process's share, as it tells others.
std::string own_port_counters_text(Runtime& runtime, Endpoint port);
// Summed over this user's running processes. Lets go of the control lock meanwhile.
std::map<std::string, uint64_t> port_counters(Endpoint port);

}  // namespace uroce::verbs
