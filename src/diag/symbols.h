// Names the code at an address.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace uroce::diag {

struct Frame {
  std::string object;  // The path of the program or the library.
  std::string place;   // "server+0x1a2b": the same in every run.
  std::string symbol;  // Of the function that holds the code, demangled.
  uintptr_t offset = 0;
  // The rest needs debugging information. These are of the innermost function, which may have been inlined.
  std::string function;
  std::string file;
  int line = 0;

  // "main+0x4c (server.c:31)", with `name` for the symbol.
  std::string description(const std::string& name) const;
};

enum class Detail : uint8_t {
  kObjects,  // Quick: only what the loader knows.
  kLines,    // The first use reads every object's symbols.
};

// One for each function that is under way at this return address, innermost first. None if no object holds it.
std::vector<Frame> frames_at(uintptr_t return_address, Detail detail);

}  // namespace uroce::diag
