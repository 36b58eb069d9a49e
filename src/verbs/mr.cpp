#include "verbs/mr.h"

#include <sys/stat.h>

#include "engine/names.h"
#include "mem/copy.h"

namespace uroce::verbs {
namespace {

constexpr uint32_t kKnownAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                                  IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED |
                                  IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | kAccessFlushGlobal |
                                  IBV_ACCESS_OPTIONAL_RANGE;
constexpr uint32_t kAccessFlushPersistent = 1 << 9;

bool is_on_demand(const Mr::HostMemory& memory) { return (memory.access & IBV_ACCESS_ON_DEMAND) != 0; }
bool needs_write(uint32_t access) { return (access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0; }

// In mlx5's order, and with its errors.
engine::Mkey key_to_advise(Context& context, const Pd& pd, const ibv_sge& sge, bool writing) {
  engine::KeyView key{};
  if (!key.read(context.engine().self(), sge.lkey)) refuse(rule::kAdviceKey, "lkey {:#x} names no region", sge.lkey);
  if ((key.access & IBV_ACCESS_ON_DEMAND) == 0) {
    refuse(rule::kAdviceKey,
           "the region with lkey {:#x} was registered without IBV_ACCESS_ON_DEMAND\n  fix: add that flag, or leave out "
           "the "
           "advice: a pinned region needs no prefetching",
           sge.lkey);
  }
  if (key.pd != pd.protection())
    refuse(rule::kAdviceRight, "lkey {:#x} is of another PD than the call names", sge.lkey);
  if (writing && (key.access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    refuse(rule::kAdviceRight,
           "the advice is PREFETCH_WRITE, and the region with lkey {:#x} lacks IBV_ACCESS_LOCAL_WRITE\n  fix: add that "
           "flag, "
           "or advise PREFETCH",
           sge.lkey);
  }
  if (!engine::allows(key, {sge.lkey, engine::kAccessLocalRead, pd.protection(), QpId::kNone, sge.addr, sge.length})) {
    refuse(rule::kAdviceRange, "{} bytes at {:#x} are not inside lkey {:#x}, which is {} bytes at {:#x}", sge.length,
           sge.addr, sge.lkey, key.length, key.iova);
  }
  return key;
}

std::string flags_that_write(uint32_t access) {
  std::string names;
  for (const uint32_t flag :
       {IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_MW_BIND}) {
    if ((access & flag) != 0)
      names += fmt::format("{}IBV_ACCESS_{}", names.empty() ? "" : ", ", engine::name_of_right(flag));
  }
  return names;
}

// Linux leaves out those flags that a driver may ignore.
void check_efa_access(const Profile& profile, uint32_t access) {
  const uint32_t offered = IBV_ACCESS_LOCAL_WRITE | (profile.rdma_read ? IBV_ACCESS_REMOTE_READ : 0) |
                           (profile.rdma_write ? IBV_ACCESS_REMOTE_WRITE : 0) | IBV_ACCESS_OPTIONAL_RANGE;
  if ((access & ~offered) == 0) return;
  refuse(
      rule::kUnsupported,
      "access has IBV_ACCESS_{}, which this EFA lacks\n  fix: leave it out; efadv_query_device tells whether there are "
      "READs and WRITEs",
      engine::name_of_right(access & ~offered));
}

void check_access(const Profile& profile, uint32_t access) {
  if ((access & kAccessFlushPersistent) != 0)
    refuse(rule::kUnsupported, "IBV_ACCESS_FLUSH_PERSISTENT needs persistent memory");
  check_flags(access, kKnownAccess, "access");
  if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    refuse(rule::kAccessFlags, "access is {:#x}: it has {}, and lacks IBV_ACCESS_LOCAL_WRITE", access,
           flags_that_write(access));
  }
  if (profile.is_efa()) check_efa_access(profile, access);
}

void check_extent(const Profile& profile, uint64_t address, uint64_t length, uint64_t iova) {
  // Linux counts the pages that a region touches, and an empty one inside a page touches that.
  if (length == 0 && (address % page_size() == 0 || !profile.ignores(rule::kRegionEmpty))) {
    refuse(address % page_size() == 0 ? rule::kRegionSize : rule::kRegionEmpty,
           "the length is 0\n  fix: register at least one byte; a request of no bytes needs no region");
  }
  if (length > profile.max_mr_size) {
    const Status cause =
        reject(rule::kRegionTooLarge, "the length is {}, max_mr_size is {}", length, profile.max_mr_size);
    if (!profile.ignores(rule::kRegionTooLarge)) throw Refusal{*cause.broken};
    warn(cause, "this NIC registers a region that others refuse");
  }
  if (length > UINT64_MAX - std::max(address, iova))
    refuse(rule::kRegionSize, "{} bytes at {:#x} wrap around", length, std::max(address, iova));
  if (address % page_size() != iova % page_size())
    refuse(rule::kRegionOffset, "the memory is at {:#x}, the iova is {:#x}", address, iova);
}

// A NIC's page must be of one piece in physical memory.
void check_page_size(const Profile& profile, uint32_t access) {
  const uint64_t smallest = profile.page_size_cap & -profile.page_size_cap;
  if (smallest <= page_size() || (access & IBV_ACCESS_HUGETLB) != 0) return;
  refuse(rule::kRegionSize,
         "page_size_cap is {:#x}, so the NIC's smallest page is {} bytes, and this host's are {}\n  fix: register huge "
         "pages, with IBV_ACCESS_HUGETLB",
         profile.page_size_cap, smallest, page_size());
}

mem::Range range_of(const Mr::HostMemory& memory) {
  return {memory.address, memory.address + std::max<uint64_t>(memory.length, 1)};
}

// Reads the map rather than touching the pages, which would make them resident.
mem::Areas checked_areas(const Context& context, mem::Range range, uint32_t access) {
  const bool writable = needs_write(access);
  mem::Areas areas =
      context.engine().pages().arena() != nullptr ? mem::areas_touching(range) : mem::areas_to_pin(range, writable);
  uint64_t covered = range.begin;
  for (const mem::Area& area : areas) {
    if (area.range.begin > covered || (area.protection & PROT_READ) == 0) break;
    if (writable && (area.protection & PROT_WRITE) == 0)
      refuse(rule::kRegionUnmapped,
             "the memory at {0:#x} is read-only, and access has {1}\n  fix: leave out {1}, or map the memory with "
             "PROT_WRITE",
             covered, flags_that_write(access));
    covered = area.range.end;
    if (const uint64_t end = std::min(covered, range.end);
        area.file.inode != 0 && !mem::fault_in({end - 1, end}, false))
      refuse(rule::kRegionUnmapped, "the memory at {:#x} lies past the end of its file, or is a device's", end - 1);
  }
  if (covered < range.end) refuse(rule::kRegionUnmapped, "no readable memory is mapped at {:#x}", covered);
  return areas;
}

// Gives the areas that a card would pin.
mem::Areas check(const Context& context, const Mr::HostMemory& memory) {
  const Profile& profile = context.profile();
  check_access(profile, memory.access);
  const bool whole_address_space =
      is_on_demand(memory) && memory.address == 0 && memory.iova == 0 && memory.length == SIZE_MAX;
  const uint32_t needed = IBV_ODP_SUPPORT | (whole_address_space ? IBV_ODP_SUPPORT_IMPLICIT : 0);
  if (is_on_demand(memory) && (profile.general_odp_caps & needed) != needed)
    refuse(rule::kOnDemandUnsupported, "this device has no {}on-demand paging", whole_address_space ? "implicit " : "");
  if (whole_address_space) return {};
  check_extent(profile, memory.address, memory.length, memory.iova);
  check_page_size(profile, memory.access);
  return is_on_demand(memory) ? mem::Areas{} : checked_areas(context, range_of(memory), memory.access);
}

}  // namespace

Mr::Locked::Locked(Runtime& runtime, const HostMemory& memory)
    : total_(runtime.inventory().pinned_bytes),
      bytes_(is_on_demand(memory)
                 ? 0
                 : round_up(memory.address + memory.length, page_size()) - round_down(memory.address, page_size())) {
  if (const uint64_t limit = runtime.settings().memlock.value_or(UINT64_MAX); bytes_ > limit - total_) {
    refuse(rule::kMemlock, "{} bytes are pinned, {} more are asked for, and the limit is {} (`ulimit -l` {})", total_,
           bytes_, limit, limit / 1024);
  }
  total_ += bytes_;
}

Mr::Mr(Context& context, ibv_pd* domain, engine::KeyKind kind)
    : Object(context),
      ibv_mr{&context.context, domain, nullptr, 0, id(), 0, 0},
      pd_(&context.objects().find<Pd>(domain)),
      quota_(context.device(), Resource::kMr),
      kind_(kind),
      key_(context.engine().keys().reserve(kind, pd_->protection())) {
  lkey = rkey = key_;
  mem::install_fault_handler();
}

Mr::~Mr() { owner().engine().keys().release(key_); }

Mr::Mr(Context& context, ibv_pd* domain, const HostMemory& memory) : Mr(context, domain, engine::KeyKind::kRegion) {
  const mem::Areas areas = check(context, memory);
  locked_ = std::make_unique<Locked>(context.runtime(), memory);
  plain_ = true;
  addr = pointer_to(memory.address);
  grant(memory, std::make_unique<Pin>(context.engine(), range_of(memory), areas));
}

Mr::Mr(Context& context, ibv_pd* domain, const OnDevice& memory) : Mr(context, domain, engine::KeyKind::kRegion) {
  device_memory_ = Use{&context.objects().find<DeviceMemory>(memory.memory, context)};
  check_access(context.profile(), memory.access);
  if ((memory.access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND)) != IBV_ACCESS_ZERO_BASED) {
    refuse(rule::kBadArgument, "a region of device memory needs IBV_ACCESS_ZERO_BASED, and is never on demand");
  }
  const HostMemory backing{address_of(device_memory_->bytes(memory.offset, memory.length).data()), memory.length, 0,
                           memory.access};
  grant(backing, std::make_unique<Pin>(context.engine(), range_of(backing)));
}

Mr::Mr(Context& context, ibv_pd* domain, const DmaBuf& memory) : Mr(context, domain, engine::KeyKind::kRegion) {
  check_offered(context.profile(), OptionalVerb::kRegDmabufMr);
  check_access(context.profile(), memory.access);
  check_flags(memory.access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | IBV_ACCESS_ZERO_BASED), 0,
              "a dma-buf's access");
  const uint64_t start = round_down(memory.offset, page_size());
  const uint64_t end = memory.offset + memory.length;
  try {
    dma_buf_ = Mapping::shared(memory.fd, std::max<uint64_t>(end - start, 1), static_cast<off_t>(start),
                               PROT_READ | (needs_write(memory.access) ? PROT_WRITE : 0));
  } catch (const std::system_error& error) {
    refuse(rule::kUnsupported, "descriptor {} cannot be mapped ({}), and there is no GPU memory", memory.fd,
           error.code().message());
  }
  check_extent(context.profile(), memory.offset, memory.length, memory.iova);
  struct stat status {};
  checked(fstat(memory.fd, &status), "fstat");
  if (end > static_cast<uint64_t>(status.st_size))
    refuse(rule::kRegionSize, "the region ends at {}, the buffer at {}", end, status.st_size);
  const HostMemory backing{address_of(dma_buf_.data()) + memory.offset - start, memory.length, memory.iova,
                           memory.access};
  addr = pointer_to(memory.offset);
  grant(backing, std::make_unique<Pin>(context.engine(), range_of(backing)));
}

Mr::Mr(Context& context, ibv_pd* domain, Null) : Mr(context, domain, engine::KeyKind::kNullRegion) {
  check_offered(context.profile(), OptionalVerb::kAllocNullMr);
  rkey = 0;
  grant({0, SIZE_MAX, 0, IBV_ACCESS_LOCAL_WRITE}, nullptr);
}

void Mr::grant(const HostMemory& memory, std::unique_ptr<Pin> pin) {
  const uint64_t iova = (memory.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : memory.iova;
  const bool is_global = owner().profile().atomic_cap() == AtomicCap::kGlobal;
  owner().engine().keys().grant({.key = key_,
                                 .pd = pd_->protection(),
                                 .access = memory.access | engine::kAccessLocalRead,
                                 .iova = iova,
                                 .length = memory.length,
                                 .address = memory.address,
                                 .spans = pin ? pin->spans() : shm::Offset::kNone,
                                 .span_count = pin ? pin->span_count() : 0,
                                 .kind = kind_,
                                 .device = owner().device().index(),
                                 .needs_cpu_atomics = is_global || is_on_demand(memory) || (pin && pin->is_shared())});
  length = memory.length;
  memory_ = memory;
  pin_ = std::move(pin);
  if (inspect::Audit* audit = owner().runtime().audit(); audit != nullptr && plain_ && !is_on_demand(memory))
    audit->add_region(key_, range_of(memory), pin_->is_shared(), created_at());
}

void Mr::withdraw(std::string_view call) {
  if (const uint32_t windows = owner().engine().keys().withdraw(key_); windows != 0)
    refuse(rule::kObjectInUse,
           "{} windows are bound to the region with lkey {:#x}\n  fix: invalidate, unbind or deallocate them first",
           windows, lkey);
  owner().engine().synchronize(engine::Scope::of_key(key_), call);
  if (inspect::Audit* audit = owner().runtime().audit()) audit->remove_region(key_);
}

void Mr::retire() {
  owner().runtime().doorbells().look_now();  // A card would have read what was rung before this call.
  if (inspect::Audit* audit = owner().runtime().audit(); audit != nullptr && !owner().is_closed())
    audit->before_deregistration(key_);
  withdraw("ibv_dereg_mr");
}

void Mr::reregister(int flags, ibv_pd* domain, const HostMemory& wanted) {
  check_offered(owner().profile(), OptionalVerb::kReregMr);
  if (!plain_) refuse(rule::kBadArgument, "only a region of ordinary memory can be registered again");
  if (flags == 0) refuse(rule::kBadArgument, "flags is 0\n  fix: set IBV_REREG_MR_CHANGE_TRANSLATION, _PD or _ACCESS");
  HostMemory memory = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0 ? wanted : memory_;
  memory.access = (flags & IBV_REREG_MR_CHANGE_ACCESS) != 0 ? wanted.access : memory_.access;
  const bool moves = (flags & IBV_REREG_MR_CHANGE_PD) != 0;
  Use new_pd{moves ? &owner().objects().find<Pd>(domain, owner()) : pd_.get()};
  const mem::Areas areas = check(owner(), memory);
  auto locked =
      (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0 ? std::make_unique<Locked>(owner().runtime(), memory) : nullptr;
  auto pin = std::make_unique<Pin>(owner().engine(), range_of(memory), areas);
  owner().runtime().doorbells().look_now();
  withdraw("ibv_rereg_mr");
  if (locked) locked_ = std::move(locked);
  pd_ = std::move(new_pd);
  if (moves) pd = domain;
  addr = pointer_to(memory.address);
  grant(memory, std::move(pin));
}

void advise(Context& context, const Pd& pd, ibv_advise_mr_advice advice, uint32_t flags,
            std::span<const ibv_sge> sges) {
  if (context.profile().general_odp_caps == 0)
    refuse(rule::kUnsupported, "odp_caps.general_caps is 0: this device has no on-demand paging");
  if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
    refuse(rule::kUnsupported, "the advice is {}", static_cast<unsigned>(advice));
  check_flags(flags, IBV_ADVISE_MR_FLAG_FLUSH, "flags");
  const bool writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  for (const ibv_sge& sge : sges) {
    const engine::Mkey key = key_to_advise(context, pd, sge, writing);
    if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) continue;
    const uint64_t address = engine::address_at(key, sge.addr);
    // Without the flag it is a hint, and a hint cannot fail.
    if (!mem::fault_in({address, address + sge.length}, writing) && flags != 0)
      refuse(rule::kAdviceRange, "{:#x} is not mapped", sge.addr);
  }
}

}  // namespace uroce::verbs
