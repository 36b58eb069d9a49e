#include "abi/interposer/private_copies.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "abi/interposer/stand_in.h"
#include "base/system.h"

namespace uroce::interposer {
namespace {

struct Library {
  std::string_view stem;
  const char* soname;
  const char* hallmark;  // A function that the library has, and that no wrapper of it would define.
};
constexpr std::array kLibraries{Library{"libibverbs", "libibverbs.so.1", "ibv_cmd_poll_cq"},
                                Library{"librdmacm", "librdmacm.so.1", "rsocket"}};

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
  return symbol.starts_with("ibv_") || symbol.starts_with("_ibv_") || symbol.starts_with("rdma_");
}

const void* object_holding(const void* address) {
  Dl_info object{};
  return address != nullptr && dladdr(address, &object) != 0 ? object.dli_fbase : nullptr;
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

// A loaded object's references to other objects.
class Imports {
 public:
  explicit Imports(const link_map& object) : object_(object) {}

  std::vector<const char*> dependencies() const {
    std::vector<const char*> names;
    for (const ElfW(Dyn)* entry = object_.l_ld; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_NEEDED) names.push_back(table<char>(DT_STRTAB) + entry->d_un.d_val);
    }
    return names;
  }

  void rebind(bool has_our_libc, LookUp look_up) const {
    for (const auto& [start, size] : {std::pair{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}}) {
      for (const ElfW(Rela) & relocation : std::span{table<ElfW(Rela)>(start), value(size) / sizeof(ElfW(Rela))}) {
        const ElfW(Sym)& symbol = table<ElfW(Sym)>(DT_SYMTAB)[ELF64_R_SYM(relocation.r_info)];
        const char* name = table<char>(DT_STRTAB) + symbol.st_name;
        // An object that has libibverbs.a in it defines the functions itself.
        if (!holds_address(relocation) || (symbol.st_shndx != SHN_UNDEF && !is_of_rdma(name))) continue;
        if (void* ours = usual_binding(name, has_our_libc, look_up)) store(object_.l_addr + relocation.r_offset, ours);
      }
    }
  }

 private:
  static bool holds_address(const ElfW(Rela) & relocation) {
#ifdef __x86_64__
    constexpr std::array<uint64_t, 3> kTypes{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT, R_X86_64_64};
#else
    constexpr std::array<uint64_t, 3> kTypes{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT, R_AARCH64_ABS64};
#endif
    return relocation.r_addend == 0 && std::ranges::count(kTypes, ELF64_R_TYPE(relocation.r_info)) != 0;
  }

  uint64_t value(int64_t tag) const {
    const ElfW(Dyn)* entry = object_.l_ld;
    while (entry->d_tag != tag && entry->d_tag != DT_NULL) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  }

  // The loader adds the object's address to these, unless its dynamic section is read-only.
  template <class T>
  const T* table(int64_t tag) const {
    const uint64_t address = value(tag);
    return reinterpret_cast<const T*>(pointer_to(address < object_.l_addr ? address + object_.l_addr : address));
  }

  // What the loader left of the page's protection.
  int protection_at(uint64_t address) const {
    const auto* header = static_cast<const ElfW(Ehdr)*>(object_holding(object_.l_ld));
    const auto* segments = reinterpret_cast<const ElfW(Phdr)*>(pointer_to(address_of(header) + header->e_phoff));
    int protection = PROT_READ;
    for (const ElfW(Phdr) & segment : std::span{segments, header->e_phnum}) {
      const uint64_t begin = object_.l_addr + segment.p_vaddr;
      const uint64_t end = begin + segment.p_memsz;
      if (address < begin || address >= end) continue;
      if (segment.p_type == PT_GNU_RELRO && address < end - end % page_size()) return PROT_READ;
      if (segment.p_type == PT_LOAD)
        protection |=
            ((segment.p_flags & PF_W) != 0 ? PROT_WRITE : 0) | ((segment.p_flags & PF_X) != 0 ? PROT_EXEC : 0);
    }
    return protection;
  }

  void store(uint64_t address, void* function) const {
    auto* slot = reinterpret_cast<void**>(pointer_to(address));
    if (*slot == function) return;
    const int protection = protection_at(address);
    void* page = pointer_to(address - address % page_size());
    static constinit std::mutex one_writer;  // Or another thread could make the page read-only again too soon.
    const std::lock_guard lock{one_writer};
    if (mprotect(page, page_size(), protection | PROT_WRITE) != 0) return;
    *slot = function;
    mprotect(page, page_size(), protection);
  }

  const link_map& object_;
};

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
    imports.rebind(name_space == LM_ID_BASE, look_up);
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
