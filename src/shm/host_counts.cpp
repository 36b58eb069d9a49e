#include "shm/host_counts.h"

#include <fcntl.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/ids.h"
#include "shm/isolation.h"
#include "shm/local_socket.h"

namespace uroce::shm {
namespace {

// An offset in the file is made of the count's name, the process, and the share.
constexpr int kShareBits = 21;
constexpr int kPidBits = 22;
constexpr int kNameBits = 63 - kPidBits - kShareBits;
constexpr off_t kBytesOfCount = off_t{1} << (kPidBits + kShareBits);

off_t start_of_count(uint64_t count) {
  Checksum name{count};
  name.add(first_user());
  for (const char letter : isolation().prefix) name.add(letter);
  return static_cast<off_t>(name.narrow() % ((1U << kNameBits) - 1)) * kBytesOfCount;
}

}  // namespace

int HostCounts::file() noexcept {
  if (!file_) {
    file_ = Fd{open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC)};
    pid_ = getpid();
  }
  return file_.get();
}

void HostCounts::change(uint64_t count, uint64_t from, uint64_t to) noexcept {
  const int fd = file();
  const auto [low, high] = std::minmax(from, to);
  flock range{.l_type = static_cast<short>(to > from ? F_RDLCK : F_UNLCK),
              .l_whence = SEEK_SET,
              .l_start = start_of_count(count) + (off_t{pid_} << kShareBits) + static_cast<off_t>(low),
              .l_len = static_cast<off_t>(high - low)};
  fcntl(fd, F_OFD_SETLK, &range);
}

// The kernel names any one lock in a range, so both sides of that are still to search.
std::vector<HostCounts::Share> HostCounts::others(uint64_t count) {
  const off_t start = start_of_count(count);
  std::vector<Share> shares;
  std::vector<std::pair<off_t, off_t>> ranges{{start, start + kBytesOfCount}};
  while (!ranges.empty() && shares.size() < kPeerIdCount) {
    const auto [begin, end] = ranges.back();
    ranges.pop_back();
    flock found{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = begin, .l_len = end - begin};
    if (begin >= end || fcntl(file(), F_OFD_GETLK, &found) != 0 || found.l_type == F_UNLCK) continue;
    if (found.l_start < begin || found.l_len == 0 || found.l_len > off_t{kLargestLimit}) continue;  // Not ours.
    shares.push_back({static_cast<pid_t>((found.l_start - start) >> kShareBits), static_cast<uint64_t>(found.l_len)});
    ranges.insert(ranges.end(), {{begin, found.l_start}, {found.l_start + found.l_len, end}});
  }
  return shares;
}

}  // namespace uroce::shm
