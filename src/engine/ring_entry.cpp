#include "engine/ring_entry.h"

#include "engine/responder.h"

namespace uroce::engine {

Status refuse_entry(const Process& process, const RingFields& fields) noexcept {
  const Status cause = memory_gone(fields.key, fields.address);
  QpView qp{};
  if (qp.read(process, fields.qp) != shm::Reading::kSound) return cause;
  if (fields.kind == RingEntry::kWrite || fields.kind == RingEntry::kRead) {
    if (qp.is_reliable()) fail_for_request(process, qp, Syndrome::kAccessError, cause, false);
  } else {
    record_failure(process, qp, cause, false);
    if (!outlives_bad_requests(qp.type)) fail_qp(process, qp);
  }
  return cause;
}

}  // namespace uroce::engine
