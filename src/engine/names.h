// The constants' own names, for explanations.
#pragma once

#include <infiniband/verbs.h>

#include <string_view>

namespace uroce::engine {

std::string_view name_of(ibv_qp_state state);
std::string_view name_of(ibv_qp_type type);
std::string_view name_of(ibv_wc_status status);
std::string_view name_of_right(uint32_t access_flag);

}  // namespace uroce::engine
