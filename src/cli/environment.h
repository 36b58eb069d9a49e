// Turns the user's options into the environment under which a program finds the device.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "profile/settings.h"

namespace CLI {
class App;
}

namespace uroce::cli {

struct DeviceOptions {
  std::map<std::string, std::string> variables;
  std::vector<std::string> overrides;
  std::vector<std::string> faults;
  Words allowed;
  Words suppression_files;
  Words break_on;
  std::string capture;
  std::string log;
  bool quiet = false;
  bool strict = false;
  bool chaos = false;
  bool backtrace = false;
};

void add_device_options(CLI::App& command, DeviceOptions& options);

std::filesystem::path library_folder();
// What the library will read, with `environment` laid over ours.
Settings settings_under(const std::map<std::string, std::string>& environment);

// On standard error.
void print_notes(const std::vector<std::string>& notes);

// Checks the settings as the library will. What is already in the environment counts, unless an option replaces it.
std::map<std::string, std::string> environment_for(const DeviceOptions& options);

}  // namespace uroce::cli
