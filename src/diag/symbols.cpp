#include "diag/symbols.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <filesystem>

#include "base/system.h"
#include "diag/demangle.h"

#ifdef UROCE_LIBBACKTRACE
#include <backtrace.h>
#endif

namespace uroce::diag {
namespace {

constinit thread_local bool reading_symbols = false;

// glibc calls no verb, and where its debug files are installed, unpacking them would stall the program for 80 ms.
bool is_of_glibc(std::string_view path) {
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return file.starts_with("libc.so") || file.starts_with("libm.so") || file.starts_with("ld-linux");
}

#ifdef UROCE_LIBBACKTRACE
backtrace_state* symbols() {
  static backtrace_state* const state = [] {
    const auto ignore = [](void*, const char*, int) {};
    backtrace_state* made = backtrace_create_state(nullptr, 1, ignore, nullptr);
    reading_symbols = true;  // The first look-up reads them all.
    if (made != nullptr)
      backtrace_syminfo(
          made, 0, [](void*, uintptr_t, const char*, uintptr_t, uintptr_t) {}, ignore, nullptr);
    reading_symbols = false;
    return made;
  }();
  return state;
}

// `frames` holds what the loader knows.
void add_lines(uintptr_t return_address, std::vector<Frame>& frames) {
  const auto ignore = [](void*, const char*, int) {};
  const auto on_symbol = [](void* data, uintptr_t address, const char* name, uintptr_t start, uintptr_t) {
    if (name == nullptr) return;
    Frame& frame = static_cast<std::vector<Frame>*>(data)->front();
    frame.function = frame.symbol = demangled(name);
    frame.offset = address + 1 - start;
  };
  const auto on_line = [](void* data, uintptr_t, const char* file, int line, const char* function) {
    if (file == nullptr) return 0;
    auto& found = *static_cast<std::vector<Frame>*>(data);
    if (!found.back().file.empty()) found.push_back(Frame{found.back()});
    found.back().function = function != nullptr ? demangled(function) : "";
    found.back().file = file;
    found.back().line = line;
    return 0;
  };
  if (symbols() == nullptr) return;
  backtrace_syminfo(symbols(), return_address - 1, on_symbol, ignore, &frames);
  backtrace_pcinfo(symbols(), return_address - 1, on_line, ignore, &frames);
  if (!frames.back().symbol.empty()) frames.back().function = frames.back().symbol;
}
#else
void add_lines(uintptr_t /*return_address*/, std::vector<Frame>& /*frames*/) {}
#endif

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the names of the linker's --wrap.
using ObjectVisitor = int (*)(dl_phdr_info*, size_t, void*);
extern "C" int __real_dl_iterate_phdr(ObjectVisitor visit, void* data);

extern "C" [[gnu::used]] int __wrap_dl_iterate_phdr(ObjectVisitor visit, void* data) {
  if (!reading_symbols) return __real_dl_iterate_phdr(visit, data);
  std::pair initiator{visit, data};
  return __real_dl_iterate_phdr(
      [](dl_phdr_info* object, size_t size, void* held) {
        const auto [function, argument] = *static_cast<decltype(initiator)*>(held);
        return is_of_glibc(object->dlpi_name) ? 0 : function(object, size, argument);
      },
      &initiator);
}
// NOLINTEND(bugprone-reserved-identifier)

std::string Frame::description(const std::string& name) const {
  const std::string source = file.empty() ? place : fmt::format("{}:{}", file, line);
  if (name.empty()) return file.empty() ? place : fmt::format("{} ({})", place, source);
  return name == symbol ? fmt::format("{}+{:#x} ({})", name, offset, source) : fmt::format("{} ({})", name, source);
}

std::vector<Frame> frames_at(uintptr_t return_address, Detail detail) {
  Dl_info found{};
  link_map* loaded = nullptr;
  if (dladdr1(pointer_to(return_address - 1), &found, reinterpret_cast<void**>(&loaded), RTLD_DL_LINKMAP) == 0)
    return {};
  // The program's own entry has no name, and argv[0] may be anything.
  std::error_code unreadable;
  const std::filesystem::path object =
      *loaded->l_name != '\0' ? loaded->l_name : std::filesystem::read_symlink("/proc/self/exe", unreadable);
  std::vector<Frame> frames{
      {object, fmt::format("{}+{:#x}", object.filename().native(), return_address - loaded->l_addr)}};
  if (found.dli_sname != nullptr) {
    frames[0].function = frames[0].symbol = demangled(found.dli_sname);
    frames[0].offset = return_address - address_of(found.dli_saddr);
  }
  if (detail == Detail::kLines) add_lines(return_address, frames);
  return frames;
}

}  // namespace uroce::diag
