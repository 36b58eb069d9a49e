#include "verbs/multicast.h"

#include <set>

#include "engine/loopback.h"
#include "engine/multicast.h"
#include "verbs/context.h"

namespace uroce::verbs {
namespace {

void check_room(size_t used, const char* name, uint32_t limit) {
  if (used >= limit) refuse(rule::kMulticastLimit, "{} is {}", name, limit);
}

}  // namespace

void MulticastGroups::attach(const Context& context, QpId qp, const proto::Gid& gid) {
  const Profile& profile = context.profile();
  if (profile.max_mcast_grp == 0) refuse(rule::kUnsupported, "max_mcast_grp is 0 on this device");
  if (!gid.is_multicast()) refuse(rule::kMulticastGroup, "{} is not a multicast GID", gid.text());
  engine_.take_part_in_multicast();

  std::set<std::array<uint8_t, 16>> groups;
  size_t members = 0;
  size_t attached = 0;
  for (const Attachment& other : attachments_) {
    if (device_of(other.qp) != device_of(qp)) continue;
    if (other.qp == qp && other.gid == gid) return;  // Attaching twice delivers once.
    groups.insert(other.gid.bytes);
    members += other.gid == gid ? 1 : 0;
    ++attached;
  }
  if (members == 0) check_room(groups.size(), "max_mcast_grp", profile.max_mcast_grp);
  check_room(members, "max_mcast_qp_attach", profile.max_mcast_qp_attach);
  check_room(attached, "max_total_mcast_qp_attach", profile.max_total_mcast_qp_attach);

  if (free_members_.empty()) free_members_.push_back(attachments_.size());
  shm::MulticastMember& member = engine_.multicast_member(free_members_.back());
  if (device_of(qp) == engine::kNetdevPort.device) wire_.join(gid, context.device().ip_addresses(engine::kNetdevPort.port));
  attachments_.push_back({qp, gid, context.file(), free_members_.back()});
  free_members_.pop_back();
  member.group_hash = engine::group_hash(gid);
  member.attachment.write({gid.bytes, qp});
  engine_.header().multicast_members = attachments_.size() + free_members_.size();
}

void MulticastGroups::remove(Attachment attachment) {
  engine_.multicast_member(attachment.member).attachment.clear();
  free_members_.push_back(attachment.member);
  std::erase_if(attachments_, [&](const Attachment& other) { return other.member == attachment.member; });
  const auto is_on_netdev = [&](const Attachment& other) {
    return other.gid == attachment.gid && device_of(other.qp) == engine::kNetdevPort.device;
  };
  if (is_on_netdev(attachment) && std::ranges::none_of(attachments_, is_on_netdev)) wire_.leave(attachment.gid);
}

void MulticastGroups::detach(QpId qp, const proto::Gid& gid) {
  const auto found =
      std::ranges::find_if(attachments_, [&](const Attachment& other) { return other.qp == qp && other.gid == gid; });
  if (found == attachments_.end())
    refuse(rule::kMulticastGroup, "QP {:#x} is not attached to {}", qpn_of(qp).raw(), gid.text());
  remove(*found);
  engine_.synchronize(engine::Scope::of_qp(qp), "ibv_detach_mcast");
}

void MulticastGroups::detach_all(mem::FileId file) {
  for (const Attachment& attachment : std::vector{attachments_}) {
    if (attachment.file == file) remove(attachment);
  }
}

bool MulticastGroups::is_attached(QpId qp) const {
  return std::ranges::find(attachments_, qp, &Attachment::qp) != attachments_.end();
}

}  // namespace uroce::verbs
