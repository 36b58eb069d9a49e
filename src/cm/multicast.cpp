// An id's multicast groups. On RoCE a group's GID is its IP address, so joining asks nobody.
#include "cm/id.h"
#include "cm/manager.h"

namespace uroce::cm {

void Id::join(const IpAddress& group, bool send_only, void* user_context) {
  if (state_ != State::kBound) require(State::kAddressResolved, "joining needs a bound or resolved id");
  if (!is_datagram()) refuse(rule::kMulticastGroup, "only an id of the UDP port space can join a group");
  if (!group.ip().is_multicast()) refuse(rule::kMulticastGroup, "{} is not a multicast address", group.ip().text());
  const auto gid = std::bit_cast<ibv_gid>(group.ip());
  const ibv_ah_attr address{.grh = {gid, 0, place().gid_index, link::kDefaultHopLimit, type_of_service_.value_or(0)},
                            .is_global = 1,
                            .port_num = port_num};
  auto news = std::make_unique<Event>(this, RDMA_CM_EVENT_MULTICAST_JOIN, 0);
  news->param.ud = {user_context, 0, address, kMulticastQpn.raw(), RDMA_UDP_QKEY};
  memberships_.push_back({group, send_only, gid});
  post(std::move(news));
}

Id::Membership Id::leave(const IpAddress& group) {
  const auto found =
      std::ranges::find_if(memberships_, [&](const Membership& any) { return any.address.ip() == group.ip(); });
  if (found == memberships_.end()) refuse(rule::kCmNotJoined, "the id has not joined {}", group.ip().text());
  Membership left = *found;
  memberships_.erase(found);
  // A join that the program has not heard of was never attached.
  const auto unheard = events_->withdraw([&](const Event& any) {
    return any.id == this && any.type() == RDMA_CM_EVENT_MULTICAST_JOIN &&
           std::bit_cast<proto::Gid>(any.param.ud.ah_attr.grh.dgid) == group.ip();
  });
  left.send_only = left.send_only || !unheard.empty();
  return left;
}

bool Id::only_sends_to(const ibv_gid& group) const {
  return std::ranges::none_of(memberships_, [&](const Membership& any) {
    return any.address.ip() == std::bit_cast<proto::Gid>(group) && !any.send_only;
  });
}

}  // namespace uroce::cm
