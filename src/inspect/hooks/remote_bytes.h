// Finds the bytes that a one-sided request names, as far as this process can see them.
#pragma once

#include "engine/engine.h"
#include "inspect/hooks/sends.h"

namespace uroce::inspect {

// Needs the QP's shard lock, and not the audit's: it may finish earlier requests. Empty for a request that names no
// remote bytes, or that will be refused.
std::optional<RemoteBytes> remote_bytes_of(engine::Engine& engine, engine::Shard shard, const engine::QpContext& qp,
                                           const engine::SendWqe& entry);

}  // namespace uroce::inspect
