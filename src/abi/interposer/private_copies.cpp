#include "abi/interposer/private_copies.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "abi/interposer/stand_in.h"
#include "base/imports.h"
#include "base/system.h"

namespace uroce::interposer {
namespace {

struct Library {
  std::string_view stem;
  const char* soname;
  const char* hallmark;  // A function that the library has, and that no wrapper of it would define.
};
constexpr std::array kLibraries{Library{"libibverbs", "libibverbs.so.1", "ibv_cmd_poll_cq"},
                                Library{"librdmacm", "librdmacm.so.1", "rsocket"},
                                Library{"libefa", "libefa.so.1", "efadv_create_driver_qp"},
                                Library{"libmlx5", "libmlx5.so.1", "mlx5dv_create_flow_action_esp"}};

// Packagers rename a library that they bundle: libibverbs-1a2b3c4d.so.1.14.
const Library* library_named(std::string_view file) {
  file.remove_prefix(file.rfind('/') + 1);
  for (const Library& library : kLibraries) {
    if (!file.starts_with(library.stem)) continue;
    std::string_view rest = file.substr(library.stem.size());
    while (rest.starts_with('-'))
      rest.remove_prefix(std::min(rest.find_first_not_of("0123456789abcdef", 1), rest.size()));
    if (rest.starts_with(".so")) return &library;
  }
  return nullptr;
}

bool is_of_rdma(std::string_view symbol) {
  return symbol.starts_with("ibv_") || symbol.starts_with("_ibv_") || symbol.starts_with("rdma_") ||
         symbol.starts_with("efadv_") || symbol.starts_with("mlx5dv_") || symbol.starts_with("_mlx5dv_") ||
         symbol.starts_with("__mlx5dv_");
}

// What an object that looked in the usual order would get for this name, if we stand in for it. Else null.
void* usual_binding(const char* symbol, bool has_our_libc, LookUp look_up) {
  // No guard: a thread that waited at one could hold the loader's lock.
  static constinit std::atomic<void*> interposer = nullptr;
  if (interposer == nullptr) interposer = dlopen("liburoce-interposer.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const bool ours = is_of_rdma(symbol) || (has_our_libc && !std::string_view{symbol}.starts_with("_Z") &&
                                           object_holding(look_up(interposer, symbol)) == object_holding(&kLibraries));
  return ours ? look_up(RTLD_DEFAULT, symbol) : nullptr;
}

constinit std::atomic<bool> has_private_bindings = false;
constinit std::atomic<bool> rebinding_is_due = false;
// Those that are rebound since the last such load. It only saves work.
constinit std::array<std::atomic<void*>, 61> rebound_handles{};

void rebind_with_dependencies(void* handle, LookUp look_up) {
  Lmid_t name_space = LM_ID_BASE;
  if (dlinfo(handle, RTLD_DI_LMID, &name_space) != 0) return;
  std::vector<void*> handles{handle};
  for (size_t index = 0; index < handles.size(); ++index) {
    link_map* object = nullptr;
    if (dlinfo(handles[index], RTLD_DI_LINKMAP, &object) != 0) continue;
    const Imports imports{*object};
    imports.rebind([&](const char* name, bool is_its_own, const void* /*target*/) {
      // An object that has libibverbs.a in it defines the functions itself.
      return is_its_own && !is_of_rdma(name) ? nullptr : usual_binding(name, name_space == LM_ID_BASE, look_up);
    });
    for (const char* name : imports.dependencies()) {
      void* needed = UROCE_NEXT(dlmopen)(name_space, name, RTLD_LAZY | RTLD_NOLOAD);
      if (needed == nullptr) continue;
      dlclose(needed);  // The object that needs it keeps it.
      if (std::ranges::count(handles, needed) == 0) handles.push_back(needed);
    }
  }
}

// An object that does its work in a constructor gives us no chance.
[[gnu::destructor]] void note_what_was_never_rebound() {
  for (const link_map* object = _r_debug.r_map; rebinding_is_due && object != nullptr; object = object->l_next) {
    // Under its own name, it is ours.
    const Library* library = library_named(object->l_name);
    if (library != nullptr &&
        std::string_view{object->l_name}.find(std::string{library->stem} + '-') != std::string::npos)
      uroce_note_private_library((std::string{object->l_name} + " was loaded under RTLD_DEEPBIND").c_str());
  }
}

}  // namespace

const char* library_in_place_of(const char* file) noexcept {
  const Library* library = file == nullptr ? nullptr : library_named(file);
  if (library == nullptr) return nullptr;
  // A program that tries several paths must still find that one is not there.
  const ErrnoKept kept;
  const std::string_view name{file};
  const bool is_plain_path = name.find('/') != std::string_view::npos && name.find('$') == std::string_view::npos;
  return is_plain_path && access(file, R_OK) != 0 ? nullptr : library->soname;
}

void expect_private_bindings() noexcept {
  for (std::atomic<void*>& handle : rebound_handles) handle = nullptr;
  has_private_bindings = true;
  rebinding_is_due = true;
}

void* take_over(void* handle, const char* name, LookUp look_up) noexcept {
  const ErrnoKept kept;
  std::atomic<void*>& rebound = rebound_handles.at(address_of(handle) / alignof(max_align_t) % rebound_handles.size());
  if (has_private_bindings && rebound != handle) {
    rebinding_is_due = false;
    rebind_with_dependencies(handle, look_up);
    rebound = handle;
  }
  const void* holder = is_of_rdma(name) ? object_holding(look_up(handle, name)) : nullptr;
  for (const Library& library : kLibraries) {
    if (holder == nullptr || holder != object_holding(look_up(handle, library.hallmark))) continue;
    return look_up(dlopen(library.soname, RTLD_LAZY | RTLD_NOLOAD), name);
  }
  return nullptr;
}

}  // namespace uroce::interposer
