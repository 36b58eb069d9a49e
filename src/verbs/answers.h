// What this process tells `uroce stat`, `uroce inject` and the readers of port counters. Needs the control lock.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/ids.h"

namespace uroce::verbs {

class Adapter;

std::string answer(Adapter& adapter, std::string_view question);

std::vector<std::string> port_counter_names();
// The files of sysfs's `counters`, summed over this user's running processes. Lets go of the control lock meanwhile.
std::map<std::string, uint64_t> port_counters(Endpoint port);

}  // namespace uroce::verbs
