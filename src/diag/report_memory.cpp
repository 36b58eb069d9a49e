#include "diag/report_memory.h"

#include <fmt/format.h>
#include <sys/shm.h>

#include "base/words.h"

namespace uroce::diag {
namespace {

constinit ReportMemory* joined = nullptr;

uint64_t own_layout() {
  uint64_t digest = sizeof(ReportMemory);
  for (const Rule* rule : rule::kCatalogue) digest = digest * 31 + std::hash<std::string_view>{}(rule->id);
  return digest;
}

AttachedReportMemory attach(int segment) {
  void* memory = shmat(segment, nullptr, 0);
  checked(reinterpret_cast<intptr_t>(memory), "attaching the report's shared memory");
  madvise(memory, sizeof(ReportMemory), MADV_DONTDUMP);
  return AttachedReportMemory{static_cast<ReportMemory*>(memory)};
}

}  // namespace

Counters* ReportMemory::take_counters() {
  if (counters_taken >= counters.size()) return nullptr;
  const uint32_t index = counters_taken++;
  return index < counters.size() ? &counters[index] : nullptr;
}

void DetachReportMemory::operator()(ReportMemory* memory) const { shmdt(memory); }

std::pair<AttachedReportMemory, std::string> make_report_memory() {
  const int segment = checked(shmget(IPC_PRIVATE, sizeof(ReportMemory), IPC_CREAT | SHM_NORESERVE | 0600),
                              "a report needs System V shared memory (see kernel.shmmax and kernel.shmmni)");
  const auto remove = [](const int* made) { shmctl(*made, IPC_RMID, nullptr); };
  const std::unique_ptr<const int, decltype(remove)> once_attached{&segment, remove};
  AttachedReportMemory memory = attach(segment);
  memory->layout = own_layout();
  memory->token = random_bits();
  std::string name = fmt::format("{}.{}.{}", segment, geteuid(), memory->token);
  return {std::move(memory), std::move(name)};
}

AttachedReportMemory attach_report_memory(const std::string& name) {
  Words parts = split_at('.', name);
  parts.resize(3);
  const auto segment = parse_unsigned(parts[0]);
  shmid_ds status{};
  if (!segment || shmctl(static_cast<int>(*segment), IPC_STAT, &status) != 0) {
    if (segment && errno == EACCES) checked(-1, "the report's shared memory is another user's");
    return nullptr;
  }
  // Under sudo, we are not the launcher's user.
  if ((status.shm_perm.cuid != geteuid() && status.shm_perm.cuid != parse_unsigned(parts[1])) ||
      status.shm_segsz < 2 * sizeof(uint64_t))
    return nullptr;
  AttachedReportMemory memory = attach(static_cast<int>(*segment));
  if (memory->token != parse_unsigned(parts[2])) return nullptr;
  if (status.shm_segsz != sizeof(ReportMemory) || memory->layout != own_layout())
    throw std::system_error(EPROTO, std::generic_category(), "the report was begun by another build of uroce");
  return memory;
}

ReportMemory* report_memory() noexcept { return joined; }

void join_report_memory(const std::string& name) {
  if (joined == nullptr) joined = attach_report_memory(name).release();
}

}  // namespace uroce::diag
