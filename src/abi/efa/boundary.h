// What the functions of libefa have in common.
#pragma once

#include "abi/efa/calls.h"
#include "abi/ibverbs/boundary.h"

namespace uroce::abi::efa {

// Programs try libefa on every device, so for another NIC EOPNOTSUPP is an answer and is not explained.
template <class Work>
int zero_or_errno_on_efa(const char* call, ibv_context* context, Work work) noexcept {
  bool is_efa = false;
  const int error = zero_or_errno("libefa", [&] { is_efa = verbs::Context::find(context).device().is_efa(); });
  if (error != 0) return error;
  if (!is_efa) return errno = EOPNOTSUPP;  // An answer.
  return zero_or_errno(call, [&] { work(verbs::Context::find(context)); });
}

template <class Work>
auto pointer_or_null_on_efa(const char* call, ibv_context* context, Work work) noexcept {
  std::invoke_result_t<Work, verbs::Context&> result = nullptr;
  zero_or_errno_on_efa(call, context, [&](verbs::Context& open) { result = work(open); });
  return result;
}

// `least` is the size of the structure in the first version that had the call.
inline void check_inlen(uint32_t inlen, size_t least) {
  if (inlen < least)
    refuse(rule::kBadArgument, "inlen is {}, and the structure has at least {} bytes\n  fix: pass its sizeof", inlen,
           least);
}

// The program's header may be older or newer than ours.
template <class Attr>
Attr copy_in(const Attr* from, uint32_t inlen, size_t least) {
  check_inlen(inlen, least);
  Attr attr{};
  std::memcpy(&attr, from, std::min<size_t>(inlen, sizeof attr));
  verbs::check_flags(attr.comp_mask, 0, "comp_mask");
  const auto tail =
      std::span{reinterpret_cast<const uint8_t*>(from), inlen}.subspan(std::min<size_t>(inlen, sizeof attr));
  if (std::ranges::any_of(tail, std::identity{})) {
    refuse(rule::kBadArgument,
           "inlen is {}, and the bytes past the {} that libefa knows are not 0\n  fix: zero the whole structure first",
           inlen, sizeof attr);
  }
  return attr;
}

}  // namespace uroce::abi::efa
