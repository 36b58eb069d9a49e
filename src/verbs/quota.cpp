#include "verbs/quota.h"

#include <fmt/format.h>

#include "base/checksum.h"
#include "diag/explain.h"
#include "verbs/device.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

struct Limit {
  uint32_t Profile::*value;
  const char* name;
};
// By Resource.
constexpr auto kLimits = std::to_array<Limit>({{&Profile::max_pd, "max_pd"},
                                               {&Profile::max_mr, "max_mr"},
                                               {&Profile::max_mw, "max_mw"},
                                               {&Profile::max_ah, "max_ah"},
                                               {&Profile::max_cq, "max_cq"},
                                               {&Profile::max_qp, "max_qp"},
                                               {&Profile::max_srq, "max_srq"},
                                               {&Profile::max_dm_size, "max_dm_size"},
                                               {&Profile::max_res_rd_atom, "max_res_rd_atom"}});

const Limit& limit_of(Resource resource) { return kLimits.at(static_cast<size_t>(resource)); }

// Processes count together only if they have the same NIC. Empty if each counts for itself.
std::optional<uint64_t> host_count_of(const Device& device, Resource resource) {
  const Profile& profile = device.profile();
  const uint32_t limit = profile.*limit_of(resource).value;
  if (!profile.shared_with_host || limit > shm::HostCounts::kLargestLimit) return std::nullopt;
  Checksum name{limit};
  name.add(profile.vendor_id).add(profile.vendor_part_id).add(device.index()).add(static_cast<uint64_t>(resource));
  return name.wide();
}

std::string describe_holders(std::vector<shm::HostCounts::Share> others, uint64_t own) {
  constexpr size_t kMostNamed = 4;
  if (others.empty()) return {};
  std::ranges::sort(others, std::greater{}, &shm::HostCounts::Share::amount);
  std::string text = fmt::format(" on this host: {} by this process", own);
  for (const auto& [holder, amount] : std::span{others}.first(std::min(others.size(), kMostNamed)))
    text += fmt::format(", {} by process {}", amount, admin::pid_of(holder));
  return text + (others.size() > kMostNamed ? ", and the rest by others" : "");
}

}  // namespace

Quota::Quota(Device& device, Resource resource, uint64_t amount)
    : device_(device), resource_(resource), peer_id_(runtime().engine().self().peer_id()) {
  resize(amount);
}

void Quota::hold(uint64_t amount) noexcept {
  if (amount == amount_) return;
  uint64_t& used = device_.usage().amounts[static_cast<size_t>(resource_)];
  const uint64_t before = used;
  used += amount - std::exchange(amount_, amount);
  if (const auto count = host_count_of(device_, resource_))
    device_.usage().on_host.change(*count, peer_id_, before, used);
}

void Quota::resize(uint64_t amount) {
  if (amount <= amount_) return hold(amount);
  const auto& [value, name] = limit_of(resource_);
  const uint64_t limit = device_.profile().*value;
  if (limit == 0) refuse(rule::kUnsupported, "{} is 0 on this device", name);
  const uint64_t own = device_.usage().of(resource_);
  const uint64_t before = amount_;
  const uint64_t more = amount - before;
  // First, so that of two processes that race for the last one, at least one sees the other.
  if (more <= limit - own) hold(amount);
  const auto count = host_count_of(device_, resource_);
  const auto others = count ? device_.usage().on_host.others(*count) : std::vector<shm::HostCounts::Share>{};
  uint64_t used = own;
  for (const shm::HostCounts::Share& share : others) used += share.amount;
  if (used + more <= limit) return;
  hold(before);
  refuse(resource_ == Resource::kReadDepth ? rule::kReadResources : rule::kObjectLimit, "{} is {}, and {} are in use{}",
         name, limit, used, describe_holders(others, own));
}

}  // namespace uroce::verbs
