#include "diag/call_site.h"

#include <fmt/format.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "base/checksum.h"
#include "base/memory_checkers.h"
#include "base/system.h"
#include "base/threads.h"

extern "C" const char __ehdr_start, __etext;  // NOLINT(bugprone-reserved-identifier): the linker's.

namespace uroce::diag {
namespace {

constinit thread_local bool own_thread = false;
constinit std::atomic<size_t> depth_kept = CallSite::kShallow;
constinit std::atomic<bool> threads_kept = false;

// No lock, so a fork cannot leave it locked. A place in it is told from a return address by its address.
constinit std::array<std::atomic<const CallSite*>, 1 << 15> kept_sites{};

// librdmacm, the vendors' libraries, and the inline functions of the public headers: by their file, or else by their
// name.
bool is_wrapper(const Frame& frame) {
  for (const char* library : {"/librdmacm.so.1", "/libefa.so.1", "/libmlx5.so.1"}) {
    if (frame.object.ends_with(library)) return true;
  }
  if (!frame.file.empty())
    return frame.file.ends_with("infiniband/verbs.h") || frame.file.ends_with("rdma/rdma_verbs.h");
  std::string_view function = frame.function;
  function.remove_prefix(std::min(function.find_first_not_of('_'), function.size()));
  return function.starts_with("ibv_") || function.starts_with("rdma_post_") || function.starts_with("rdma_reg_");
}

// `pick` gives what to store of each frame, or 0. Its last argument is the frame's stack pointer.
template <class Pick>
void unwind_into(std::span<uintptr_t> room, Pick pick) {
  std::pair state{room, pick};
  const auto on_frame = [](_Unwind_Context* context, void* data) {
    auto& [left, choose] = *static_cast<decltype(state)*>(data);
    int was_interrupted = 0;
    const uintptr_t address = _Unwind_GetIPInfo(context, &was_interrupted);
    left.front() = choose(address, was_interrupted != 0, _Unwind_GetCFA(context));
    if (left.front() != 0) left = left.subspan(1);
    return left.empty() ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(on_frame, &state);
}

// Unwinding costs more than all else that --strict does for a request. A loop calls from the same few stacks, which are
// known again by their depth, and by the return addresses that are still where they were.
struct RecentSite {
  std::pair<uintptr_t, uintptr_t> position;  // Our own frame, and our caller.
  std::array<uintptr_t, CallSite::kShallow> stack_pointers{};
  std::array<uintptr_t, CallSite::kShallow> return_addresses{};
  const void* kept = nullptr;

  bool is_on_stack() const {
    for (size_t index = 0; index < stack_pointers.size() && return_addresses[index] != 0; ++index) {
      if (reinterpret_cast<const uintptr_t*>(pointer_to(stack_pointers[index]))[-1] != return_addresses[index])
        return false;
    }
    return true;
  }
};

// Only x86 has them at a fixed place, and a memory checker may object to the look.
bool can_read_return_addresses() {
#if defined(__x86_64__) && !defined(UROCE_SANITIZE_address)
  return !checkers::is_any_present();
#else
  return false;
#endif
}

}  // namespace

bool is_own_code(uintptr_t address) noexcept {
  return address >= address_of(&__ehdr_start) && address < address_of(&__etext);
}

void mark_own_thread() noexcept { own_thread = true; }
void keep_whole_stacks() noexcept { depth_kept = CallSite::kDeep; }
void keep_threads() noexcept { threads_kept = true; }

CallSite CallSite::here(size_t depth, std::span<uintptr_t> stack_pointers) noexcept {
  CallSite site;
  if (own_thread) return site;
  unwind_into(std::span{site.frames_}.first(depth), [&](uintptr_t address, bool, uintptr_t stack_pointer) -> uintptr_t {
    if (is_own_code(address)) return 0;
    if (!stack_pointers.empty()) std::exchange(stack_pointers, stack_pointers.subspan(1)).front() = stack_pointer;
    return address;
  });
  site.thread_ = threads_kept ? this_thread_id() : 0;
  return site;
}

CallSite CallSite::interrupted() noexcept {
  CallSite site;
  unwind_into(site.frames_, [in_handler = true](uintptr_t address, bool was_interrupted, uintptr_t) mutable {
    in_handler = in_handler && !was_interrupted;
    return in_handler ? 0 : address + (was_interrupted ? 1 : 0);  // As if it were to return past that instruction.
  });
  return site;
}

[[gnu::noinline]] const void* CallSite::keep_current(const void* otherwise) noexcept {
  static constinit thread_local std::array<RecentSite, 8> recent{};
  static constinit thread_local size_t next = 0;
  if (!can_read_return_addresses() || depth_kept != kShallow || threads_kept)
    return intern(here(depth_kept), otherwise);
  const std::pair position{address_of(__builtin_frame_address(0)), address_of(__builtin_return_address(0))};
  for (const RecentSite& site : recent) {
    if (site.position == position && site.is_on_stack()) return site.kept;
  }
  RecentSite fresh{position};
  const CallSite site = here(kShallow, fresh.stack_pointers);
  std::ranges::copy(site.addresses(), fresh.return_addresses.begin());
  fresh.kept = intern(site, nullptr);
  if (fresh.kept == nullptr) return otherwise;
  return (recent[next++ % recent.size()] = fresh).kept;
}

const void* CallSite::intern(const CallSite& site, const void* otherwise) noexcept {
  constexpr size_t kMostProbes = 32;
  const size_t first = Checksum{site.whole_digest()}.add(site.thread_).narrow();
  for (size_t probe = 0; probe < kMostProbes; ++probe) {
    std::atomic<const CallSite*>& place = kept_sites[(first + probe) % kept_sites.size()];
    if (const CallSite* none = nullptr; place == none) {
      std::unique_ptr<const CallSite> copy{new (std::nothrow) CallSite{site}};
      if (!copy) break;
      if (place.compare_exchange_strong(none, copy.get())) static_cast<void>(copy.release());
    }
    if (*place.load() == site) return &place;
  }
  return otherwise;
}

CallSite CallSite::of(const void* kept) noexcept {
  const bool is_stack = address_of(kept) - address_of(kept_sites.data()) < sizeof kept_sites;
  CallSite then;
  then.frames_[0] = address_of(kept);
  if (is_stack) return *static_cast<const std::atomic<const CallSite*>*>(kept)->load();
  const CallSite now = here();
  return now.frames_[0] == then.frames_[0] ? now : then;
}

uint64_t CallSite::whole_digest() const { return Checksum{}.add_all(frames_).wide(); }

std::span<const uintptr_t> CallSite::addresses() const { return {frames_.begin(), std::ranges::find(frames_, 0U)}; }

std::vector<Frame> CallSite::frames(Detail detail, size_t enough) const {
  std::vector<Frame> frames;
  for (const uintptr_t address : addresses()) {
    if (frames.size() >= enough) break;
    for (Frame& frame : frames_at(address, detail)) {
      if (!frames.empty() || !is_wrapper(frame)) frames.push_back(std::move(frame));
    }
  }
  return frames;
}

CallSite::Name CallSite::name(Detail detail) const {
  const std::vector<Frame> first = frames(detail, 1);
  return first.empty() ? Name{} : Name{first[0].place, first[0].description(first[0].symbol)};
}

std::string CallSite::backtrace(std::string_view indent) const {
  std::string text;
  size_t number = 0;
  for (const Frame& frame : frames()) {
    text += fmt::format("{}#{} {:.384}\n", indent, number++, frame.description(frame.function));
    if (frame.function == "main") break;
  }
  return text;
}

}  // namespace uroce::diag
