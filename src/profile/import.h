// Makes a profile from a paste: its figures, over the quirks of the built-in profile that suits its vendor.
#pragma once

#include "profile/description.h"

namespace uroce {

struct Import {
  std::string base;
  Statements statements;    // What goes over the base.
  Description description;  // The two together.
  Words notes;              // What was missing, and what was assumed.
};

// `device` picks one of several, and may be empty. Throws SettingError.
Import import_devinfo(std::string_view text, std::string_view origin, std::string_view device);

}  // namespace uroce
