#include "diag/call_site.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <filesystem>
#include <span>

#include "base/system.h"

#ifdef UROCE_LIBBACKTRACE
#include <backtrace.h>
#endif

extern "C" const char __ehdr_start, __etext;  // NOLINT(bugprone-reserved-identifier): the linker's.

namespace uroce::diag {
namespace {

constinit thread_local bool own_thread = false;

bool is_ours(uintptr_t address) { return address >= address_of(&__ehdr_start) && address < address_of(&__etext); }

bool is_wrapper(std::string_view function) {
  function.remove_prefix(std::min(function.find_first_not_of('_'), function.size()));
  return function.starts_with("ibv_") || function.starts_with("rdma_post_") || function.starts_with("rdma_reg_");
}

std::string demangled(const std::string& name) {
  const std::unique_ptr<char, decltype(&std::free)> plain{
      name.starts_with("_Z") ? __cxxabiv1::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free};
  return plain ? plain.get() : name;
}

constinit thread_local bool reading_symbols = false;

// glibc calls no verb, and where its debug files are installed, unpacking them would stall the program for 80 ms.
bool is_of_glibc(std::string_view path) {
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return file.starts_with("libc.so") || file.starts_with("libm.so") || file.starts_with("ld-linux");
}

struct Frame {
  std::string symbol;
  uintptr_t offset = 0;
  // Of the innermost function that is the program's own, inlined or not.
  std::string file;
  int line = 0;
  bool only_wrappers = false;
};

#ifdef UROCE_LIBBACKTRACE
// The inline functions of the public headers, by their file or else by their name.
bool is_public_header(std::string_view file) {
  return file.ends_with("infiniband/verbs.h") || file.ends_with("rdma/rdma_verbs.h");
}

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

Frame look_up(uintptr_t return_address) {
  const auto ignore = [](void*, const char*, int) {};
  Frame frame;
  const auto on_symbol = [](void* data, uintptr_t address, const char* name, uintptr_t start, uintptr_t) {
    if (name != nullptr) *static_cast<Frame*>(data) = {name, address + 1 - start};
  };
  const auto on_line = [](void* data, uintptr_t, const char* file, int line, const char*) {
    Frame& found = *static_cast<Frame*>(data);
    if (file == nullptr) return 0;
    found.only_wrappers = is_public_header(file);

    found.file = file;
    found.line = line;
    return found.only_wrappers ? 0 : 1;
  };
  if (symbols() == nullptr) return frame;
  backtrace_syminfo(symbols(), return_address - 1, on_symbol, ignore, &frame);
  backtrace_pcinfo(symbols(), return_address - 1, on_line, ignore, &frame);
  if (frame.file.empty()) frame.only_wrappers = is_wrapper(demangled(frame.symbol));
  return frame;
}
#else
Frame look_up(uintptr_t /*return_address*/) { return {}; }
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

void mark_own_thread() noexcept { own_thread = true; }

CallSite CallSite::here() noexcept {
  CallSite site;
  std::span<uintptr_t> left{site.frames_};
  const auto on_frame = [](_Unwind_Context* context, void* data) {
    auto& room = *static_cast<std::span<uintptr_t>*>(data);
    const uintptr_t address = _Unwind_GetIP(context);
    if (is_ours(address)) return _URC_NO_REASON;
    room.front() = address;
    room = room.subspan(1);
    return room.empty() ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  if (!own_thread) _Unwind_Backtrace(on_frame, &left);
  return site;
}

CallSite CallSite::posted_from(const void* return_address) noexcept {
  CallSite site = here();
  if (site.frames_[0] != address_of(return_address)) site.frames_ = {address_of(return_address)};
  return site;
}

// The outer frames are left out: one line of a loop is one site, whoever calls it.
uint64_t CallSite::digest() const { return frames_[0] * 31 + frames_[1]; }

CallSite::Name CallSite::name() const {
  Name name;
  for (const uintptr_t address : frames_) {
    Dl_info object{};
    link_map* loaded = nullptr;
    if (address == 0 || dladdr1(pointer_to(address), &object, reinterpret_cast<void**>(&loaded), RTLD_DL_LINKMAP) == 0)
      break;
    // The program's own entry has no name, and argv[0] may be anything.
    std::error_code unreadable;
    const std::string file =
        (*loaded->l_name != '\0' ? loaded->l_name : std::filesystem::read_symlink("/proc/self/exe", unreadable))
            .filename();
    if (file == "librdmacm.so.1") continue;
    const Frame frame = look_up(address);
    name.description = name.place = fmt::format("{}+{:#x}", file, address - loaded->l_addr);
    if (!frame.symbol.empty()) name.description = fmt::format("{}+{:#x}", demangled(frame.symbol), frame.offset);
    if (!frame.file.empty()) {
      name.description += fmt::format(" ({}:{})", frame.file, frame.line);
    } else if (!frame.symbol.empty()) {
      name.description += fmt::format(" ({})", name.place);
    }
    if (!frame.only_wrappers) break;
  }
  return name;
}

}  // namespace uroce::diag
