// What tests see of the host around a process, and do to it.
#pragma once

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/types.h>

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

namespace uroce::test {

// Descriptors, and mappings of uroce's files.
std::pair<long, long> footprint();
// Or below it, since `before` may count the socket of a peer that has only asked who we are.
testing::AssertionResult footprint_falls_to(std::pair<long, long> before);

// `code` begins with the call's number loaded, and what it lets through is allowed.
void filter_calls(std::vector<sock_filter> code);
// setsockopt for that option of SOL_SOCKET does nothing, and gives that errno or succeeds.
void answer_socket_option(uint32_t option, uint32_t error);
void forbid_reaching_other_processes();
// Refuses each call and option that uroce can do without, as Linux 4.18 or gVisor would.
void refuse_all_that_is_optional();

void shell(const std::string& command);

// Only under scripts/two-hosts, whose PID namespace holds nothing but what the test started. Gives their number.
size_t kill_port_holders();

// A socket that is connected to, or listens under, one of the names by which a user's processes find each other.
int call_socket(uid_t user, const std::string& name);
int take_socket(uid_t user, const std::string& name);

}  // namespace uroce::test
