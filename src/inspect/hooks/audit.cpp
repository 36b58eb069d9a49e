#include "inspect/hooks/audit.h"

#include "diag/explain.h"

namespace uroce::inspect {
namespace {

using diag::Origin;

std::span<const ibv_sge> local_sges(engine::SendWqe& entry) {
  const bool has_some = !entry.has(IBV_SEND_INLINE) &&
                        (entry.info().carries_data() || entry.info().fetches() || entry.opcode == engine::kWrMemcpy);
  return {entry.sges(), has_some ? entry.sge_count : 0U};
}

// The manual defines only these four for a completion in error.
void fill_undefined(ibv_wc& wc) {
  const ibv_wc defined = wc;
  std::memset(&wc, static_cast<int>(kJunk), sizeof wc);
  std::tie(wc.wr_id, wc.status, wc.vendor_err, wc.qp_num) =
      std::tie(defined.wr_id, defined.status, defined.vendor_err, defined.qp_num);
}

void fill_undefined_header(const Buffer& first, const engine::QpContext& qp, const ibv_wc& wc) {
  constexpr uint8_t kOverIpv4 = 2;
  const bool ipv4 = !qp.route.infiniband && wc.sl == kOverIpv4;
  const size_t undefined = (wc.wc_flags & IBV_WC_GRH) == 0 ? proto::kNetworkHeaderBytes : (ipv4 ? 20 : 0);
  fill_with_junk(first.within({first.begin, first.begin + undefined}));
}

void check_initialised(const Sends::Send& send) {
  const auto is_undefined = [](const Buffer& buffer) {
    return checkers::is_all_undefined(buffer.data(), buffer.size());
  };
  if (send.buffers.empty() || !std::ranges::all_of(send.buffers, is_undefined)) return;
  explain(Origin::posted_from(send.posted_from),
          reject(rule::kUninitialisedSend, "the memory checker finds no byte of its buffer at {:#x} initialised",
                 send.buffers.front().begin),
          "{} sends whatever was there", std::string_view{send.name()});
}

}  // namespace

void Audit::add_cq(const ibv_cq* cq, uint32_t entries) {
  const std::lock_guard lock{mutex_};
  if (is_strict_) cq_loads_.add(cq, entries);
}

void Audit::add_srq(const ibv_srq* srq, PdId pd, const engine::ReceiveQueue& receives, const ibv_srq_attr& asked) {
  const std::lock_guard lock{mutex_};
  queues_.emplace(srq, Queue{{0, asked.max_wr, 0, asked.max_sge, 0}, {pd, &receives, true}, {}});
}

void Audit::add_qp(const ibv_qp* qp, const engine::SendQueue& sends, const ibv_qp_cap& asked) {
  const std::lock_guard lock{mutex_};
  const engine::QpContext& context = sends.qp();
  const bool has_srq = qp->srq != nullptr;
  Queue queue{
      asked,       {context.pd, has_srq ? nullptr : context.receives, false}, Sends::Queue{context, sends}, qp->send_cq,
      qp->recv_cq, has_srq ? static_cast<const void*>(qp->srq) : qp};
  qps_[context.id] = &queues_.emplace(qp, std::move(queue)).first->second;
}

void Audit::clear(Queue& queue) {
  if (queue.sends) retire_sends(queue, false);
  queue.last_message.reset();
  auto& outstanding = queue.receives.outstanding;
  cq_loads_.owe(queue.recv_cq, -std::ssize(outstanding));
  while (!outstanding.empty()) receives_.discard(outstanding.begin());
}

void Audit::reset(const ibv_qp* qp) {
  const std::lock_guard lock{mutex_};
  Queue& queue = queues_.at(qp);
  clear(queue);
  // Which of the SRQ's receives went with it is not known, so none is held against the program.
  if (const auto srq = queues_.find(queue.receives_at); srq != queues_.end()) receives_.excuse(srq->second.receives);
}

void Audit::remove(const void* object) {
  const std::lock_guard lock{mutex_};
  cq_loads_.remove(static_cast<const ibv_cq*>(object));
  const auto found = queues_.find(object);
  if (found == queues_.end()) return;
  clear(found->second);
  if (found->second.sends) qps_.erase(found->second.sends->qp.id);
  queues_.erase(found);
}

void Audit::add_region(uint32_t key, mem::Range range, bool is_shared, const void* registered_from) {
  const std::lock_guard lock{mutex_};
  if (is_strict_) registrations_.add(key, range, is_shared, registered_from);
}

void Audit::remove_region(uint32_t key) {
  const std::lock_guard lock{mutex_};
  registrations_.remove(key);
  used_by_peers_.erase(key);
  receives_.forget_region(key);
}

void Audit::on_fork() {
  const std::lock_guard lock{mutex_};
  registrations_.check_fork();
}

// Those with a sound key, up to the first that has none.
std::vector<Buffer> Audit::buffers_of(PdId pd, std::span<const ibv_sge> sges, bool is_write, const void* posted_from,
                                      const std::function<std::string()>& request) {
  std::vector<Buffer> buffers;
  for (const ibv_sge& sge : sges) {
    if (sge.length == 0 || sge.lkey == engine::kInlineKey) continue;
    const uint32_t right = is_write ? uint32_t{IBV_ACCESS_LOCAL_WRITE} : engine::kAccessLocalRead;
    const auto buffer = buffer_of(self_, pd, sge, right);
    if (!buffer) break;
    if (has_checker_) check_owned(*buffer, is_write, posted_from, request());
    if (registrations_.check_use(sge.lkey, *buffer, posted_from, request)) break;
    buffers.push_back(*buffer);
  }
  return buffers;
}

void Audit::before_posting(const ibv_send_wr* chain) {
  for (const ibv_send_wr* wr = chain; wr != nullptr; wr = wr->next) {
    if ((wr->send_flags & IBV_SEND_INLINE) == 0 || static_cast<uint32_t>(wr->num_sge) > kSgeCeiling) continue;
    const std::lock_guard lock{mutex_};
    for (const ibv_sge& sge : std::span{wr->sg_list, static_cast<size_t>(wr->num_sge)})
      receives_.make_way({sge.addr, sge.addr + sge.length});
  }
}

void Audit::on_send(const engine::QpContext& qp, engine::SendWqe& entry, uint32_t position,
                    std::optional<RemoteBytes> remote) {
  const std::lock_guard lock{mutex_};
  Queue& queue = *qps_.at(qp.id);
  retire_sends(queue, true);
  const engine::OpcodeInfo& info = entry.info();
  const std::span sges = local_sges(entry);
  Sends::Send& send = queue.sends->outstanding.emplace_back(Sends::Send{&*queue.sends,
                                                                        position,
                                                                        entry.wr_id,
                                                                        &info,
                                                                        entry.remote.rkey,
                                                                        entry.has(IBV_SEND_SIGNALED),
                                                                        entry.posted_from,
                                                                        {},
                                                                        remote});
  send.buffers = buffers_of(qp.pd, sges, info.fetches(), send.posted_from, [&] { return send.name(); });
  if (entry.opcode == engine::kWrMemcpy) {
    const ibv_sge destination{entry.remote.address, entry.length, entry.remote.rkey};
    send.copied_to = buffers_of(qp.pd, {&destination, 1}, true, send.posted_from, [&] { return send.name(); });
  }
  if (has_checker_ && info.carries_data()) check_initialised(send);
  if (!is_strict_) return;

  // Those are the library's limits, and an entry in the card's own format never meets them.
  if ((entry.flags & (engine::kFromRing | engine::kRawWqe)) == 0) {
    check_asked(queue.sends->sends.occupied(), "the number of outstanding sends", queue.asked.max_send_wr,
                "cap.max_send_wr");
    check_asked(sges.size(), "num_sge", queue.asked.max_send_sge, "cap.max_send_sge");
    if (entry.has(IBV_SEND_INLINE))
      check_asked(entry.length, "the inline length", queue.asked.max_inline_data, "cap.max_inline_data");
  }
  if (send.is_signalled) cq_loads_.owe(queue.send_cq, 1);
  for (const Buffer& buffer : send.buffers) receives_.make_way(buffer);
  for (const Buffer& buffer : send.copied_to) receives_.make_way(buffer);
  // Where an earlier SEND will land is not known here.
  if (remote && queue.last_message && static_cast<int32_t>(*queue.last_message - queue.sends->sends.finished()) >= 0)
    send.remote->digest.reset();
  if (info.operation == engine::Operation::kSend) queue.last_message = position;
  sends_.on_post(send, entry);
}

bool Audit::before_sending(const engine::QpContext& qp, uint32_t position, std::optional<uint32_t> remote_digest) {
  const std::lock_guard lock{mutex_};
  Sends::Send* send = qps_.at(qp.id)->sends->at(position);
  if (send == nullptr || !is_strict_) return true;
  for (const Buffer& buffer : send->buffers) {
    if ((!send->digest || registrations_.has_stale()) && is_unmapped(buffer)) {
      explain(Origin::posted_from(send->posted_from),
              reject(rule::kMemoryInUse, "its memory at {:#x} has been unmapped", buffer.begin),
              "request {} on QP {:#x} completes with LOC_PROT_ERR", send->wr_id, qp.qpn.raw());
      return false;
    }
    if (registrations_.check_use(buffer.key, buffer, send->posted_from, [&] { return send->name(); }))
      send->is_watched = false;
  }
  Sends::on_release(*send, remote_digest);
  return true;
}

void Audit::on_moved(const engine::QpContext& qp, uint32_t posted_at, uint32_t position) {
  const std::lock_guard lock{mutex_};
  qps_.at(qp.id)->sends->move(posted_at, position);
}

void Audit::on_fetched(const engine::QpContext& qp, uint32_t position) {
  const std::lock_guard lock{mutex_};
  Sends::Send* send = qps_.at(qp.id)->sends->at(position);
  if (send == nullptr) return;
  for (const Buffer& buffer : send->buffers) checkers::mark_defined(buffer.data(), buffer.size());
  if (is_strict_) Sends::on_fetched(*send);
}

// A completion frees the slots of the requests before it too.
void Audit::retire_sends(Queue& queue, bool are_polled) {
  auto& outstanding = queue.sends->outstanding;
  const uint32_t released = queue.sends->sends.released();
  for (; !outstanding.empty(); outstanding.pop_front()) {
    Sends::Send& send = outstanding.front();
    if (are_polled && static_cast<int32_t>(send.position - released) >= 0) break;
    if (are_polled) Sends::on_polled(send);
    if (send.is_signalled) cq_loads_.owe(queue.send_cq, -1);
    sends_.forget(send);
  }
}

void Audit::before_receives(const void* queue_key, const ibv_recv_wr* chain, const void* posted_from) {
  const std::lock_guard lock{mutex_};
  const auto found = queues_.find(queue_key);
  if (found == queues_.end() || found->second.receives.receives == nullptr) return;
  Receives::Queue& queue = found->second.receives;
  const auto may_hold_junk = [&](const Buffer& buffer) {
    return is_strict_ && buffer.is_pinned && !used_by_peers_.contains(buffer.key) && !sends_.is_in_use(buffer);
  };
  uint32_t position = queue.receives->next_position();
  for (const ibv_recv_wr* wr = chain;
       wr != nullptr && static_cast<uint32_t>(wr->num_sge) <= queue.receives->max_sge() &&
       prepared_.size() < queue.receives->max_wr();
       wr = wr->next) {
    const std::span sges{wr->sg_list, static_cast<size_t>(wr->num_sge)};
    auto buffers = buffers_of(queue.pd, sges, true, posted_from, [&] { return fmt::format("receive {}", wr->wr_id); });
    prepared_.emplace_back(
        wr, receives_.prepare(queue, {&queue, wr->wr_id, position++, posted_from, std::move(buffers)}, may_hold_junk));
  }
}

void Audit::after_receives(const void* queue_key, const ibv_recv_wr* refused) {
  const std::lock_guard lock{mutex_};
  for (bool is_posted = true; const auto& [wr, place] : prepared_) {
    is_posted = is_posted && wr != refused;
    if (!is_posted) receives_.discard(place);
  }
  for (const auto& [wr, place] : std::span{prepared_}.first(is_strict_ ? prepared_.size() : 0)) {
    if (wr == refused) break;
    const Queue& queue = queues_.at(queue_key);
    const bool is_srq = queue.receives.is_shared;
    Receives::confirm(place->second);
    check_asked(place->second.buffers.size(), "num_sge", queue.asked.max_recv_sge,
                is_srq ? "max_sge" : "cap.max_recv_sge");
    check_asked(queue.receives.receives->outstanding(), "the number of outstanding receives", queue.asked.max_recv_wr,
                is_srq ? "max_wr" : "cap.max_recv_wr");
    cq_loads_.owe(queue.recv_cq, 1);
  }
  prepared_.clear();
}

void Audit::finish_receive(Queue& queue, const engine::QpContext& qp, const ibv_wc& wc) {
  const auto found = queue.receives.outstanding.lower_bound(wc.wr_id);
  if (found == queue.receives.outstanding.end() || found->first != wc.wr_id) return;
  Receives::Receive& receive = found->second;
  const bool has_succeeded = wc.status == IBV_WC_SUCCESS;
  const uint32_t placed = has_succeeded && wc.opcode == IBV_WC_RECV ? wc.byte_len : 0;
  const auto name = [&] { return fmt::format("receive {} on QP {:#x}", wc.wr_id, wc.qp_num); };
  uint64_t left = placed;
  for (const Buffer& buffer : receive.buffers) {
    const mem::Range filled = buffer.within({buffer.begin, buffer.begin + left});
    left -= filled.size();
    if (has_checker_) {
      check_owned(filled, true, receive.posted_from, name());
      checkers::mark_defined(buffer.data(), filled.size());
    }
    const bool is_stale = registrations_.check_use(buffer.key, filled, receive.posted_from, name);
    receive.is_aliased = receive.is_aliased || is_stale;
  }
  if (is_strict_ && placed != 0 && qp.type == IBV_QPT_UD && !receive.buffers.empty())
    fill_undefined_header(receive.buffers.front(), qp, wc);
  receives_.complete(found, placed, has_succeeded);
  cq_loads_.owe(queue.recv_cq, -1);
}

void Audit::on_completion(uint8_t device, ibv_wc& wc) {
  const std::lock_guard lock{mutex_};
  const auto found = qps_.find(qp_id(device, QueueNumber{wc.qp_num}));
  if (found != qps_.end()) {
    Queue& qp = *found->second;
    if (!engine::is_receive(wc)) {
      retire_sends(qp, true);
    } else if (const auto queue = queues_.find(qp.receives_at); queue != queues_.end()) {
      ++qp.sends->receives_polled;
      if ((wc.wc_flags & shm::ReceiveCqe::kTookNoReceive) == 0) finish_receive(queue->second, qp.sends->qp, wc);
    }
  }
  // EFA defines the other fields too, and its programs read the opcode.
  const bool is_defined = found != qps_.end() && found->second->sends->qp.is_efa;
  if (is_strict_ && wc.status != IBV_WC_SUCCESS && !is_defined) fill_undefined(wc);
}

void Audit::on_empty_poll() {
  if (const std::unique_lock lock{mutex_, std::try_to_lock})
    receives_.check_next([this](const Receives::Queue& queue) { return can_receive(queue); });
}

void Audit::on_access(const engine::RemoteAccess& access) {
  const engine::OpcodeInfo& info = engine::kOpcodes[access.opcode];
  const std::lock_guard lock{mutex_};
  engine::KeyView key{};
  if (info.operation == engine::Operation::kFlush || !key.read(self_, access.rkey) ||
      (key.access & info.remote_right) == 0 || !engine::covers(key, access.iova, access.length))
    return;
  const uint32_t region = keys_.region_of(access.rkey);
  const uint64_t address = engine::address_at(key, access.iova);
  const mem::Range range{address, address + access.length};
  const auto name = [&] {
    return fmt::format("{} from QP {:#x} to QP {:#x}", info.name, access.source.raw(), qpn_of(access.qp).raw());
  };
  used_by_peers_.insert(region);
  receives_.make_way(range);
  registrations_.check_use(region, range, nullptr, name);
  if (has_checker_) {
    const bool writes = info.operation != engine::Operation::kRead;
    check_owned(range, writes, nullptr, name());
    if (writes) checkers::mark_defined(pointer_to(address), access.length);
    return;
  }
  const mem::Range clear = receives_.free_of_junk(range, {key.address, key.address + key.length});
  if (!clear.empty())
    registrations_.clear_for_peers(region, {access.rkey, key.iova + (clear.begin - key.address), clear.size()});
}

bool Audit::can_receive(const Receives::Queue& receives) const {
  return std::ranges::any_of(qps_, [&](const auto& entry) {
    const engine::QpContext& qp = entry.second->sends->qp;
    return qp.receives == receives.receives && engine::can_receive(qp.state);
  });
}

void Audit::before_deregistration(uint32_t lkey) {
  const std::lock_guard lock{mutex_};
  if (!is_strict_) return;
  const auto uses_it = [&](const auto& request) {
    return std::ranges::find(request.buffers, lkey, &Buffer::key) != request.buffers.end();
  };
  const auto report = [&](const char* kind, uint64_t wr_id, const Queue& queue) {
    explain(reject(rule::kMemoryInUse, "{} {} on {} uses lkey {:#x}, and its completion has not been polled", kind,
                   wr_id, queue.sends ? fmt::format("QP {:#x}", queue.sends->qp.qpn.raw()) : "an SRQ", lkey),
            "a region was deregistered while in use");
  };
  for (const auto& [key, queue] : queues_) {
    if (queue.sends && engine::can_receive(queue.sends->qp.state)) {
      for (const Sends::Send& send : queue.sends->outstanding) {
        if (send.is_signalled && uses_it(send)) return report("request", send.wr_id, queue);
      }
    }
    for (const auto& [wr_id, receive] : queue.receives.outstanding) {
      if (receive.is_excused || !uses_it(receive)) continue;
      if (can_receive(queue.receives)) return report("receive", wr_id, queue);
      break;
    }
  }
}

}  // namespace uroce::inspect
