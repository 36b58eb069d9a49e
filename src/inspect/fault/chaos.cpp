#include "inspect/fault/chaos.h"

#include "diag/report_memory.h"

namespace uroce::chaos {

uint64_t Choice::below(uint64_t limit) {
  state_ = Checksum{state_}.add(state_ >> 29).add(limit).wide();
  return (state_ >> 24) % limit;
}

std::chrono::microseconds Choice::delay(std::chrono::microseconds usual) {
  const uint64_t luck = below(100);
  const uint64_t times = luck == 0 ? 25 : (luck < 10 ? 5 : 1);
  return std::chrono::microseconds{1 + below(times * usual.count())};
}

void note_formatted(Freedom freedom, QpId qp, fmt::string_view what, fmt::format_args args) noexcept {
  diag::ReportMemory* report = diag::report_memory();
  if (report == nullptr) return;
  std::array<char, 128> text;
  const std::string_view told{text.data(), fmt::vformat_to_n(text.data(), text.size(), what, args).out};
  diag::FreedomTaken taken{Clock::now(), getpid(), {}};
  taken.what.assign(told);
  report->freedoms.at(static_cast<size_t>(freedom)).add(taken);
  diag::mark(qp, diag::kFreedomNames.at(static_cast<size_t>(freedom)), told);
}

void pause(Duration time) noexcept {
  const int saved_errno = errno;
  const timespec nap{0, time.count()};
  syscall(SYS_nanosleep, &nap, nullptr);
  errno = saved_errno;
}

}  // namespace uroce::chaos
