// The outstanding receives of a process. Under --strict it finds those that overlap, and those whose buffer the program
// uses too soon. Needs the audit's lock.
#pragma once

#include <map>
#include <vector>

#include "engine/receive_queue.h"
#include "inspect/hooks/buffers.h"

namespace uroce::inspect {

class Receives {
 public:
  struct Queue;
  struct Receive {
    Queue* queue;
    uint64_t wr_id;
    uint32_t position;
    const void* posted_from;
    std::vector<Buffer> buffers{};
    std::vector<uint64_t> claimed{};  // Keys of claims_.
    std::string overlap{};            // What is to be said, once the post has succeeded.

    // The start of one buffer holds junk until a message comes. What the message leaves alone gets its bytes back.
    mem::Range junk{};
    uint32_t junk_key = 0;
    uint32_t junk_offset = 0;              // In the message.
    std::unique_ptr<std::byte[]> saved{};  // NOLINT(modernize-avoid-c-arrays)
    bool is_aliased = false;               // Something else may rightly be writing there.
    bool is_excused = false;               // It may have gone with a QP of its SRQ.
  };
  using Place = std::multimap<uint64_t, Receive>::iterator;
  struct Queue {
    PdId pd;
    const engine::ReceiveQueue* receives;
    bool is_shared;
    std::multimap<uint64_t, Receive> outstanding{};  // By wr_id.
    bool repeats_ids = false;                        // An SRQ's completions then do not tell which receive they are of.
  };

  // Before the post, since a message may come at once. `may_hold_junk` is asked about a buffer that no other receive
  // has.
  Place prepare(Queue& queue, Receive receive, const std::function<bool(const Buffer&)>& may_hold_junk);
  static void confirm(const Receive& receive);
  // It was refused, or has gone with no completion.
  void discard(Place place) { retire(place, 0); }
  // `placed` bytes of a message are in its buffers.
  void complete(Place place, uint32_t placed, bool has_succeeded);

  // A QP of this SRQ has gone, with any receives that it had been given.
  void excuse(Queue& queue);
  // Nothing can be placed there any more.
  void forget_region(uint32_t key);

  // Gives their bytes back to the receives in that range, which a request is about to use.
  void make_way(mem::Range range);
  // The widest range around that one, within `limits`, that holds no junk.
  mem::Range free_of_junk(mem::Range range, mem::Range limits) const;
  // Looks at one receive, in turn.
  void check_next(const std::function<bool(const Queue&)>& can_receive);

 private:
  struct Claim {
    uint64_t end;
    Receive* receive;
  };

  template <class Callback>
  void for_each_claim(mem::Range range, Callback visit);
  void put_junk(Receive& receive, const Buffer& buffer, uint32_t offset);
  void take_junk(Receive& receive, uint32_t placed);
  void release_claims(Receive& receive);
  void forget_junk_of(const Queue& queue);
  void retire(Place place, uint32_t placed);

  std::map<uint64_t, Claim> claims_;  // By address. No two overlap.
  std::map<uint64_t, Receive*> with_junk_;
  uint64_t last_checked_ = 0;
};

}  // namespace uroce::inspect
