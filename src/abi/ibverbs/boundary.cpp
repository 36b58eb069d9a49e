#include "abi/ibverbs/boundary.h"

#include <cstring>

#include "base/error_names.h"
#include "diag/host_limits.h"
#include "verbs/domains.h"

namespace uroce::abi {

int failed_with(int error, const char* call, Status status) noexcept {
  const char* name = errno_name(std::abs(error));
  explain(status, "{} returned {}{}", call, error < 0 ? "-" : "", name != nullptr ? name : "an error");
  errno = std::abs(error);
  return error;
}

int failed(const char* call, Status status) noexcept {
  return failed_with(verbs::error_of(*status.broken), call, status);
}

int failed_with_current_exception(const char* call) noexcept {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return failed(call, {&refusal.rule()});
  } catch (const std::system_error& error) {
    return failed_with(error.code().value(), call, reject_for_host(error));
  } catch (const std::exception& error) {
    return failed(call, reject_for_host(error));
  }
}

void note_subject(const ibv_qp* qp) noexcept {
  diag::note_subject(qp_id(static_cast<verbs::Device*>(qp->context->device)->index(), QueueNumber{qp->qp_num}));
}

void note_subject(const ibv_srq* srq) noexcept {
  diag::note_subject(static_cast<verbs::Device*>(srq->context->device)->index());
}

verbs::Context& context_of(const ibv_pd* pd) {
  find<verbs::Pd>(pd);
  return verbs::Context::find(pd->context);
}

verbs_context operations() {
  verbs_context table{};
  for (auto* add : {add_device_operations, add_domain_operations, add_memory_operations, add_cq_operations,
                    add_srq_operations, add_qp_operations, add_unsupported_operations}) {
    add(table);
  }
  return table;
}

Status inherited() noexcept {
  return reject(rule::kInheritedObject, "the queue was created before this process was forked");
}

int unsupported(const char* call) noexcept {
  return failed(call, reject(rule::kUnsupported, "uroce does not offer it under any profile"));
}

}  // namespace uroce::abi
