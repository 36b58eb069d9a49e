// The PCI hierarchy that the devices of a NIC profile sit in. It has a domain of its own, with a root complex for each
// NUMA node, so no address meets one of the machine's.
#pragma once

#include "inspect/device/file_tree.h"
#include "profile/profile.h"

namespace uroce::verbs {

// Adds the cards and their bridges, and gives each card's folder.
std::vector<std::filesystem::path> add_pci_hierarchy(FileTree& tree, const Profile& profile, size_t cards);

}  // namespace uroce::verbs
