#pragma once

#include <fstream>
#include <sstream>
#include <string>

namespace uroce::test {

// Whether the page is in uroce's arena, which is to say mapped by peers.
inline bool is_moved(const void* page) {
  std::ifstream maps{"/proc/self/maps"};
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::istringstream{line} >> std::hex >> begin >> dash >> end;
    if (reinterpret_cast<uintptr_t>(page) - begin < end - begin) return line.find("uroce-pages") != std::string::npos;
  }
  return false;
}

// A number from /proc/self/status, such as "VmRSS:" in KiB.
inline long status_field(const std::string& name) {
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word && word != name;) {
  }
  long value = 0;
  status >> value;
  return value;
}

}  // namespace uroce::test
