// Puts the device's files into /sys itself, for programs that read them without the C library.
#pragma once

#include <map>
#include <string>

namespace uroce::cli {

// Moves this process into a mount namespace of its own. The files are written once, under `environment`.
void mount_sysfs(const std::map<std::string, std::string>& environment);

}  // namespace uroce::cli
