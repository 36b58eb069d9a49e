// What an EFA checks before the engine's responder sees a request, and how it words the outcome.
#pragma once

#include "engine/responder.h"
#include "transport/srd/address_book.h"
#include "transport/srd/answer.h"

namespace uroce::srd {

struct Origin {
  uint32_t qkey;
  AddressBook::Peer peer;  // As the target's process knows it.
  bool writes_unsolicited;
  QpBlock runner;  // The process that runs the responder, and its wire shard.
};

// During an epoch. Brings `qp` up to date. Empty if the request gets as far as that QP.
std::optional<Answer> check_arrival(const engine::Process& process, engine::QpView& qp, Endpoint port, QueueNumber qpn,
                                    ibv_qp_type type) noexcept;

// After that. The request's length and offset leave out the spare bytes of UD. With a `waiter`, the copy may be left in
// a ring.
Answer respond(engine::Initiator& initiator, const engine::QpView& qp, const Origin& origin, engine::Request request,
               mem::LocalBytes& data, engine::RingWaiter* waiter) noexcept;

}  // namespace uroce::srd
