#include "inspect/hooks/sends.h"

#include "diag/explain.h"

namespace uroce::inspect {
namespace {

using diag::Origin;
using Send = Sends::Send;

constexpr uint64_t kWordBytes = 8;

// Whatever comes from the peer may be its answer, which tells the program that its request has been carried out.
uint64_t news_of(const Sends::Queue& queue) {
  const bool is_own_peer = queue.qp.attr.dest_qp_num == queue.qp.qpn.raw();
  return queue.receives_polled + (is_own_peer ? 0 : queue.qp.shared.total(&shm::Inflow::messages));
}

void check_buffers(Send& send) {
  if (!send.digest || !send.is_watched || digest_of(send.buffers).value_or(*send.digest) == *send.digest) return;
  send.is_watched = false;
  const bool fetches = send.info->fetches();
  diag::note_subject(send.queue->qp.id);
  explain(Origin::posted_from(send.posted_from),
          reject(fetches ? rule::kFetchBufferChanged : rule::kSendBufferChanged,
                 "its buffer at {:#x} was written while the {} was outstanding, before its completion was polled",
                 send.buffers.front().begin, send.info->name),
          "request {} on QP {:#x} could {}", send.wr_id, send.queue->qp.qpn.raw(),
          fetches ? "overwrite the program's bytes, or lose its own" : "send the old bytes or the new");
}

template <class... Args>
void report_pair(const Rule& rule, const Send& earlier, const Send& later, std::string_view outcome,
                 fmt::format_string<Args...> reason, Args... args) {
  const std::string text =
      fmt::format(reason, std::move(args)...) +
      line_about(fmt::format("the earlier {} was posted at", earlier.info->name), earlier.posted_from);
  diag::note_subject(later.queue->qp.id);
  explain(Origin::posted_from(later.posted_from), reject(rule, "{}", std::string_view{text}), "{} {} {}",
          std::string_view{later.name()}, outcome, std::string_view{earlier.name()});
}

}  // namespace

std::string Send::name() const { return fmt::format("{} {} on QP {:#x}", info->name, wr_id, queue->qp.qpn.raw()); }

void Sends::Queue::move(uint32_t posted_at, uint32_t position) {
  Send* const displaced = at(position);
  Send* moved = displaced;
  for (uint32_t next = position + 1; moved != nullptr && moved->posted_at != posted_at; ++next) moved = at(next);
  if (moved == nullptr || moved == displaced) return;
  std::swap(*moved, *displaced);
  std::swap(moved->position, displaced->position);
  for (Send* send : {moved, displaced}) {
    for (const auto& place : send->places) place->second.value.send = send;
  }
}

// A responder carries out SENDs, WRITEs and atomics in order. Only a READ may read late, and any result may come late.
void Sends::check_fence(const Access& earlier, const Access& later) {
  // It goes to a null region.
  const bool result_is_unwanted = earlier.send->buffers.empty() && earlier.send->copied_to.empty();
  if (earlier.send->queue->last_fenced > earlier.send->ordinal || result_is_unwanted) return;
  const bool sends_result = earlier.use == Use::kSink && later.use == Use::kSource;
  if (!sends_result && !(earlier.use == Use::kRemoteRead && later.is_remote())) return;
  const mem::Range both = earlier.range.within(later.range);
  report_pair(rule::kMissingFence, *earlier.send, *later.send, "may overtake",
              "it {} {} bytes at {:#x} that the {} {}, and lacks IBV_SEND_FENCE", sends_result ? "sends" : "changes",
              both.size(), both.begin, earlier.send->info->name,
              sends_result ? "has yet to fill" : "may have yet to read");
}

void Sends::check_order(const Access& earlier, const Access& later) {
  // Programs share a word on purpose: as a lock or a counter, or as the place for results that nobody wants.
  const bool is_word = std::max(earlier.range.size(), later.range.size()) <= kWordBytes;
  const bool are_plain_writes = earlier.use == Use::kRemoteWrite && later.use == Use::kRemoteWrite;
  if (is_word && (earlier.is_remote() ? later.is_remote() && !are_plain_writes : earlier.use == later.use)) return;
  // Once it has left, its target may have told the program so in some way that we cannot see. A result is the program's
  // only with a completion.
  if (!earlier.send->is_held &&
      (earlier.use != Use::kSink || earlier.send->news_before != news_of(*earlier.send->queue)))
    return;
  const mem::Range both = earlier.range.within(later.range);
  report_pair(rule::kUnorderedAccess, *earlier.send, *later.send, "races with",
              "it {} {} {} bytes at {:#x} that the earlier request {}, and {}", later.writes() ? "writes" : "reads",
              both.size(), later.is_remote() ? "remote" : "local", both.begin, earlier.writes() ? "writes" : "reads",
              earlier.send->queue == later.send->queue
                  ? "SRD keeps no order, even within one QP\n  fix: wait for the earlier request's completion"
                  : "QPs keep no order among themselves");
}

// One of them writes.
void Sends::compare(const Access& earlier, const Access& later) {
  const bool are_in_order = earlier.send->queue == later.send->queue && later.send->queue->qp.type != engine::kSrd;
  if (earlier.send != later.send) are_in_order ? check_fence(earlier, later) : check_order(earlier, later);
  // This is the last time that a change is sure to be the program's.
  if (!earlier.is_remote() && later.writes())
    earlier.send->is_held ? check_buffers(*earlier.send) : on_polled(*earlier.send);
  for (const auto& [changed, other] : {std::pair{&earlier, &later}, std::pair{&later, &earlier}}) {
    if (!other->writes()) continue;
    changed->is_remote() ? changed->send->remote->digest.reset() : void(changed->send->is_watched = false);
  }
}

void Sends::add(Send& send, uint64_t space, Use use, mem::Range range, bool& is_alone) {
  const Access access{&send, use, range};
  const auto meet = [&](const Access& earlier) {
    is_alone = is_alone && use != Use::kSink && !(earlier.send == &send && earlier.use == Use::kSink);
    compare(earlier, access);
  };
  writes_.for_each_overlapping(space, range, meet);
  if (access.writes()) reads_.for_each_overlapping(space, range, meet);
  send.places.push_back((access.writes() ? writes_ : reads_).insert(RangeIndex<Access>::make(space, range, access)));
}

void Sends::check_invalidation(const Send& send, const engine::SendWqe& entry) {
  for (const Send& earlier : send.queue->outstanding) {
    if (earlier.info->operation == engine::Operation::kRead && earlier.ordinal >= send.queue->last_fenced &&
        earlier.rkey == entry.immediate) {
      return report_pair(rule::kMissingFence, earlier, send, "may overtake",
                         "it invalidates rkey {:#x}, which the READ may have yet to use, and lacks IBV_SEND_FENCE",
                         earlier.rkey);
    }
  }
}

// Nothing here shows whether the target takes the word for a flag, so this is only a note.
void Sends::check_relaxed_flag(const Send& send) {
  const auto is_relaxed_write = [](const Send* any) {
    return any != nullptr && any->info == &engine::kOpcodes[IBV_WR_RDMA_WRITE] && any->remote &&
           any->remote->has_relaxed_ordering;
  };
  const Send* earlier = send.queue->at(send.position - 1);
  if (!is_relaxed_write(&send) || !is_relaxed_write(earlier) || send.remote->range.size() > kWordBytes ||
      earlier->remote->range.size() <= kWordBytes || std::exchange(has_noted_relaxed_flag_, true))
    return;
  report_pair(rule::kRelaxedFlag, *earlier, send, "may be seen before",
              "it writes one word, as a flag would, and both go to memory with IBV_ACCESS_RELAXED_ORDERING\n  fix: {}",
              rule::kRelaxedFlag.fix);
}

void Sends::on_post(Send& send, const engine::SendWqe& entry) {
  Queue& queue = *send.queue;
  const engine::OpcodeInfo& info = *send.info;
  send.ordinal = ++queue.posts;
  send.news_before = news_of(queue);
  if (entry.has(IBV_SEND_FENCE)) queue.last_fenced = send.ordinal;
  bool is_alone = true;
  for (const Buffer& buffer : send.buffers)
    add(send, own_space_, info.fetches() ? Use::kSink : Use::kSource, buffer, is_alone);
  for (const Buffer& buffer : send.copied_to) add(send, own_space_, Use::kSink, buffer, is_alone);
  if (send.remote) {
    const Use use = info.carries_data()
                        ? Use::kRemoteWrite
                        : (info.operation == engine::Operation::kRead ? Use::kRemoteRead : Use::kAtomic);
    add(send, send.remote->space, use, send.remote->range, is_alone);
    check_relaxed_flag(send);
  }
  if (info.invalidates) check_invalidation(send, entry);
  // Bytes that an earlier request has yet to use must stay as they are.
  if (info.fetches() && is_alone) {
    for (const Buffer& buffer : send.buffers) {
      if (buffer.is_pinned) fill_with_junk(buffer);
    }
  }
  send.digest = digest_of(send.buffers);
}

void Sends::on_release(Send& send, std::optional<uint32_t> remote_digest) {
  send.is_held = false;
  check_buffers(send);
  if (send.info->fetches()) send.digest.reset();
  if (!send.remote || !send.remote->digest || remote_digest.value_or(*send.remote->digest) == *send.remote->digest)
    return;
  diag::note_subject(send.queue->qp.id);
  explain(Origin::posted_from(send.posted_from),
          reject(rule::kRemoteBufferChanged,
                 "its remote bytes at {:#x} were written after its post and before it was carried out, by their owner "
                 "or by another QP",
                 send.remote->range.begin),
          "{} races with its target", std::string_view{send.name()});
}

void Sends::on_fetched(Send& send) {
  if (send.is_watched) send.digest = digest_of(send.buffers);
}

// A program may never learn of an unsignalled SEND or WRITE but from its peer.
void Sends::on_polled(Send& send) {
  if ((send.is_signalled || send.info->fetches()) && send.queue->qp.state < IBV_QPS_SQE &&
      send.news_before == news_of(*send.queue))
    check_buffers(send);
}

void Sends::forget(Send& send) {
  for (const auto& place : send.places) (place->second.value.writes() ? writes_ : reads_).extract(place);
}

bool Sends::is_in_use(mem::Range range) const {
  bool is_found = false;
  for (const auto* index : {&reads_, &writes_})
    index->for_each_overlapping(own_space_, range, [&](const Access&) { is_found = true; });
  return is_found;
}

}  // namespace uroce::inspect
