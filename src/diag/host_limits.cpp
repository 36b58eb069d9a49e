#include "diag/host_limits.h"

#include <fcntl.h>
#include <sys/resource.h>

#include "base/error_names.h"
#include "diag/explain.h"

namespace uroce {
namespace {

rlim_t soft_limit(int resource) {
  rlimit limit{};
  getrlimit(static_cast<__rlimit_resource>(resource), &limit);
  return limit.rlim_cur;
}

// 0 if it cannot be read.
unsigned long kernel_setting(const char* path) {
  std::array<char, 32> text{};
  syscall(SYS_read, open_uncancelled(path, O_RDONLY).get(), text.data(), text.size() - 1);
  return std::strtoul(text.data(), nullptr, 10);
}

// `text` is empty if `what` has it already.
Status name_the_limit(int error, std::string_view what, std::string_view text) {
  const auto by_ulimit = [&](char letter, rlim_t value, std::string_view or_else) {
    return reject(rule::kHostResource, "{0}{1}; `ulimit -{2}` is {3}\n  fix: raise `ulimit -{2}`{4}", what, text,
                  letter, value, or_else);
  };
  const bool is_of_memory = error == ENOMEM;
  if (error == EMFILE)
    return by_ulimit('n', soft_limit(RLIMIT_NOFILE), ", or close descriptors; each peer takes about six");
  if (error == EFBIG) return by_ulimit('f', soft_limit(RLIMIT_FSIZE) / 1024, "; it also limits shared memory");
  if (is_of_memory && soft_limit(RLIMIT_AS) != RLIM_INFINITY) return by_ulimit('v', soft_limit(RLIMIT_AS) / 1024, "");
  if (is_of_memory && soft_limit(RLIMIT_DATA) != RLIM_INFINITY)
    return by_ulimit('d', soft_limit(RLIMIT_DATA) / 1024, "");
  if (is_of_memory) {
    return reject(
        rule::kHostResource,
        "{}{}; vm.max_map_count is {}\n  fix: free memory, or raise vm.max_map_count if /proc/{}/maps has that "
        "many lines",
        what, text, kernel_setting("/proc/sys/vm/max_map_count"), getpid());
  }
  if (error == EAGAIN && what.find("thread") != std::string_view::npos)
    return by_ulimit('u', soft_limit(RLIMIT_NPROC), ", or the control group's pids.max");
  if (error == EAGAIN && what.find("mmap") != std::string_view::npos)
    return by_ulimit('l', soft_limit(RLIMIT_MEMLOCK) / 1024, ", since mlockall locks uroce's mappings too");
  if (error == ENFILE) return reject(rule::kHostResource, "{}{}\n  fix: raise fs.file-max", what, text);
  if (error == EBUSY)
    return reject(rule::kHostResource, "{}{}\n  fix: run fewer at once, or give each job --isolate", what, text);
  return reject(rule::kHostResource, "{}{}", what, text);
}

}  // namespace

Status reject_for_host(int error, std::string_view what) noexcept {
  std::array<char, 96> text{};
  fmt::format_to_n(text.data(), text.size() - 1, ": {}", errno_text(error));
  return name_the_limit(error, what, text.data());
}

Status reject_for_host(const std::exception& failure) noexcept {
  const auto* of_system = dynamic_cast<const std::system_error*>(&failure);
  const int otherwise = dynamic_cast<const std::bad_alloc*>(&failure) != nullptr ? ENOMEM : 0;
  return name_the_limit(of_system != nullptr ? of_system->code().value() : otherwise, failure.what(), "");
}

}  // namespace uroce
