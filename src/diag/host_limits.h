#pragma once

#include <exception>
#include <string_view>

#include "base/status.h"

namespace uroce {

// The host refused us something with that errno. The reason names the limit that gives such an error, and its value.
[[gnu::cold, gnu::noinline]] Status reject_for_host(int error, std::string_view what) noexcept;
[[gnu::cold, gnu::noinline]] Status reject_for_host(const std::exception& failure) noexcept;

}  // namespace uroce
