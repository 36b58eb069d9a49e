// Endpoints: a synchronous id, its addresses and its QP in one call.
#include "abi/rdmacm/boundary.h"

using namespace uroce;
using namespace uroce::rdmacm;

namespace {

int set_up(rdma_cm_id* id, const rdma_addrinfo& where, ibv_pd* pd, ibv_qp_init_attr* attr) {
  const auto type = static_cast<ibv_qp_type>(where.ai_qp_type);
  if ((where.ai_flags & RAI_PASSIVE) == 0) {
    if (uroce_rdma_resolve_addr(id, where.ai_src_addr, where.ai_dst_addr, 0) != 0 ||
        uroce_rdma_resolve_route(id, 0) != 0)
      return -1;
    if (attr == nullptr) return 0;
    attr->qp_type = type;
    return uroce_rdma_create_qp(id, pd, attr);
  }
  return on_id("rdma_create_ep", id, [&](cm::Id& listener) {
    listener.bind(cm::IpAddress{where.ai_src_addr});
    if (pd != nullptr) listener.pd = pd;
    if (attr != nullptr) listener.qp_for_requests.emplace(*attr).qp_type = type;
  });
}

}  // namespace

int uroce_rdma_create_ep(rdma_cm_id** id, rdma_addrinfo* res, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  rdma_cm_id* made = nullptr;
  const auto create = [&] {
    if (res == nullptr) refuse(rule::kBadArgument, "the rdma_addrinfo is NULL");
    made = &manager().create(nullptr, nullptr, static_cast<rdma_port_space>(res->ai_port_space),
                             static_cast<ibv_qp_type>(res->ai_qp_type));
    static_cast<cm::Id*>(made)->hand_over();
  };
  if (abi::zero_or_minus_one("rdma_create_ep", create) != 0) return -1;
  if (set_up(made, *res, pd, qp_init_attr) == 0) {
    *id = made;
    return 0;
  }
  const int error = errno;
  uroce_rdma_destroy_ep(made);
  return checked_verb(error);
}

void uroce_rdma_destroy_ep(rdma_cm_id* id) {
  if (id->qp != nullptr) uroce_rdma_destroy_qp(id);
  if (id->srq != nullptr) uroce_rdma_destroy_srq(id);
  uroce_rdma_destroy_id(id);
}

int uroce_rdma_get_request(rdma_cm_id* listen, rdma_cm_id** id) {
  std::optional<ibv_qp_init_attr> attr;
  const auto check = [&](const cm::Id& listener) {
    if (!listener.is_synchronous()) refuse(rule::kBadArgument, "the id has a channel; take its requests from there");
    attr = listener.qp_for_requests;
  };
  if (complete(listen, on_id("rdma_get_request", listen, check)) != 0) return -1;
  rdma_cm_event* event = listen->event;
  if (event->listen_id == nullptr)
    return checked_verb(abi::failed("rdma_get_request", reject(rule::kCmState, "the next event was no request")));
  if (attr && uroce_rdma_create_qp(event->id, listen->pd, &*attr) != 0) {
    const int error = errno;
    uroce_rdma_destroy_id(event->id);  // Which rejects the request.
    return checked_verb(error);
  }
  *id = event->id;
  (*id)->event = std::exchange(listen->event, nullptr);
  return 0;
}
