// Leads a program to our libraries when it loads a libibverbs or librdmacm of its own.
//
// The loader takes its search path, its namespace and the meaning of RTLD_NEXT from the return address. So each
// function here ends in a jump to the loader's, which then sees the program's own address. libraries.cmake compiles
// this file so that those calls are jumps in every kind of build.
#include <linux/netlink.h>
#include <sys/socket.h>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "abi/interposer/private_copies.h"

using namespace uroce::interposer;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
namespace {

[[gnu::noinline]] auto next_dlsym() {
#ifdef __x86_64__
  constexpr const char* kFirstVersion = "GLIBC_2.2.5";
#else
  constexpr const char* kFirstVersion = "GLIBC_2.17";
#endif
  static constinit std::atomic<void*> found = nullptr;
  if (found.load() == nullptr) found = dlvsym(RTLD_NEXT, "dlsym", kFirstVersion);
  return reinterpret_cast<decltype(&dlsym)>(found.load());
}

}  // namespace

UROCE_INTERPOSE void* dlopen(const char* file, int mode) noexcept {
  if ((mode & RTLD_DEEPBIND) != 0) expect_private_bindings();
  const char* ours = library_in_place_of(file);
  return UROCE_NEXT(dlopen)(ours != nullptr ? ours : file, mode);
}

UROCE_INTERPOSE void* dlmopen(Lmid_t name_space, const char* file, int mode) noexcept {
  expect_private_bindings();
  const char* ours = library_in_place_of(file);
  return UROCE_NEXT(dlmopen)(ours != nullptr ? LM_ID_BASE : name_space, ours != nullptr ? ours : file, mode);
}

// It is the first that we hear from a program once its dlopen has returned.
UROCE_INTERPOSE void* dlsym(void* handle, const char* name) noexcept {
  if (handle != RTLD_DEFAULT && handle != RTLD_NEXT) {
    if (void* ours = take_over(handle, name, next_dlsym())) return ours;
  }
  return next_dlsym()(handle, name);
}

// A stock libibverbs starts by asking the kernel for its devices. One that gets this far is out of our reach.
UROCE_INTERPOSE int socket(int domain, int type, int protocol) noexcept {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
    uroce_note_private_library(
        "this program asks the kernel for RDMA devices, as a libibverbs.a or the rdma tool does");
  return UROCE_NEXT(socket)(domain, type, protocol);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
