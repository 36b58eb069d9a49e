#pragma once

#include "diag/counters.h"

namespace uroce::link {

using diag::Counter;
// All wire shards share one set, so they change it by add_shared.
using Counters = diag::Counters;

}  // namespace uroce::link
