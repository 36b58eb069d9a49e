#pragma once

#include <dirent.h>

namespace uroce::interposer {

// Whether the stream lists a folder of ours, or a real one that has entries of ours.
bool has_our_entries(DIR* stream);

}  // namespace uroce::interposer
