// What this process does about the questions of `uroce stat`, `uroce inject` and the readers of port counters.
#pragma once

#include <string>

namespace uroce::verbs {

class Runtime;

// Needs the control lock.
std::string answer(Runtime& runtime, std::string_view question);

}  // namespace uroce::verbs
