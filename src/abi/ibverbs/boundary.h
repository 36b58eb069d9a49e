// Where refusals become errno. Verbs report failure in three ways, and only this folder knows them.
#pragma once

#include <infiniband/verbs.h>

#include "base/export.h"
#include "base/msan.h"
#include "inspect/fault/injector.h"
#include "verbs/cq.h"
#include "verbs/process.h"

namespace uroce::abi {

// Explains, sets errno and returns it, with the sign that the profile gives the rule.
[[gnu::cold]] int failed(const char* call, Status status) noexcept;
[[gnu::cold]] int failed_with(int error, const char* call, Status status) noexcept;
// The error that a fault gives this call, explained already, or 0.
[[gnu::cold]] int injected_error(const char* call) noexcept;
[[gnu::cold]] int failed_with_current_exception(const char* call) noexcept;

inline int error_number(const char* call, Status status) noexcept { return status.ok() ? 0 : failed(call, status); }

[[gnu::cold]] void note_subject(const ibv_qp* qp) noexcept;
[[gnu::cold]] void note_subject(const ibv_srq* srq) noexcept;

template <class Queue, class Request>
int result_of_post(const char* call, const Queue* queue, Status status, Request* const& refused,
                   Request** bad_wr) noexcept {
  if (status.ok()) [[likely]]
    return 0;
  note_result(bad_wr);
  if (bad_wr != nullptr) *bad_wr = refused;
  note_subject(queue);
  return failed(call, status);
}

// librdmacm's calls have met their faults on their way in.
constexpr bool is_failed_here(std::string_view call) {
  return call.starts_with("ibv_") || call.starts_with("efadv_") || call.starts_with("mlx5dv_");
}

// Each of these runs `work` under the control lock.

template <class Work>
int zero_or_errno(const char* call, Work work) noexcept {
  const verbs::ControlLock lock;
  const auto forget_subject = [](const char*) { diag::note_subject(std::nullopt); };
  const std::unique_ptr<const char, decltype(forget_subject)> afterwards{call, forget_subject};
  try {
    verbs::devices();  // The faults come with the settings.
    if (const int error = fault::hooks_enabled() && is_failed_here(call) ? injected_error(call) : 0) return error;
    work();
    return 0;
  } catch (const std::exception&) {
    return failed_with_current_exception(call);
  }
}

template <class Work>
int zero_or_minus_one(const char* call, Work work) noexcept {
  return zero_or_errno(call, work) == 0 ? 0 : -1;
}

template <class Work>
auto pointer_or_null(const char* call, Work work) noexcept {
  decltype(work()) result = nullptr;
  zero_or_errno(call, [&] { result = work(); });
  return result;
}

template <class T>
T& find(const typename T::Public* pointer) {
  return verbs::inventory().objects.find<T>(pointer);
}

// An imported PD has a context of its own.
verbs::Context& context_of(const ibv_pd* pd);

template <class T, class... Args>
auto* create(const char* call, ibv_context* context, Args&&... args) noexcept {
  return pointer_or_null(call,
                         [&] { return verbs::inventory().objects.create<T>(verbs::Context::find(context), args...); });
}

template <class T, class... Args>
auto* create_on_pd(const char* call, ibv_pd* pd, Args&&... args) noexcept {
  return pointer_or_null(call, [&] { return verbs::inventory().objects.create<T>(context_of(pd), pd, args...); });
}

template <class T>
int destroy(const char* call, const typename T::Public* pointer) noexcept {
  return zero_or_errno(call, [&] { verbs::inventory().objects.destroy<T>(pointer); });
}

inline void unimport(const char* call, const void* pointer) noexcept {
  zero_or_errno(call, [&] { verbs::inventory().objects.forget_alias(pointer); });
}

// Takes one event's record from the descriptor. Gives 0 if it sets errno. A thread may be cancelled in it.
uint64_t await_event(const char* call, int descriptor);

[[gnu::cold]] Status inherited() noexcept;
[[gnu::cold]] int unsupported(const char* call) noexcept;

// The program's header may be older or newer than ours.
template <class T>
void copy_out(void* to, size_t size, const T& value) {
  note_result(static_cast<std::byte*>(to), size);
  std::memset(to, 0, size);
  std::memcpy(to, &value, std::min(size, sizeof value));
}

ibv_qp_init_attr_ex extended_with(const ibv_qp_init_attr& attr, ibv_pd* pd);
verbs::Cq& create_cq(verbs::Context& context, const ibv_cq_init_attr_ex& attr,
                     std::optional<uint16_t> entry_bytes = {});
verbs::Device& find_device(const ibv_device* device);

verbs_context operations();
// Each file fills in its part of the tables that verbs.h calls through.
void add_device_operations(verbs_context& table);
void add_domain_operations(verbs_context& table);
void add_memory_operations(verbs_context& table);
void add_cq_operations(verbs_context& table);
void add_srq_operations(verbs_context& table);
void add_qp_operations(verbs_context& table);
void add_unsupported_operations(verbs_context& table);

}  // namespace uroce::abi
