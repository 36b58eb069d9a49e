#include "engine/grace.h"

#include "diag/explain.h"
#include "engine/retry.h"

namespace uroce::engine {

Grace::Grace(const Process& self, Peers& peers, RingReaders& rings, Scope scope)
    : peers_(&peers), rings_(&rings), scope_(scope) {
  fence_if_weakly_ordered();  // The revocation comes before our look at the readers.
  for_each_reader(self, [&](const shm::ReaderEpoch& epoch, uint64_t word) {
    if (is_concerned({&epoch, word})) readers_.push_back({&epoch, word});
  });
}

bool Grace::is_concerned(const Reader& reader) const {
  return scope_.covers(reader.epoch->qp, reader.epoch->key, reader.epoch->xrc_srq) && reader.epoch->word == reader.word;
}

bool Grace::has_ended(std::string_view what_waits) noexcept {
  constexpr std::chrono::microseconds kBetweenLooksForDeaths{200};
  std::erase_if(readers_, [&](const Reader& reader) { return !is_concerned(reader); });
  const ProcessId holder = readers_.empty() ? rings_->drain(scope_) : process_of(readers_.front().word);
  if (holder == ProcessId::kNone) return true;

  const Instant now = Clock::now();
  if (!began_) began_ = now, next_look_for_deaths_ = now + kBetweenLooksForDeaths;
  if (now < next_look_for_deaths_) return false;
  next_look_for_deaths_ = now + kBetweenLooksForDeaths;
  std::erase_if(readers_, [&](const Reader& reader) { return peers_->has_died(process_of(reader.word)); });
  if (now - *began_ >= kLongWait && !std::exchange(complained_, true)) complain(holder, what_waits);
  return false;
}

void Grace::complain(ProcessId holder, std::string_view what_waits) const {
  const Process* process = peers_->find(holder);
  warn(reject(rule::kPeerHoldsUp, "process {} has been in the middle of a request there for {} s",
              process != nullptr ? process->identity().pid : 0, kLongWait.count()),
       "{} is waiting", what_waits);
}

}  // namespace uroce::engine
