#pragma once

#include <string>

namespace uroce::diag {

// Of C++, or of Rust in either of its schemes. Any other name comes back as it is.
std::string demangled(const std::string& symbol);

}  // namespace uroce::diag
