// librdmacm.so.1.
#include <poll.h>
#include <sys/select.h>

#include <type_traits>

#include "abi/rdmacm/calls.h"
#include "base/export.h"
#include "base/msan.h"

namespace {

template <class Result>
Result failure() {
  if constexpr (std::is_same_v<Result, int>) return -1;
  return Result();
}

// An argument of one of these types is the place for a result.
template <class... Args>
void note_results(Args... args) {
  const auto note = []<class Arg>(Arg arg) {
    using Pointee = std::remove_pointer_t<Arg>;
    if constexpr (std::is_pointer_v<Pointee> || std::is_same_v<Arg, int*> || std::is_same_v<Arg, ibv_qp_attr*> ||
                  std::is_same_v<Arg, ibv_ece*>)
      uroce::note_result(arg);
  };
  (note(args), ...);
  static_cast<void>(note);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_CALL(result, name, parameters, arguments)                          \
  UROCE_EXPORT_UNDECLARED(result, name, parameters) {                            \
    note_results arguments;                                                      \
    return uroce_fails_call(#name) ? failure<result>() : uroce_##name arguments; \
  }
// NOLINTEND(bugprone-macro-parentheses)
#include "abi/rdmacm/calls.def"

// With no rsocket to be had, every descriptor is an ordinary one.
UROCE_EXPORT int rpoll(pollfd* fds, nfds_t count, int timeout) { return poll(fds, count, timeout); }
UROCE_EXPORT int rselect(int count, fd_set* reading, fd_set* writing, fd_set* failing, timeval* timeout) {
  return select(count, reading, writing, failing, timeout);
}

// They look at no argument, and -1 is the same in each of their result types.
#define UROCE_RSOCKET(name) \
  UROCE_EXPORT long name() { return uroce_refuse_rsocket(#name); }
#include "rsockets.inc"
