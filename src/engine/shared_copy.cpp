#include "engine/shared_copy.h"

namespace uroce::engine {

using shm::SharedCopy;

bool CopySharer::offer(Process& target, SharedCopy& copy, mem::Direction direction, uint64_t address,
                       mem::Piece piece) {
  offered_at_ = Clock::now();
  // A helper that was stopped may yet read the last offer's source.
  if (offered_at_ < next_offer_at_ || SharedCopy::is_helper(copy.stage)) return false;
  const bool to_target = direction == mem::Direction::kToOwner;
  const uint64_t canary = to_target ? target.own_side().canary : target.identity().canary;
  copy.source = {iovec{pointer_to(canary), 1}, iovec{to_target ? piece.data : pointer_to(address), piece.size}};
  copy.job.write(
      {to_target ? address : address_of(piece.data), static_cast<uint32_t>(piece.size), to_target ? 1U : 0U});
  copy.stage = SharedCopy::kOffered;
  return true;
}

bool CopySharer::wait_for_helper(const Process& target, SharedCopy& copy) const {
  for (Backoff backoff;; backoff.pause()) {
    int32_t stage = copy.stage;
    if (stage == SharedCopy::kOffered && copy.stage.compare_exchange_strong(stage, SharedCopy::kNotMade)) return false;
    if (!SharedCopy::is_helper(stage)) return stage == SharedCopy::kMade;
    if (!backoff.has_spun() || Clock::now() - offered_at_ < std::chrono::microseconds{200}) continue;
    if (!target.alive()) return false;
    if (!is_off_cpu(stage)) continue;
    for (iovec& vector : copy.source) std::atomic_ref{vector.iov_len} = 0;
    if (is_off_cpu(stage)) return false;  // Else it may have begun its copy before that.
  }
}

bool CopySharer::finish(Process& target, SharedCopy& copy) {
  constexpr uint32_t kMissesWhileItWakes = 8;
  constexpr std::chrono::microseconds kFirstPause{100};
  constexpr std::chrono::milliseconds kLongestPause{20};
  const Instant own_part_made = Clock::now();
  const bool made = wait_for_helper(target, copy);
  copy.job.clear();
  const Instant now = Clock::now();
  misses_ = made ? 0 : std::min(misses_ + 1, 2 * kMissesWhileItWakes);
  if (misses_ > kMissesWhileItWakes) next_offer_at_ = now + kFirstPause * (1 << (misses_ - kMissesWhileItWakes));
  // It lost its core half way.
  if (now - own_part_made > 4 * (own_part_made - offered_at_) + 5 * kFirstPause) next_offer_at_ = now + kLongestPause;
  return made;
}

void help_with(SharedCopy& copy, mem::KernelCopy& initiator) noexcept {
  int32_t offered = SharedCopy::kOffered;
  if (!copy.stage.compare_exchange_strong(offered, this_thread_id())) return;
  SharedCopy::Job job{};
  const bool made =
      copy.job.read(job) == shm::Reading::kSound &&
      initiator.copy_unless_called_off(job.to_target != 0 ? mem::Direction::kFromOwner : mem::Direction::kToOwner,
                                       job.destination, job.length, copy.source);
  copy.stage = made ? SharedCopy::kMade : SharedCopy::kNotMade;
}

}  // namespace uroce::engine
