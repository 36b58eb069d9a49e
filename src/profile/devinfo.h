// Finds the devices in the output of `ibv_devinfo -v`, however it was pasted.
#pragma once

#include "profile/description.h"

namespace uroce {

struct PastedDevice {
  std::string name;  // Empty if the paste begins after it.
  // By profile key, and not yet checked. Of the ports, only the first is read.
  Statements values;
  // By index: the address and its type, as printed.
  std::map<size_t, std::string> gids;
  Words remarks;
};

// `origin` names the text in each statement.
std::vector<PastedDevice> parse_devinfo(std::string_view text, std::string_view origin);
bool is_devinfo(std::string_view text);

// The keys that ibv_devinfo prints for every device.
Words devinfo_keys();

}  // namespace uroce
