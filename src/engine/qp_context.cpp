#include "engine/qp_context.h"

namespace uroce::engine {

void QpContext::publish() {
  QpConfig config{.id = id,
                  .generation = order * 0x1'0001 + ++revision,
                  .type = type,
                  .pd = pd,
                  .inbox = inbox,
                  .dest_qpn = QueueNumber{attr.dest_qp_num},
                  .xrcd = xrcd,
                  .qkey = attr.qkey,
                  .access = attr.qp_access_flags,
                  .mtu = attr.path_mtu,
                  .failure = failure,
                  .extension = extension,
                  .pkey = pkey,
                  .port = route.from,
                  .dest_port = route.to,
                  .read_depth = attr.max_dest_rd_atomic,
                  .min_rnr_timer = attr.min_rnr_timer,
                  .odp_caps = odp_caps,
                  .infiniband = route.infiniband,
                  .iwarp = is_iwarp,
                  .roce_v1 = route.header.is_grh,
                  .unplugged = unplugged,
                  .audited = is_audited,
                  .may_have_rings = may_have_rings,
                  .dest_gid = route.header.destination.bytes};
  if (type == kDct) config.dc_key = dc_key;
  shared.config.write(config);
}

bool InboxView::resolve(const Process& process, const Inbox& inbox) noexcept {
  static_cast<Inbox&>(*this) = inbox;
  receives = process.shared().at<shm::ReceiveList>(list);
  shared_cq = process.shared().at<SharedCq>(cq.shared);
  return list == Offset::kNone || (receives != nullptr && shared_cq != nullptr);
}

shm::Reading QpView::read(const Process& process, QpId qp) noexcept {
  using enum shm::Reading;
  shared = nullptr;
  SharedQp* entry = process.header().qps.find(process.shared(), static_cast<uint32_t>(qp));
  if (entry == nullptr) return process.shared().mapping_error() != 0 ? kGarbage : kEmpty;
  if (const shm::Reading reading = entry->config.read(*this, seal); reading != kSound)
    return reading == kWithdrawn ? kGarbage : reading;
  if (id != qp || !own_inbox.resolve(process, inbox)) return kGarbage;
  shared = entry;
  return kSound;
}

}  // namespace uroce::engine
