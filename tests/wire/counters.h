#pragma once

#include <cstdint>
#include <fstream>
#include <string>

namespace uroce::test {

// Of this process's wire.
inline uint64_t counter(const std::string& name) {
  uint64_t value = UINT64_MAX;
  std::ifstream{"/sys/class/infiniband/uroce0/ports/1/hw_counters/" + name} >> value;
  return value;
}

}  // namespace uroce::test
