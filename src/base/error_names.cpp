#include "base/error_names.h"

#include <algorithm>
#include <clocale>
#include <cstring>
#include <initializer_list>

namespace uroce {
namespace {

struct NamedNumber {
  const char* name;
  int number;
};

const char* name_among(std::initializer_list<NamedNumber> known, int number) {
  const auto* found = std::ranges::find(known, number, &NamedNumber::number);
  return found == known.end() ? nullptr : found->name;
}

// The build takes these from the system's headers.
constexpr std::initializer_list<NamedNumber> kErrnoNames{
#include "errno_names.inc"
};
constexpr std::initializer_list<NamedNumber> kSignalNames{
#include "signal_names.inc"
};

}  // namespace

const char* errno_name(int error) noexcept { return name_among(kErrnoNames, error); }
const char* errno_text(int error) noexcept { return strerror_l(error, newlocale(LC_ALL_MASK, "C", nullptr)); }
const char* signal_name(int signal) noexcept { return name_among(kSignalNames, signal); }

}  // namespace uroce
