// --trace: records each request as the program sees it, from its post to the poll of its completion.
#pragma once

#include "engine/engine.h"
#include "engine/send_queue.h"

namespace uroce::inspect {

// Each does nothing unless there is a trace.

// Needs the QP's shard lock.
void trace_send(engine::QpContext& qp, const engine::SendWqe& entry) noexcept;
// `qp` is none for an SRQ.
void trace_receive(QpId qp, const engine::ReceiveQueue* queue, const ibv_recv_wr& wr) noexcept;
// One call at a time.
void trace_completion(engine::Engine& engine, uint8_t device, const ibv_wc& wc) noexcept;
void trace_state(const engine::QpContext& qp, ibv_qp_state state) noexcept;
void trace_emptied_queues(engine::QpContext& qp) noexcept;

}  // namespace uroce::inspect
