// The data path's slow side, which it takes under --strict, in a sweep, or once there is a fault.
#pragma once

#include "verbs/qp.h"

namespace uroce::abi {

// Each gives the error that the call is to fail with, explained already, or 0.

[[gnu::cold]] int objection_to(const char* call, const void* object, std::string_view name,
                               ibv_context* working_on) noexcept;
[[gnu::cold]] int objection_to_handles(const ibv_qp* qp, const ibv_send_wr* wr) noexcept;

template <class Request>
int refused_whole(int error, Request* first, Request** bad_wr) {
  if (bad_wr != nullptr) *bad_wr = first;
  return error;
}

struct ReceiveCall {
  const char* call;
  const void* queue;
  std::string_view name;
  ibv_context* context;
  const void* posted_from;
};
// `post` moves `wr` on to the request that is refused.
[[gnu::cold]] int receive_watched(const ReceiveCall& receiving, const std::function<Status()>& post, ibv_recv_wr*& wr,
                                  ibv_recv_wr** bad_wr) noexcept;
[[gnu::cold]] void note_completions(verbs::Cq& cq, std::span<ibv_wc> completions) noexcept;

}  // namespace uroce::abi
