// Connecting, accepting, rejecting and disconnecting.
#include "abi/rdmacm/boundary.h"

using namespace uroce;
using namespace uroce::rdmacm;

namespace {

int reject_because(proto::CmReason reason, const char* call, rdma_cm_id* id, const void* private_data, uint8_t length) {
  return on_id(call, id, [&](cm::Id& subject) {
    subject.reject({static_cast<const std::byte*>(private_data), private_data == nullptr ? 0U : length}, reason);
  });
}

void check_without_qp(const cm::Id& id, const ibv_ece* ece) {
  if (ece == nullptr || id.qp != nullptr) refuse(rule::kBadArgument, "ece is NULL, or the id has a QP of librdmacm's");
}

}  // namespace

int uroce_rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  return complete(id, on_id("rdma_connect", id, [&](cm::Id& subject) { subject.connect(conn_param); }));
}

int uroce_rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
  rdma_conn_param settled{};
  const auto settle = [&](cm::Id& subject) {
    settled = subject.negotiate(conn_param);
    if (subject.is_iwarp()) subject.take_qp(settled.qp_num);
  };
  if (on_id("rdma_accept", id, settle) != 0) return -1;
  const bool datagram = id->qp_type == IBV_QPT_UD;
  if (!datagram && ready_qp("rdma_accept", id, &settled) != 0) return -1;
  if (on_id("rdma_accept", id, [&](cm::Id& subject) { subject.accept(settled); }) != 0) {
    const int error = errno;
    stop_qp(id);
    return checked_verb(error);
  }
  if (!datagram) return complete(id, 0);
  drop_held_event(id);
  return 0;
}

int uroce_rdma_establish(rdma_cm_id* id) {
  return on_id("rdma_establish", id, [](cm::Id& subject) {
    if (subject.qp != nullptr)
      refuse(rule::kBadArgument, "the id has a QP of librdmacm's, which establishes it unasked");
    subject.establish();
  });
}

int uroce_rdma_reject(rdma_cm_id* id, const void* private_data, uint8_t private_data_len) {
  return reject_because(proto::CmReason::kConsumer, "rdma_reject", id, private_data, private_data_len);
}

int uroce_rdma_reject_ece(rdma_cm_id* id, const void* private_data, uint8_t private_data_len) {
  return reject_because(proto::CmReason::kVendorOption, "rdma_reject_ece", id, private_data, private_data_len);
}

int uroce_rdma_notify(rdma_cm_id* id, ibv_event_type event) {
  bool early = true;
  const int result = on_id("rdma_notify", id, [&](cm::Id& subject) { early = subject.notify(event); });
  return early ? result : checked_verb(EISCONN);  // An answer, not a mistake: the two always race.
}

int uroce_rdma_disconnect(rdma_cm_id* id) {
  bool is_iwarp = false;
  const auto look = [&](const cm::Id& subject) {
    subject.domains();
    is_iwarp = subject.is_iwarp();
  };
  if (on_id("rdma_disconnect", id, look) != 0 || (!is_iwarp && stop_qp(id) != 0)) return -1;
  return complete(id, on_id("rdma_disconnect", id, [](cm::Id& subject) { subject.disconnect(); }));
}

int uroce_rdma_set_local_ece(rdma_cm_id* id, ibv_ece* ece) {
  return on_id("rdma_set_local_ece", id, [&](cm::Id& subject) {
    check_without_qp(subject, ece);
    verbs::check_flags(ece->comp_mask, 0, "comp_mask");
    if (ece->vendor_id == 0) refuse(rule::kBadArgument, "vendor_id is 0");
    subject.local_ece = *ece;
  });
}

int uroce_rdma_get_remote_ece(rdma_cm_id* id, ibv_ece* ece) {
  return on_id("rdma_get_remote_ece", id, [&](const cm::Id& subject) {
    check_without_qp(subject, ece);
    *ece = subject.remote_ece;
  });
}
