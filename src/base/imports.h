#pragma once

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <span>
#include <vector>

#include "base/system.h"

namespace uroce {

inline const void* object_holding(const void* address) {
  Dl_info object{};
  return address != nullptr && dladdr(address, &object) != 0 ? object.dli_fbase : nullptr;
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

  // `choose` is given each name, whether the object defines it too, and where it leads now. It gives null to leave
  // that.
  template <class Choose>
  void rebind(Choose choose) const {
    for (const auto& [start, size] : {std::pair{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}}) {
      for (const ElfW(Rela) & relocation : std::span{table<ElfW(Rela)>(start), value(size) / sizeof(ElfW(Rela))}) {
        if (!holds_address(relocation)) continue;
        const ElfW(Sym)& symbol = table<ElfW(Sym)>(DT_SYMTAB)[ELF64_R_SYM(relocation.r_info)];
        const uint64_t slot = object_.l_addr + relocation.r_offset;
        if (void* chosen = choose(table<char>(DT_STRTAB) + symbol.st_name, symbol.st_shndx != SHN_UNDEF,
                                  *reinterpret_cast<void**>(pointer_to(slot))))
          store(slot, chosen);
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

}  // namespace uroce
