// What this process does about the questions of `uroce stat`, `uroce inject` and the readers of port counters.
#pragma once

#include <string>

namespace uroce::verbs {

class Adapter;

// Needs the control lock.
std::string answer(Adapter& adapter, std::string_view question);

}  // namespace uroce::verbs
