#include "verbs/domains.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "verbs/attributes.h"

namespace uroce::verbs {

ThreadDomain::ThreadDomain(Context& context, const ibv_td_init_attr& attr)
    : Object(context), ibv_td{&context.context}, shard_(context.engine().shards()) {
  check_offered(context.profile(), OptionalVerb::kAllocTd);
  check_flags(attr.comp_mask, 0, "comp_mask");
}

Pd::Pd(Context& context) : Object(context), ibv_pd{&context.context, id()} {
  quota_.emplace(context.device(), Resource::kPd);
}

// Allocators are accepted and never called, which the manual allows: queues have to be in memory that peers share.
Pd::Pd(Context& context, const ibv_parent_domain_init_attr& attr)
    : Object(context),
      ibv_pd{&context.context, id()},
      inner_(&context.objects().find<Pd>(attr.pd, context)),
      thread_domain_(attr.td == nullptr ? nullptr : &context.objects().find<ThreadDomain>(attr.td, context)) {
  check_offered(context.profile(), OptionalVerb::kAllocParentDomain);
  check_flags(attr.comp_mask, IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
              "comp_mask");
  if (inner_->inner_) refuse(rule::kBadArgument, "a parent domain cannot wrap another");
}

Xrcd::Xrcd(Context& context, const ibv_xrcd_init_attr& attr) : Object(context), ibv_xrcd{&context.context} {
  constexpr uint32_t kBoth = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
  if (context.profile().max_srq == 0) refuse(rule::kUnsupported, "XRC needs SRQs, and max_srq is 0");
  if (!offers_xrc(context.profile())) refuse(rule::kUnsupported, "device_cap_flags lacks IBV_DEVICE_XRC");
  check_supported(attr.comp_mask, kBoth, "comp_mask");
  if (attr.comp_mask != kBoth) refuse(rule::kBadArgument, "comp_mask needs both IBV_XRCD_INIT_ATTR_FD and _OFLAGS");
  if (attr.fd == -1) {
    domain_ = static_cast<XrcdId>(random_bits() | 1);
  } else {
    join_through_file(attr.fd, attr.oflags);
  }
}

// The domain exists while some process holds a read lock on one far byte of the file, which the kernel drops
// when that process dies.
void Xrcd::join_through_file(int fd, int flags) {
  struct stat status {};
  checked(fstat(fd, &status), "the XRC domain's file");
  membership_ = Fd{checked(open(fmt::format("/proc/self/fd/{}", fd).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK),
                           "the XRC domain's file")};
  const uint8_t device = owner().device().index();
  const struct flock joined { F_RDLCK, SEEK_SET, (off_t{1} << 62) + device, 1, 0 };
  struct flock others = joined;
  others.l_type = F_WRLCK;
  checked(fcntl(membership_.get(), F_OFD_GETLK, &others), "locking the XRC domain's file");
  const bool exists = others.l_type != F_UNLCK;
  if (!exists && (flags & O_CREAT) == 0) refuse(rule::kXrcDomainAbsent, "no process has a domain open on this file");
  if (exists && (flags & O_EXCL) != 0) refuse(rule::kXrcDomain, "O_EXCL is set, and this file has a domain already");
  checked(fcntl(membership_.get(), F_OFD_SETLK, &joined), "locking the XRC domain's file");
  domain_ =
      static_cast<XrcdId>(std::hash<std::string>{}(fmt::format("{}/{}/{}", status.st_dev, status.st_ino, device)) | 1);
}

}  // namespace uroce::verbs
