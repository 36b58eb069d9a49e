#include "abi/mlx5/ucx_fallback.h"

#include <unistd.h>

#include "base/imports.h"
#include "diag/call_site.h"

namespace uroce::abi::mlx5 {
namespace {

// Its only other use there is in the log of a UD endpoint.
pid_t rounded_pid() { return getpid() & ~0xff; }

}  // namespace

void cancel_ucx_atomic_offset() {
  const diag::CallSite site = diag::CallSite::here(diag::CallSite::kShallow);
  for (const uintptr_t address : site.addresses()) {
    Dl_info found{};
    link_map* object = nullptr;
    if (dladdr1(pointer_to(address), &found, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) == 0 ||
        std::string_view{object->l_name}.find("libuct_ib") == std::string_view::npos)
      continue;
    return Imports{*object}.rebind([](std::string_view name, bool /*is_its_own*/, const void* /*target*/) {
      return name == "getpid" ? reinterpret_cast<void*>(rounded_pid) : nullptr;
    });
  }
}

}  // namespace uroce::abi::mlx5
