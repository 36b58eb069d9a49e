#include "verbs/multicast.h"

#include "engine/loopback.h"
#include "engine/multicast.h"
#include "verbs/context.h"

namespace uroce::verbs {
namespace {

void check_room(size_t used, const char* name, uint32_t limit) {
  if (used >= limit)
    refuse(rule::kMulticastLimit, "{} is {}, and {} are in use\n  fix: detach QPs from groups that they no longer need",
           name, limit, used);
}

}  // namespace

void MulticastGroups::attach(const Context& context, QpId qp, const proto::Gid& gid) {
  const Profile& profile = context.profile();
  if (profile.max_mcast_grp == 0) refuse(rule::kUnsupported, "max_mcast_grp is 0 on this device");
  if (!gid.is_multicast()) refuse(rule::kMulticastGroup, "{} is not a multicast GID", gid.text());
  engine_.take_part_in_multicast();

  DeviceGroups& device = devices_.at(device_of(qp));
  if (device.attachments.contains({qp, gid.bytes})) return;  // Attaching twice delivers once.
  const auto group = device.sizes.find(gid.bytes);
  if (group == device.sizes.end()) check_room(device.sizes.size(), "max_mcast_grp", profile.max_mcast_grp);
  check_room(group == device.sizes.end() ? 0 : group->second, "max_mcast_qp_attach", profile.max_mcast_qp_attach);
  check_room(device.attachments.size(), "max_total_mcast_qp_attach", profile.max_total_mcast_qp_attach);

  if (free_members_.empty()) free_members_.push_back(members_++);
  shm::MulticastMember& member = engine_.multicast_member(free_members_.back());
  if (device_of(qp) == engine::kNetdevPort.device)
    wire_.join(gid, context.device().ip_addresses(engine::kNetdevPort.port));
  device.attachments.insert({{qp, gid.bytes}, {context.file(), free_members_.back()}});
  ++device.sizes[gid.bytes];
  free_members_.pop_back();
  member.group_hash = engine::group_hash(gid);
  member.attachment.write({gid.bytes, qp});
  engine_.header().multicast_members = members_;
}

void MulticastGroups::remove(Attachments::iterator attachment) {
  const auto [qp, group] = attachment->first;
  DeviceGroups& device = devices_.at(device_of(qp));
  engine_.multicast_member(attachment->second.member).attachment.clear();
  free_members_.push_back(attachment->second.member);
  device.attachments.erase(attachment);
  if (--device.sizes.at(group) != 0) return;
  device.sizes.erase(group);
  if (device_of(qp) == engine::kNetdevPort.device) wire_.leave({group});
}

void MulticastGroups::detach(QpId qp, const proto::Gid& gid) {
  Attachments& attachments = devices_.at(device_of(qp)).attachments;
  const auto found = attachments.find({qp, gid.bytes});
  if (found == attachments.end())
    refuse(rule::kMulticastGroup, "QP {:#x} is not attached to {}", qpn_of(qp).raw(), gid.text());
  remove(found);
  engine_.synchronize(engine::Scope::of_qp(qp), "ibv_detach_mcast");
}

void MulticastGroups::detach_all(mem::FileId file) {
  for (DeviceGroups& device : devices_) {
    for (auto next = device.attachments.begin(); next != device.attachments.end();) {
      if (const auto attachment = next++; attachment->second.file == file) remove(attachment);
    }
  }
}

bool MulticastGroups::is_attached(QpId qp) const {
  const Attachments& attachments = devices_.at(device_of(qp)).attachments;
  const auto first = attachments.lower_bound({qp, {}});
  return first != attachments.end() && first->first.first == qp;
}

}  // namespace uroce::verbs
