#pragma once

namespace uroce::cli {

// Moves this process into new namespaces of those CLONE_ kinds. Without privileges that takes a user namespace too, in
// which it stays who it is. Throws std::system_error.
void enter_namespaces(int kinds);

// A network with only loopback, and a /sys that says so where that can be mounted. Throws SettingError.
void enter_private_network();

}  // namespace uroce::cli
