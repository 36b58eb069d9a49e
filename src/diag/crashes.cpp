#include "diag/crashes.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "diag/call_site.h"
#include "diag/report_memory.h"

namespace uroce::diag {
namespace {

// Allocates nothing: the crash may be the allocator's.
void store_places(const CallSite& stack, std::span<char> room) {
  for (const uintptr_t address : stack.addresses()) {
    Dl_info object{};
    if (dladdr(pointer_to(address), &object) == 0) continue;
    const std::string_view path{object.dli_fname};
    const size_t size = fmt::format_to_n(room.data(), room.size() - 1, "    {}+{:#x}\n",
                                         path.substr(path.rfind('/') + 1), address - address_of(object.dli_fbase))
                            .size;
    room = room.subspan(std::min(size, room.size() - 1));
  }
}

void on_crash(int signal) {
  ReportMemory::Crash& crash = report_memory()->crash;
  if (int none = 0; crash.signal.compare_exchange_strong(none, signal)) {
    const CallSite stack = CallSite::interrupted();
    store_places(stack, crash.places.bytes);
    // Names need the allocator, which may be locked for good.
    constexpr unsigned kSecondsForNames = 3;
    std::signal(SIGALRM, SIG_DFL);
    alarm(kSecondsForNames);
    crash.backtrace.assign(stack.backtrace("    "));
  }
  std::signal(signal, SIG_DFL);
  raise(signal);
}

}  // namespace

void record_crashes() noexcept {
  for (const int signal : kCrashSignals) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = on_crash;
    action.sa_flags = SA_NODEFER | SA_ONSTACK;
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace uroce::diag
