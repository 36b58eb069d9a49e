#pragma once

#include <array>
#include <csignal>

namespace uroce::diag {

inline constexpr std::array kCrashSignals{SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP, SIGSYS};

// For a sweep: from now on, a crash that the program does not handle leaves its stack in the report memory.
void record_crashes() noexcept;

}  // namespace uroce::diag
