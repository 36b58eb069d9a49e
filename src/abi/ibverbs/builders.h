#pragma once

#include "verbs/qp_handle.h"

namespace uroce::abi {

// The ibv_wr_ calls.
extern const ExtendedQp kBuilders;

}  // namespace uroce::abi
