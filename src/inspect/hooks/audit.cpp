#include "inspect/hooks/audit.h"

#include <cstring>

#include "diag/explain.h"
#include "engine/keys.h"

namespace uroce::inspect {
namespace {

using diag::Origin;

constexpr int kJunk = 0xa5;

void check_asked(uint64_t used, const char* what, uint64_t asked, const char* field) {
  if (used <= asked) return;
  explain(reject(rule::kUnaskedCapacity, "{} is {}, and {} was asked to be {}", what, used, field, asked),
          "only this NIC's rounding made room");
}

std::span<const ibv_sge> local_sges(engine::SendWqe& entry) {
  const bool has_some = !entry.has(IBV_SEND_INLINE) && (entry.info().carries_data() || entry.info().fetches());
  return {entry.sges(), has_some ? entry.sge_count : 0U};
}

void report_change(uint64_t wr_id, uint32_t qpn, const ibv_sge& first, const void* posted_from) {
  explain(Origin::posted_from(posted_from),
          reject(rule::kSendBufferChanged, "its data at {:#x} changed before its completion was polled", first.addr),
          "request {} on QP {:#x} could send the old bytes or the new", wr_id, qpn);
}

// The manual defines only these four for a completion in error.
void fill_undefined(ibv_wc& wc) {
  const ibv_wc defined = wc;
  std::memset(&wc, kJunk, sizeof wc);
  std::tie(wc.wr_id, wc.status, wc.vendor_err, wc.qp_num) =
      std::tie(defined.wr_id, defined.status, defined.vendor_err, defined.qp_num);
}

}  // namespace

void Audit::add_cq(const ibv_cq* cq, uint32_t entries) {
  const std::lock_guard lock{mutex_};
  cqs_[cq].asked = entries;
}

void Audit::add_srq(const ibv_srq* srq, PdId pd, const ibv_srq_attr& asked) {
  const std::lock_guard lock{mutex_};
  Queue& queue = queues_[srq];
  queue.pd = pd;
  queue.asked = {0, asked.max_wr, 0, asked.max_sge, 0};
}

void Audit::add_qp(const ibv_qp* qp, const engine::QpContext& context, const ibv_qp_cap& asked) {
  const std::lock_guard lock{mutex_};
  const void* receives_at = qp->srq != nullptr ? static_cast<const void*>(qp->srq) : qp;
  qps_[context.id] = &(queues_[qp] = {context.pd, &context, asked, qp->send_cq, qp->recv_cq, receives_at});
}

void Audit::clear(Queue& queue) {
  owe(queue.send_cq, -std::ssize(queue.sends));
  owe(queue.recv_cq, -std::ssize(queue.receives));
  for (const auto& [wr_id, receive] : queue.receives) {
    for (const uint64_t address : receive.claimed) buffers_.erase(address);
  }
  queue.sends.clear();
  queue.receives.clear();
}

void Audit::reset(const ibv_qp* qp) {
  const std::lock_guard lock{mutex_};
  Queue& queue = queues_[qp];
  clear(queue);
  // Which of the SRQ's receives went with it is not known, so none is held against the program.
  if (const auto srq = queues_.find(queue.receives_at); srq != queues_.end()) clear(srq->second);
}

void Audit::remove(const void* object) {
  const std::lock_guard lock{mutex_};
  cqs_.erase(static_cast<const ibv_cq*>(object));
  if (auto queue = queues_.extract(object)) {
    clear(queue.mapped());
    if (queue.mapped().qp != nullptr) qps_.erase(queue.mapped().qp->id);
  }
}

void Audit::owe(const ibv_cq* cq, int64_t completions) {
  const auto found = cqs_.find(cq);
  if (found == cqs_.end()) return;
  const int64_t owed = found->second.owed += completions;
  if (completions < 0) return;
  if (owed <= cq->cqe) return check_asked(owed, "the number of completions to come", found->second.asked, "cqe");
  explain(reject(rule::kCqAtRisk, "it has {} entries, and {} completions are now to come", cq->cqe, owed),
          "the CQ overflows unless it is polled in time");
}

// Empty if no region with that key covers it.
std::optional<mem::Range> Audit::range_of(PdId pd, const ibv_sge& sge, bool only_if_pinned) const {
  engine::KeyView key{};
  if (!key.read(self_, sge.lkey) || key.kind != engine::KeyKind::kRegion ||
      (only_if_pinned && !is_pinned_region(key)) ||
      !engine::allows(key, {sge.lkey, engine::kAccessLocalRead, pd, QpId::kNone, sge.addr, sge.length}))
    return std::nullopt;
  return mem::Range{engine::address_at(key, sge.addr), engine::address_at(key, sge.addr) + sge.length};
}

// Empty unless we may read them.
std::span<std::byte> Audit::bytes_of(PdId pd, const ibv_sge& sge) const {
  const auto range = range_of(pd, sge, false);
  return range && mem::fault_in(*range, false) ? std::span{pointer_to(range->begin), range->size()}
                                               : std::span<std::byte>{};
}

// Memory that is only protected is still the device's to use. A bad key fails the request in the usual way.
bool Audit::is_unmapped(PdId pd, const ibv_sge& sge) const {
  const auto range = range_of(pd, sge, true);
  const uint64_t first_page = range ? round_down(range->begin, page_size()) : 0;
  return range && syscall(SYS_msync, first_page, range->end - first_page, MS_ASYNC) != 0;
}

std::optional<uint64_t> Audit::digest_of(PdId pd, std::span<const ibv_sge> sges) const {
  uint64_t digest = 0;
  for (const ibv_sge& sge : sges) {
    const std::span bytes = bytes_of(pd, sge);
    if (bytes.empty()) return std::nullopt;
    digest = digest * 31 + std::hash<std::string_view>{}({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  return digest | 1;
}

uint64_t Audit::on_send(const engine::QpContext& qp, engine::SendWqe& entry, uint32_t occupied) {
  const std::lock_guard lock{mutex_};
  Queue& queue = *qps_.at(qp.id);
  const std::span sges = local_sges(entry);
  check_asked(occupied, "the number of outstanding sends", queue.asked.max_send_wr, "cap.max_send_wr");
  check_asked(sges.size(), "num_sge", queue.asked.max_send_sge, "cap.max_send_sge");
  if (entry.has(IBV_SEND_INLINE))
    check_asked(entry.length, "the inline length", queue.asked.max_inline_data, "cap.max_inline_data");
  const uint64_t digest = entry.info().carries_data() ? digest_of(qp.pd, sges).value_or(0) : 0;
  if (entry.has(IBV_SEND_SIGNALED)) {
    queue.sends.push_back({entry.wr_id, {sges.begin(), sges.end()}, digest, queue.answers, entry.posted_from});
    owe(queue.send_cq, 1);
  }
  return digest;
}

bool Audit::before_sending(const engine::QpContext& qp, engine::SendWqe& entry, uint64_t digest) {
  const std::lock_guard lock{mutex_};
  const std::span sges = local_sges(entry);
  for (const ibv_sge& sge : sges) {
    if (!is_unmapped(qp.pd, sge)) continue;
    explain(Origin::posted_from(entry.posted_from),
            reject(rule::kMemoryInUse, "its memory at {:#x} has been unmapped", sge.addr),
            "request {} on QP {:#x} completes with LOC_PROT_ERR", entry.wr_id, qp.qpn.raw());
    return false;
  }
  if (digest != 0 && digest_of(qp.pd, sges).value_or(digest) != digest) {
    report_change(entry.wr_id, qp.qpn.raw(), sges.front(), entry.posted_from);
    for (Send& send : qps_.at(qp.id)->sends) send.digest = send.digest == digest ? 0 : send.digest;
  }
  return true;
}

void Audit::on_receive(const void* queue_key, const ibv_recv_wr& wr, const void* posted_from) {
  const std::lock_guard lock{mutex_};
  const auto found = queues_.find(queue_key);
  if (found == queues_.end()) return;
  Queue& queue = found->second;
  Receive receive{{wr.sg_list, wr.sg_list + wr.num_sge}, {}, posted_from};
  std::erase_if(receive.sges, [](const ibv_sge& sge) { return sge.length == 0; });
  for (const ibv_sge& sge : receive.sges) {
    // Many programs give all their datagrams one place for the header, which they never read.
    const bool header_only = &sge == receive.sges.data() && sge.length == proto::kNetworkHeaderBytes;
    const std::span bytes = header_only ? std::span<std::byte>{} : bytes_of(queue.pd, sge);
    if (bytes.empty()) continue;
    const uint64_t begin = address_of(bytes.data());
    const auto after = buffers_.lower_bound(begin + bytes.size());
    if (after != buffers_.begin() && std::prev(after)->second.end > begin) {
      const auto& [other_begin, other] = *std::prev(after);
      explain(reject(rule::kReceivesOverlap,
                     "its {} bytes at {:#x} overlap the {} at {:#x} of receive {}, which is outstanding", bytes.size(),
                     begin, other.end - other_begin, other_begin, other.wr_id),
              "one message may overwrite another in receive {}", wr.wr_id);
    } else {
      buffers_[receive.claimed.emplace_back(begin)] = {begin + bytes.size(), wr.wr_id};
    }
  }
  check_asked(receive.sges.size(), "num_sge", queue.asked.max_recv_sge,
              queue.qp != nullptr ? "cap.max_recv_sge" : "max_sge");
  queue.receives.emplace(wr.wr_id, std::move(receive));
  check_asked(queue.receives.size(), "the number of outstanding receives", queue.asked.max_recv_wr,
              queue.qp != nullptr ? "cap.max_recv_wr" : "max_wr");
  owe(queue.recv_cq, 1);
}

void Audit::finish_send(Queue& queue, const ibv_wc& wc) {
  if (queue.sends.empty() || queue.sends.front().wr_id != wc.wr_id) return;  // An unsignalled one that failed.
  const Send& send = queue.sends.front();
  // A message from the peer may be its answer, which proves that the data has left.
  if (wc.status == IBV_WC_SUCCESS && send.digest != 0 && send.answers_before == queue.answers &&
      digest_of(queue.pd, send.sges).value_or(send.digest) != send.digest)
    report_change(send.wr_id, wc.qp_num, send.sges.front(), send.posted_from);
  queue.sends.pop_front();
  owe(queue.send_cq, -1);
}

void Audit::finish_receive(Queue& queue, const Queue& qp, const ibv_wc& wc) {
  const auto found = queue.receives.lower_bound(wc.wr_id);
  if (found == queue.receives.end() || found->first != wc.wr_id) return;
  const Receive& receive = found->second;
  for (const uint64_t address : receive.claimed) buffers_.erase(address);
  if (wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV && !receive.sges.empty()) {
    const ibv_sge& first = receive.sges.front();
    const std::span bytes = bytes_of(queue.pd, first);
    const engine::QpContext& context = *qp.qp;
    if (is_unmapped(queue.pd, first)) {
      explain(Origin::posted_from(receive.posted_from),
              reject(rule::kMemoryInUse, "its memory at {:#x} has been unmapped", first.addr),
              "receive {} on QP {:#x} got a message that nobody can read", wc.wr_id, wc.qp_num);
    } else if (context.type == IBV_QPT_UD) {
      constexpr uint8_t kOverIpv4 = 2;
      const bool ipv4 = !context.route.infiniband && wc.sl == kOverIpv4;
      const size_t undefined = (wc.wc_flags & IBV_WC_GRH) == 0 ? proto::kNetworkHeaderBytes : (ipv4 ? 20 : 0);
      std::array<std::byte, proto::kNetworkHeaderBytes> junk{};
      junk.fill(std::byte{kJunk});
      if (undefined != 0 && !bytes.empty())
        mem::copy_pinned(bytes.data(), junk.data(), std::min(undefined, bytes.size()));
    }
  }
  queue.receives.erase(found);
  owe(queue.recv_cq, -1);
}

void Audit::on_completion(uint8_t device, ibv_wc& wc) {
  const std::lock_guard lock{mutex_};
  if (const auto found = qps_.find(qp_id(device, QueueNumber{wc.qp_num})); found != qps_.end()) {
    Queue& qp = *found->second;
    if ((wc.opcode & IBV_WC_RECV) == 0) {
      finish_send(qp, wc);
    } else if (const auto queue = queues_.find(qp.receives_at); queue != queues_.end()) {
      ++qp.answers;
      finish_receive(queue->second, qp, wc);
    }
  }
  if (wc.status != IBV_WC_SUCCESS) fill_undefined(wc);
}

bool Audit::can_receive(const void* key, const Queue& queue) const {
  const auto is_live = [&](const Queue& qp) { return engine::can_receive(qp.qp->state); };
  if (queue.qp != nullptr) return is_live(queue);
  return std::ranges::any_of(qps_,
                             [&](const auto& qp) { return qp.second->receives_at == key && is_live(*qp.second); });
}

void Audit::on_deregistration(uint32_t lkey) {
  const std::lock_guard lock{mutex_};
  const auto uses_it = [&](const std::vector<ibv_sge>& sges) {
    return std::ranges::find(sges, lkey, &ibv_sge::lkey) != sges.end();
  };
  const auto report = [&](const char* kind, uint64_t wr_id, const Queue& queue) {
    explain(reject(rule::kMemoryInUse, "{} {} on {} uses lkey {:#x}, and its completion has not been polled", kind,
                   wr_id, queue.qp != nullptr ? fmt::format("QP {:#x}", queue.qp->qpn.raw()) : "an SRQ", lkey),
            "a region was deregistered while in use");
  };
  for (const auto& [key, queue] : queues_) {
    const auto send = std::ranges::find_if(queue.sends, uses_it, &Send::sges);
    const auto receive =
        std::ranges::find_if(queue.receives, [&](const auto& entry) { return uses_it(entry.second.sges); });
    if ((send == queue.sends.end() && receive == queue.receives.end()) || !can_receive(key, queue)) continue;
    return send != queue.sends.end() ? report("request", send->wr_id, queue) : report("receive", receive->first, queue);
  }
}

}  // namespace uroce::inspect
