// Regions, windows and device memory.
#include "abi/ibverbs/boundary.h"
#include "verbs/mr.h"
#include "verbs/mw.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

using namespace uroce;
using namespace uroce::abi;
using verbs::Context;
using verbs::DeviceMemory;
using verbs::Mr;

// Older headers lack these.
struct ibv_buf {
  mem::ShareableBuffer memory;
};
struct MrInitAttr {
  enum Field : uint8_t { kIova = 1, kAddress = 2, kFd = 4, kFdOffset = 8, kBuffer = 32 };
  size_t length;
  int access;
  uint64_t comp_mask;
  uint64_t iova;
  void* addr;
  int fd;
  uint64_t fd_offset;
  void* dmah;
  ibv_buf* buf;
};

namespace {

ibv_mr* register_memory(const char* call, ibv_pd* pd, void* addr, size_t length, uint64_t iova, uint32_t access) {
  return create_on_pd<Mr>(call, pd, Mr::HostMemory{address_of(addr), length, iova, access});
}

int copy_to_device(ibv_dm* dm, uint64_t offset, const void* from, size_t length) {
  return zero_or_errno("ibv_memcpy_to_dm", [&] {
    std::copy_n(static_cast<const std::byte*>(from), length,
                find<DeviceMemory>(dm).bytes_to_copy(offset, length).data());
  });
}

int copy_from_device(void* to, ibv_dm* dm, uint64_t offset, size_t length) {
  note_result(static_cast<std::byte*>(to), length);
  return zero_or_errno("ibv_memcpy_from_dm", [&] {
    std::ranges::copy(find<DeviceMemory>(dm).bytes_to_copy(offset, length), static_cast<std::byte*>(to));
  });
}

void check_rereg_arguments(int flags, const void* addr, size_t length, int access) {
  verbs::check_flags(flags, IBV_REREG_MR_FLAGS_SUPPORTED, "flags");
  if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0 && (addr == nullptr || length == 0))
    refuse(rule::kBadArgument, "a new translation needs an address and a length");
  if (access != 0 && (flags & IBV_REREG_MR_CHANGE_ACCESS) == 0)
    refuse(rule::kBadArgument, "access is set without IBV_REREG_MR_CHANGE_ACCESS");
}

}  // namespace

void uroce::abi::add_memory_operations(verbs_context& table) {
  table.context.ops.alloc_mw = [](ibv_pd* pd, ibv_mw_type type) {
    return create_on_pd<verbs::Mw>("ibv_alloc_mw", pd, type);
  };
  table.context.ops.dealloc_mw = [](ibv_mw* mw) { return destroy<verbs::Mw>("ibv_dealloc_mw", mw); };
  table.alloc_null_mr = [](ibv_pd* pd) { return create_on_pd<Mr>("ibv_alloc_null_mr", pd, Mr::Null{}); };
  table.advise_mr = [](ibv_pd* pd, ibv_advise_mr_advice advice, uint32_t flags, ibv_sge* sges, uint32_t count) {
    return zero_or_errno("ibv_advise_mr", [&] {
      verbs::advise(context_of(pd), find<verbs::Pd>(pd), advice, flags, {sges, count});
    });
  };
  table.alloc_dm = [](ibv_context* context, ibv_alloc_dm_attr* attr) {
    return create<DeviceMemory>("ibv_alloc_dm", context, *attr, ibv_dm{context, copy_to_device, copy_from_device});
  };
  table.free_dm = [](ibv_dm* dm) { return destroy<DeviceMemory>("ibv_free_dm", dm); };
  table.reg_dm_mr = [](ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t length, unsigned access) {
    return create_on_pd<Mr>("ibv_reg_dm_mr", pd, Mr::OnDevice{dm, offset, length, access});
  };
}

UROCE_EXPORT ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  return register_memory(__func__, pd, addr, length, address_of(addr), access);
}

UROCE_EXPORT ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova, int access) {
  return register_memory(__func__, pd, addr, length, iova, access);
}

// What ibv_reg_mr in a program's source usually compiles to.
UROCE_EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  return register_memory(iova == address_of(addr) ? "ibv_reg_mr" : "ibv_reg_mr_iova", pd, addr, length, iova, access);
}

UROCE_EXPORT ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  if (fd == -1) {
    errno = EOPNOTSUPP;  // An answer: UCX and NCCL ask in this way whether there is GPU memory.
    return nullptr;
  }
  return create_on_pd<Mr>(__func__, pd, Mr::DmaBuf{fd, offset, length, iova, static_cast<uint32_t>(access)});
}

UROCE_EXPORT_UNDECLARED(ibv_mr*, ibv_reg_mr_ex, (ibv_pd * pd, MrInitAttr* attr)) {
  using enum MrInitAttr::Field;
  return pointer_or_null("ibv_reg_mr_ex", [&] {
    const auto has = [&](uint64_t field) { return (attr->comp_mask & field) != 0; };
    verbs::check_supported(attr->comp_mask, kIova | kAddress | kFd | kFdOffset | kBuffer, "comp_mask");
    if (has(kAddress) == has(kFd)) refuse(rule::kBadArgument, "comp_mask needs either an address or a descriptor");
    Context& context = context_of(pd);
    const auto access = static_cast<uint32_t>(attr->access);
    const uint64_t start = has(kAddress) ? address_of(attr->addr) : (has(kFdOffset) ? attr->fd_offset : 0);
    const uint64_t iova = has(kIova) ? attr->iova : start;
    if (has(kFd))
      return context.objects().create<Mr>(context, pd, Mr::DmaBuf{attr->fd, start, attr->length, iova, access});
    return context.objects().create<Mr>(context, pd, Mr::HostMemory{start, attr->length, iova, access});
  });
}

UROCE_EXPORT int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, size_t length, int access) {
  // Until the arguments have passed, the old region is known to be whole.
  int outcome = IBV_REREG_MR_ERR_INPUT;
  zero_or_errno(__func__, [&] {
    check_rereg_arguments(flags, addr, length, access);
    outcome = IBV_REREG_MR_ERR_CMD;
    find<Mr>(mr).reregister(flags, pd, {address_of(addr), length, address_of(addr), static_cast<uint32_t>(access)});
    outcome = 0;
  });
  return outcome;
}

UROCE_EXPORT int ibv_dereg_mr(ibv_mr* mr) { return destroy<Mr>(__func__, mr); }

UROCE_EXPORT ibv_mr* ibv_import_mr(ibv_pd* pd, uint32_t mr_handle) {
  return pointer_or_null(__func__, [&] {
    Context& importer = context_of(pd);
    const Mr& original = importer.objects().find_by_handle<Mr>(mr_handle, importer);
    const ibv_mr fields{pd->context, pd, nullptr, original.length, mr_handle, original.lkey, original.rkey};
    return importer.objects().create<verbs::Alias<ibv_mr>>(importer, mr_handle, fields);
  });
}

UROCE_EXPORT ibv_dm* ibv_import_dm(ibv_context* context, uint32_t dm_handle) {
  return pointer_or_null(__func__, [&] {
    Context& importer = Context::find(context);
    ibv_dm fields =
        importer.objects().find_by_handle<DeviceMemory>(dm_handle, importer);  // NOLINT(cppcoreguidelines-slicing)
    fields.context = context;
    ibv_dm* alias = importer.objects().create<verbs::Alias<ibv_dm>>(importer, dm_handle, fields);
    set_handle(*alias, dm_handle);
    return alias;
  });
}

UROCE_EXPORT void ibv_unimport_mr(ibv_mr* mr) { unimport(__func__, mr); }
UROCE_EXPORT void ibv_unimport_dm(ibv_dm* dm) { unimport(__func__, dm); }

UROCE_EXPORT void* ibv_alloc_buf(ibv_pd* pd, size_t size, ibv_buf** buf) {
  note_result(buf);
  return pointer_or_null(__func__, [&]() -> void* {
    context_of(pd);
    *buf = new ibv_buf{mem::ShareableBuffer{size}};
    return (*buf)->memory.data();
  });
}

UROCE_EXPORT void ibv_free_buf(ibv_buf* buf) {
  const verbs::ControlLock lock;
  delete buf;
}

UROCE_EXPORT ibv_mr* ibv_reg_buf_mr(ibv_pd* pd, ibv_buf* /*buf*/, void* addr, size_t length, int access) {
  return register_memory(__func__, pd, addr, length, address_of(addr), access);
}
