// What this process tells `uroce stat`.
#pragma once

#include <string>

namespace uroce::verbs {

class Runtime;

// JSON. Needs the control lock.
std::string describe_process(Runtime& runtime);

}  // namespace uroce::verbs
