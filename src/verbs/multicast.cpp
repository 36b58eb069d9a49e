#include "verbs/multicast.h"

#include <set>

#include "engine/loopback.h"
#include "verbs/context.h"

namespace uroce::verbs {
namespace {

size_t first_missing(const std::set<size_t>& taken) {
  size_t index = 0;
  while (taken.contains(index)) ++index;
  return index;
}

void check_room(size_t used, const char* name, uint32_t limit, size_t ceiling) {
  if (used >= limit) refuse(rule::kMulticastLimit, "{} is {}", name, limit);
  if (used >= ceiling) refuse(rule::kMulticastLimit, "{} is {}, but uroce's own ceiling is {}", name, limit, ceiling);
}

}  // namespace

void MulticastGroups::attach(const Context& context, QueueNumber qp, const proto::Gid& gid) {
  const Profile& profile = context.profile();
  if (profile.max_mcast_grp == 0) refuse(rule::kUnsupported, "max_mcast_grp is 0 on this device");
  if (!gid.is_multicast()) refuse(rule::kMulticastGroup, "{} is not a multicast GID", gid.text());

  const uint8_t device = context.device().index();
  std::set<size_t> all_groups;
  std::set<size_t> device_groups;
  std::set<size_t> members;
  std::optional<size_t> group;
  size_t attached = 0;
  for (const Attachment& other : attachments_) {
    all_groups.insert(other.group);
    if (other.device != device) continue;
    device_groups.insert(other.group);
    ++attached;
    if (other.gid != gid) continue;
    if (other.qp == qp) return;  // Attaching twice delivers once.
    group = other.group;
    members.insert(other.member);
  }
  if (!group) check_room(device_groups.size(), "max_mcast_grp", profile.max_mcast_grp, kMulticastGroupCeiling);
  check_room(members.size(), "max_mcast_qp_attach", profile.max_mcast_qp_attach, kMulticastAttachCeiling);
  check_room(attached, "max_total_mcast_qp_attach", profile.max_total_mcast_qp_attach, SIZE_MAX);

  if (device == engine::kNetdevPort.device) wire_.join(gid, context.device().ip_addresses(engine::kNetdevPort.port));
  const Attachment& added = attachments_.emplace_back(
      Attachment{qp, gid, context.file(), device, group.value_or(first_missing(all_groups)), first_missing(members)});
  engine::SharedMemory& shared = engine_.shared();
  engine::MulticastGroup& entry = shared.groups.at(added.group);
  if (!group) entry.gid = gid;
  entry.members.at(added.member) = qp;
  shared.groups_in_use = std::max<uint32_t>(shared.groups_in_use, added.group + 1);
}

void MulticastGroups::remove(const Attachment& attachment) {
  auto& members = engine_.shared().groups.at(attachment.group).members;
  members.at(attachment.member) = QueueNumber{0};
  const bool empty = std::ranges::all_of(members, [](QueueNumber member) { return member.raw() == 0; });
  if (empty && attachment.device == engine::kNetdevPort.device) wire_.leave(attachment.gid);
  engine_.quiesce();
}

void MulticastGroups::detach(QueueNumber qp, const proto::Gid& gid) {
  const auto found =
      std::ranges::find_if(attachments_, [&](const Attachment& other) { return other.qp == qp && other.gid == gid; });
  if (found == attachments_.end())
    refuse(rule::kMulticastGroup, "QP {:#x} is not attached to {}", qp.raw(), gid.text());
  remove(*found);
  attachments_.erase(found);
}

void MulticastGroups::detach_all(mem::FileId file) {
  std::erase_if(attachments_, [&](const Attachment& attachment) {
    if (attachment.file == file) remove(attachment);
    return attachment.file == file;
  });
}

bool MulticastGroups::is_attached(QueueNumber qp) const {
  return std::ranges::find(attachments_, qp, &Attachment::qp) != attachments_.end();
}

}  // namespace uroce::verbs
