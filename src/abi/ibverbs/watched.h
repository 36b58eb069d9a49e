// The data path's slow side, which it takes under --strict, --chaos, --trace, --backtrace or a memory checker, in a
// sweep, or once there is a fault.
#pragma once

#include "abi/ibverbs/boundary.h"
#include "verbs/qp.h"

namespace uroce::abi {

inline inspect::Audit* running_audit() {
  verbs::Runtime* runtime = verbs::current_runtime();
  return runtime != nullptr ? runtime->audit() : nullptr;
}

// Each gives the error that the call is to fail with, explained already, or 0.

[[gnu::cold]] int objection_to(const char* call, const void* object, ibv_context* working_on) noexcept;
[[gnu::cold]] int objection_to_requests(const ibv_qp* qp, const ibv_send_wr* wr) noexcept;

template <class Request>
int refused_whole(int error, Request* first, Request** bad_wr) {
  note_result(bad_wr);
  if (bad_wr != nullptr) *bad_wr = first;
  return error;
}

// `post` posts to the queue, explains a refusal, and moves `wr` on to the request that is refused.
[[gnu::cold]] int receive_watched(ibv_qp* qp, const void* posted_from, const std::function<int()>& post,
                                  ibv_recv_wr*& wr, ibv_recv_wr** bad_wr) noexcept;
[[gnu::cold]] int receive_watched(ibv_srq* srq, const void* posted_from, const std::function<int()>& post,
                                  ibv_recv_wr*& wr, ibv_recv_wr** bad_wr) noexcept;
// The same for a ring's receives, which no call has posted that a fault could fail.
[[gnu::cold]] int note_receives(verbs::Qp& qp, const void* posted_from, const std::function<int()>& post,
                                ibv_recv_wr*& wr) noexcept;
[[gnu::cold]] int note_receives(verbs::Srq& srq, const void* posted_from, const std::function<int()>& post,
                                ibv_recv_wr*& wr) noexcept;
[[gnu::cold]] void note_completions(verbs::Cq& cq, std::span<ibv_wc> completions) noexcept;

// Posts a receive that the program wrote in a ring, by `post_chain`.
template <class Queue, class Post>
Status post_from_ring(Queue& queue, ibv_recv_wr& receive, Post post_chain) {
  ibv_recv_wr* wr = &receive;
  Status status;
  const auto post = [&] { return (status = post_chain(wr)).ok() ? 0 : 1; };
  fault::hooks_enabled() ? note_receives(queue, nullptr, post, wr) : post();
  return status;
}

// The header's inline functions find their way through an object's context. A destroyed queue is given this one, whose
// calls explain that, so a live queue's calls need no check.
ibv_context* context_of_the_destroyed();

template <class T>
int destroy_queue(const char* call, typename T::Public* queue) noexcept {
  return zero_or_errno(call, [&] {
    verbs::inventory().objects.destroy<T>(queue);
    queue->context = context_of_the_destroyed();  // The quarantine keeps its memory.
  });
}

}  // namespace uroce::abi
