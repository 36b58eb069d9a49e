// librdmacm reports failure as -1 and errno. As in rdma-core, its queues are made through the public verbs.
//
// A thread may be cancelled while it waits for an event, and the system's unwinder cannot run our destructors or
// handlers. So there are none in the frames above complete() and uroce_rdma_get_cm_event().
#pragma once

#include "abi/ibverbs/boundary.h"
#include "abi/rdmacm/calls.h"
#include "cm/manager.h"

namespace uroce::rdmacm {

inline cm::Manager& manager() { return cm::Manager::instance(abi::operations()); }

// Runs `work` on the id under the control lock.
template <class Work>
int on_id(const char* call, const rdma_cm_id* id, Work work) noexcept {
  return abi::zero_or_minus_one(call, [&] { work(manager().find(id)); });
}

// For a verb that returns its error.
inline int checked_verb(int error) {
  if (error == 0) return 0;
  errno = error;
  return -1;
}

// After a call that has started something: a synchronous id waits for the event. `started` is that call's result.
int complete(rdma_cm_id* id, int started);
// Acknowledges the event that a synchronous id holds.
void drop_held_event(rdma_cm_id* id);

// Takes the id's QP, if it has one, to RTS. With no `depths`, those of the connection hold.
int ready_qp(const char* call, rdma_cm_id* id, const rdma_conn_param* depths) noexcept;
int stop_qp(rdma_cm_id* id) noexcept;

}  // namespace uroce::rdmacm
