// What follows from a profile's values: the limits that its hardware leaves, and the atomic capability.
#pragma once

#include "profile/description.h"

namespace uroce {

// Throws SettingError, naming both, if two values are at odds.
void derive(Profile& profile, const Description& description);

}  // namespace uroce
