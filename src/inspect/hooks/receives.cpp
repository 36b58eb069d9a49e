#include "inspect/hooks/receives.h"

#include "diag/explain.h"
#include "proto/network_header.h"

namespace uroce::inspect {
namespace {

// Never the end of a long buffer: UCX posts more than its datagrams can fill, and keeps other data there.
mem::Range start_of(const Buffer& buffer) {
  return buffer.within({buffer.begin, buffer.begin + std::clamp<uint64_t>(buffer.size() / 2, 256, 1024)});
}

void report_write(const Receives::Receive& receive) {
  explain(diag::Origin::posted_from(receive.posted_from),
          reject(rule::kReceiveBufferChanged, "its buffer at {:#x} was written while the receive was outstanding",
                 receive.junk.begin),
          "receive {} could hold the program's bytes or a message's", receive.wr_id);
}

// Of its junk, what lies past the first `placed` bytes of the message.
mem::Range junk_past(const Receives::Receive& receive, uint32_t placed) {
  const uint64_t covered = std::min<uint64_t>(placed - std::min(placed, receive.junk_offset), receive.junk.size());
  return {receive.junk.begin + covered, receive.junk.end};
}

}  // namespace

template <class Callback>
void Receives::for_each_claim(mem::Range range, Callback visit) {
  for (auto after = claims_.lower_bound(range.end);
       after != claims_.begin() && std::prev(after)->second.end > range.begin;) {
    --after;
    visit(mem::Range{after->first, after->second.end}, *after->second.receive);
  }
}

Receives::Place Receives::prepare(Queue& queue, Receive fresh,
                                  const std::function<bool(const Buffer&)>& may_hold_junk) {
  if (const auto same = queue.is_shared ? queue.outstanding.find(fresh.wr_id) : queue.outstanding.end();
      same != queue.outstanding.end()) {
    if (same->second.is_excused) {
      retire(same, UINT32_MAX);
    } else if (!std::exchange(queue.repeats_ids, true)) {
      forget_junk_of(queue);
    }
  }
  const auto place = queue.outstanding.emplace(fresh.wr_id, std::move(fresh));
  Receive& receive = place->second;
  uint32_t offset = 0;
  for (const Buffer& buffer : receive.buffers) {
    // Many programs give all their datagrams one place for the header, which they never read.
    const bool is_header = offset == 0 && buffer.size() == proto::kNetworkHeaderBytes;
    offset += buffer.size();
    if (is_header) continue;
    bool is_free = true;
    for_each_claim(buffer, [&](mem::Range claimed, Receive& other) {
      is_free = false;
      other.is_aliased = true;
      receive.overlap = fmt::format("its {} bytes at {:#x} overlap the {} at {:#x} of receive {}, which is outstanding",
                                    buffer.size(), buffer.begin, claimed.size(), claimed.begin, other.wr_id);
    });
    if (!is_free) continue;
    claims_[receive.claimed.emplace_back(buffer.begin)] = {buffer.end, &receive};
    if (receive.junk.empty() && !queue.repeats_ids && may_hold_junk(buffer))
      put_junk(receive, buffer, offset - buffer.size());
  }
  return place;
}

void Receives::confirm(const Receive& receive) {
  if (receive.overlap.empty()) return;
  explain(diag::Origin::posted_from(receive.posted_from),
          reject(rule::kReceivesOverlap, "{}", std::string_view{receive.overlap}),
          "one message may overwrite another in receive {}", receive.wr_id);
}

void Receives::put_junk(Receive& receive, const Buffer& buffer, uint32_t offset) {
  const mem::Range start = start_of(buffer);
  if (free_of_junk(start, start) != start) return;                            // That of a receive that was excused.
  receive.saved = std::make_unique_for_overwrite<std::byte[]>(start.size());  // NOLINT(modernize-avoid-c-arrays)
  if (!mem::try_copy(receive.saved.get(), buffer.data(), start.size()) || !fill_with_junk(start)) return;
  receive.junk = start;
  receive.junk_key = buffer.key;
  receive.junk_offset = offset;
  with_junk_[start.begin] = &receive;
}

// Where the program has written meanwhile, its bytes stay.
void Receives::take_junk(Receive& receive, uint32_t placed) {
  if (receive.junk.empty()) return;
  const auto restore = [&](mem::Range part) {
    return is_all_junk(part) &&
           mem::try_copy(pointer_to(part.begin), &receive.saved[part.begin - receive.junk.begin], part.size());
  };
  const mem::Range rest = junk_past(receive, placed);
  if (!rest.empty() && !restore(rest) && !is_unmapped({rest, 0, true})) {
    for (uint64_t word = rest.begin; word < rest.end; word += sizeof word)
      restore(rest.within({word, word + sizeof word}));
  }
  with_junk_.erase(std::exchange(receive.junk, {}).begin);
}

void Receives::retire(Place place, uint32_t placed) {
  Receive& receive = place->second;
  take_junk(receive, placed);
  release_claims(receive);
  receive.queue->outstanding.erase(place);
}

// Two threads that poll one CQ may come here out of turn, so only a wr_id of its own is sure to name the receive.
void Receives::complete(Place place, uint32_t placed, bool has_succeeded) {
  const Receive& receive = place->second;
  const auto next = std::next(place);
  const bool is_only_one = next == receive.queue->outstanding.end() || next->first != place->first;
  if (has_succeeded && is_only_one && !receive.is_aliased && !is_all_junk(junk_past(receive, placed)) &&
      digest_of(receive.buffers))
    report_write(receive);
  retire(place, placed);
}

void Receives::release_claims(Receive& receive) {
  for (const uint64_t address : std::exchange(receive.claimed, {})) claims_.erase(address);
}

// Those that other QPs were given still complete, and get their bytes back then.
void Receives::excuse(Queue& queue) {
  for (auto& [wr_id, receive] : queue.outstanding) {
    if (!queue.receives->is_claimed(receive.position)) continue;
    receive.is_excused = receive.is_aliased = true;
    release_claims(receive);
  }
}

void Receives::forget_region(uint32_t key) {
  for (auto next = with_junk_.begin(); next != with_junk_.end();) {
    Receive& receive = *next++->second;
    if (receive.junk_key == key && !receive.queue->receives->is_claimed(receive.position)) take_junk(receive, 0);
  }
}

// A receive that a message has been given may be filling, and keeps its junk until its completion.
void Receives::make_way(mem::Range range) {
  if (with_junk_.empty()) return;
  for_each_claim(range, [&](mem::Range /*claimed*/, Receive& receive) {
    receive.is_aliased = true;
    if (!receive.queue->receives->is_claimed(receive.position)) take_junk(receive, 0);
  });
}

// A message may come at any time, so the junk is only forgotten.
void Receives::forget_junk_of(const Queue& queue) {
  std::erase_if(with_junk_, [&](const auto& entry) {
    if (entry.second->queue != &queue) return false;
    entry.second->junk = {};
    return true;
  });
}

mem::Range Receives::free_of_junk(mem::Range range, mem::Range limits) const {
  const auto after = with_junk_.lower_bound(range.begin);
  return limits.within({after == with_junk_.begin() ? 0 : std::prev(after)->second->junk.end,
                        after == with_junk_.end() ? UINT64_MAX : after->first});
}

// The bytes are read first: a responder claims a receive before it writes there.
void Receives::check_next(const std::function<bool(const Queue&)>& can_receive) {
  if (with_junk_.empty()) return;
  const auto after = with_junk_.upper_bound(last_checked_);
  Receive& receive = *(after != with_junk_.end() ? after : with_junk_.begin())->second;
  last_checked_ = receive.junk.begin;
  const auto is_claimed = [&] { return receive.queue->receives->is_claimed(receive.position); };
  if (receive.is_aliased || is_claimed() || is_all_junk(receive.junk)) return;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (is_claimed()) return;
  receive.is_aliased = true;
  if (can_receive(*receive.queue) && digest_of(receive.buffers)) report_write(receive);
}

}  // namespace uroce::inspect
