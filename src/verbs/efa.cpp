#include "verbs/efa.h"

#include "proto/efa_status.h"
#include "verbs/process.h"
#include "verbs/qp.h"

namespace uroce::verbs {

uint32_t deepest_send_queue(const Profile& profile, uint32_t entry_bytes) {
  return std::bit_floor(profile.max_send_wr * kNarrowEntryBytes / entry_bytes);
}

void check_efa_mask(int mask, bool is_query) {
  constexpr int kOfBoth =
      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY;
  const int lacking = mask & ~(kOfBoth | (is_query ? IBV_QP_CAP : IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
  if (lacking != 0)
    refuse(rule::kUnsupported, "attr_mask has {}, which EFA lacks\n  fix: take that out of attr_mask",
           attribute_list(lacking));
}

// The card's timers are not public. With these, a peer is given up after 4.3 s, and an RNR retry takes 0.64 ms.
void fix_efa_attributes(ibv_qp_attr& attr) {
  attr.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  attr.timeout = 17;
  attr.retry_cnt = 7;
  attr.min_rnr_timer = 12;
  attr.rnr_retry = proto::kRetryForever;
}

void hide_efa_attributes(ibv_qp_attr& attr) {
  attr.qp_access_flags = attr.timeout = attr.retry_cnt = attr.min_rnr_timer = 0;
  attr.path_mtu = {};
  attr.port_num = 1;
}

void report_as_efa(ibv_wc& wc) noexcept {
  if (wc.vendor_err == 0 && wc.status != IBV_WC_SUCCESS)
    wc.vendor_err = static_cast<uint32_t>(proto::efa_status_of(wc.status));
  if (!engine::is_receive(wc)) {
    wc.opcode = wc.opcode == IBV_WC_RDMA_WRITE ? IBV_WC_RDMA_WRITE : IBV_WC_SEND;
    wc.byte_len = wc.wc_flags = 0;
    return;
  }
  if ((wc.wc_flags & shm::ReceiveCqe::kFromKnownPeer) == 0) wc.slid = static_cast<uint16_t>(AhNumber::kUnknown);
  wc.wc_flags &= IBV_WC_WITH_IMM;
}

std::optional<proto::Gid> unknown_sender_of(Runtime& runtime, const ibv_wc& wc) noexcept {
  if ((wc.wc_flags & shm::ReceiveCqe::kFromKnownPeer) != 0) return std::nullopt;
  if (const auto number = static_cast<AhNumber>(wc.slid); !srd::is_of_this_host(number))
    return runtime.srd().addresses().gid_of(number);
  // The sender's process may have more devices than this one.
  return wc.slid < devices().size() ? devices()[wc.slid].gid(1, 0).value_or(GidEntry{}).gid : proto::Gid{};
}

bool is_unsolicited(const ibv_wc& wc) noexcept { return (wc.wc_flags & shm::ReceiveCqe::kTookNoReceive) != 0; }

void Qp::begin_as_efa(const VendorQpOptions& options) {
  const uint32_t deepest =
      deepest_send_queue(owner().profile(), send_entry_bytes(cap_.usable.max_inline_data, options.inline_writes));
  if (cap_.usable.max_send_wr > deepest) {
    refuse(rule::kQueueCapacity,
           "cap.max_send_wr is {}, and only {} entries fit that have room for its inline data\n  fix: ask for no more "
           "than efadv_get_max_sq_depth gives",
           cap_.usable.max_send_wr, deepest);
  }
  publish_address_handles();
  if (!options.unsolicited_writes) return;
  // One more than the CQ holds, so that it is the CQ which runs out, as on the card.
  engine::Engine& engine = owner().engine();
  unsolicited_writes_ = std::make_unique<engine::ReceiveQueue>(
      engine.self(), engine.heap(), engine::ReceiveQueue::Order::kSelfPosting, recv_cq_->queue().capacity() + 1, 1);
  qp_.unsolicited_writes = unsolicited_writes_.get();
  qp_.extension = unsolicited_writes_->list_offset();
}

void Qp::publish_address_handles() { qp_.shared.devices_with_ah = runtime_.srd().addresses().devices_with_ah(qp_.pd); }

void Qp::lose_address_handle(AhNumber number) {
  catch_up();
  publish_address_handles();
  const ScopedLock lock{sender_.lock()};
  sender_.fail_requests_to(number);
}

}  // namespace uroce::verbs
