#pragma once

#include "diag/counters.h"

namespace uroce::link {

using diag::Counter;
// Changed only under the wire's lock.
using Counters = diag::Counters;

}  // namespace uroce::link
