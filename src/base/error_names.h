// Names of errors and signals, which glibc has only from 2.32. None of these allocates or follows the locale.
#pragma once

namespace uroce {

// "EINVAL", or null.
const char* errno_name(int error) noexcept;
// "Invalid argument".
const char* errno_text(int error) noexcept;
// "SIGSEGV", or null.
const char* signal_name(int signal) noexcept;

}  // namespace uroce
