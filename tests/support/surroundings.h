// What tests see of the host around a process, and do to it.
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>

#include <cstddef>
#include <utility>
#include <vector>

namespace uroce::test {

// Descriptors, and mappings of uroce's files.
std::pair<long, long> footprint();

// `code` begins with the call's number loaded, and what it lets through is allowed.
void filter_calls(std::vector<sock_filter> code);
void forbid_reaching_other_processes();

// Only under scripts/two-hosts, whose PID namespace holds nothing but what the test started. Gives their number.
size_t kill_port_holders();

}  // namespace uroce::test
