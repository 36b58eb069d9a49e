// Ids and their addresses.
#include "abi/rdmacm/boundary.h"

using namespace uroce;
using namespace uroce::rdmacm;

namespace {

__be16 port_of(const sockaddr_in6& address) { return address.sin6_family == AF_UNSPEC ? 0 : address.sin6_port; }

int join(const char* call, rdma_cm_id* id, const rdma_cm_join_mc_attr_ex* attr, void* context) {
  return complete(
      id, on_id(call, id, [&](cm::Id& member) {
        constexpr uint32_t kBoth = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        verbs::check_supported(attr->comp_mask, kBoth, "comp_mask");
        if (attr->comp_mask != kBoth || attr->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
          refuse(rule::kBadArgument, "comp_mask is {:#x} and join_flags is {}", attr->comp_mask, attr->join_flags);
        member.join(cm::IpAddress{attr->addr}, attr->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context);
      }));
}

}  // namespace

ibv_context** uroce_rdma_get_devices(int* num_devices) {
  return abi::pointer_or_null("rdma_get_devices", [&] {
    if (num_devices != nullptr) *num_devices = 0;
    std::vector<ibv_context*> contexts;
    for (verbs::Device& device : verbs::devices())
      contexts.push_back(&cm::shared_context(device, abi::operations()).context);
    auto** list = new ibv_context* [contexts.size() + 1] {};
    std::ranges::copy(contexts, list);
    if (num_devices != nullptr) *num_devices = static_cast<int>(contexts.size());
    return list;
  });
}

void uroce_rdma_free_devices(ibv_context** list) { delete[] list; }

int uroce_rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space ps) {
  return abi::zero_or_minus_one("rdma_create_id", [&] {
    *id = &manager().create(channel == nullptr ? nullptr : &cm::Channel::find(channel), context, ps, IBV_QPT_RC);
    static_cast<cm::Id*>(*id)->hand_over();
  });
}

int uroce_rdma_destroy_id(rdma_cm_id* id) {
  return on_id("rdma_destroy_id", id, [&](cm::Id& doomed) {
    drop_held_event(id);
    uroce_rdma_freeaddrinfo(std::exchange(doomed.found_addresses, nullptr));
    manager().destroy(doomed);
  });
}

int uroce_rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, size_t optlen) {
  return on_id("rdma_set_option", id, [&](cm::Id& subject) {
    subject.set_option(level, optname, {static_cast<std::byte*>(optval), optlen});
  });
}

int uroce_rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
  return on_id("rdma_bind_addr", id, [&](cm::Id& subject) { subject.bind(cm::IpAddress{addr}); });
}

int uroce_rdma_listen(rdma_cm_id* id, int backlog) {
  return on_id("rdma_listen", id, [&](cm::Id& subject) { subject.listen(backlog); });
}

// Nothing is asked of the network, so there is no use for the time limits.
int uroce_rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int /*timeout_ms*/) {
  return complete(id, on_id("rdma_resolve_addr", id,
                            [&](cm::Id& subject) { subject.resolve_address(src_addr, cm::IpAddress{dst_addr}); }));
}

int uroce_rdma_resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
  return complete(id, on_id("rdma_resolve_route", id, [](cm::Id& subject) { subject.resolve_route(); }));
}

__be16 uroce_rdma_get_src_port(rdma_cm_id* id) { return port_of(id->route.addr.src_sin6); }
__be16 uroce_rdma_get_dst_port(rdma_cm_id* id) { return port_of(id->route.addr.dst_sin6); }

int uroce_rdma_join_multicast(rdma_cm_id* id, sockaddr* addr, void* context) {
  const rdma_cm_join_mc_attr_ex attr{RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
                                     RDMA_MC_JOIN_FLAG_FULLMEMBER, addr};
  return join("rdma_join_multicast", id, &attr, context);
}

int uroce_rdma_join_multicast_ex(rdma_cm_id* id, rdma_cm_join_mc_attr_ex* mc_join_attr, void* context) {
  return join("rdma_join_multicast_ex", id, mc_join_attr, context);
}

int uroce_rdma_leave_multicast(rdma_cm_id* id, sockaddr* addr) {
  cm::Id::Membership left{};
  if (on_id("rdma_leave_multicast", id, [&](cm::Id& member) { left = member.leave(cm::IpAddress{addr}); }) != 0)
    return -1;
  if (id->qp != nullptr && !left.send_only) ibv_detach_mcast(id->qp, &left.gid, 0);
  return 0;
}

bool uroce_fails_call(const char* call) noexcept {
  if (!verbs::is_configured()) {
    try {
      const verbs::ControlLock lock;
      verbs::devices();
    } catch (const std::exception&) {
      return false;  // The call itself will say what is wrong.
    }
  }
  return fault::hooks_enabled() && abi::injected_error(call) != 0;
}

int uroce_refuse_rsocket(const char* call) {
  return checked_verb(abi::failed(call, reject(rule::kUnsupported, "rsockets are not offered; use the rdma_ calls")));
}
