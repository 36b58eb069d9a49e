// What this process tells `uroce stat`.
#pragma once

#include <string>

namespace uroce::verbs {

class Adapter;

// JSON. Needs the control lock.
std::string describe_process(Adapter& adapter);

}  // namespace uroce::verbs
