// Why a QP failed. Whoever fails it leaves the reason in its segment, so that both ends can be told.
#pragma once

#include "engine/process.h"

namespace uroce::engine {

// Takes the reason that this thread last noted. Only the first since the QP's reset is kept.
[[gnu::cold]] void record_failure(const Process& process, const QpContext& qp, Status cause, bool explained) noexcept;
// By the owner, when the program is about to learn of it. Says nothing a second time.
[[gnu::cold]] void explain_failure(SharedMemory& shared, uint16_t index, std::string_view symptom) noexcept;
// "rule: reason", or empty.
std::string last_failure(const SharedMemory& shared, uint16_t index);

}  // namespace uroce::engine
