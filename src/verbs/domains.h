// Protection, thread, parent and XRC domains.
#pragma once

#include "verbs/context.h"

namespace uroce::verbs {

// The QPs of a thread domain post under one shard lock, and successive domains get different ones.
class ThreadDomain final : public Object, public ibv_td {
 public:
  using Public = ibv_td;
  static constexpr std::string_view kName = "thread domain";
  ThreadDomain(Context& context, const ibv_td_init_attr& attr);
  engine::Shard shard() const { return shard_.shard(); }

 private:
  engine::Shards::Lease shard_;
};

class Pd final : public Object, public ibv_pd {
 public:
  using Public = ibv_pd;
  static constexpr std::string_view kName = "PD";
  explicit Pd(Context& context);
  // A parent domain: the same protection under another name.
  Pd(Context& context, const ibv_parent_domain_init_attr& attr);

  PdId protection() const { return static_cast<PdId>(inner_ ? inner_->id() : id()); }
  const ThreadDomain* thread_domain() const { return thread_domain_.get(); }
  bool uses(const Object& other) const override { return other.is_among(inner_, thread_domain_); }

 private:
  std::optional<Quota> quota_;
  Use<Pd> inner_;
  Use<ThreadDomain> thread_domain_;
};

class Xrcd final : public Object, public ibv_xrcd {
 public:
  using Public = ibv_xrcd;
  static constexpr std::string_view kName = "XRC domain";
  Xrcd(Context& context, const ibv_xrcd_init_attr& attr);
  XrcdId domain() const { return domain_; }

 private:
  void join_through_file(int fd, int flags);

  XrcdId domain_{};
  Fd membership_;
};

}  // namespace uroce::verbs
