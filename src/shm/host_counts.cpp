#include "shm/host_counts.h"

#include <fcntl.h>

#include <algorithm>

#include "base/checksum.h"
#include "shm/isolation.h"
#include "shm/local_socket.h"
#include "shm/users.h"

namespace uroce::shm {
namespace {

// From the top, an offset is: the range, the count's name, the peer id, and the share.
constexpr int kShareBits = 21;
constexpr off_t kBytesOfCount = off_t{kPeerIdCount} << kShareBits;
constexpr uint64_t kNames = (uint64_t{1} << kRangeShift) / kBytesOfCount - 1;

off_t start_of_count(uint64_t count) {
  Checksum name{count};
  name.add(first_user());
  for (const char letter : isolation().prefix) name.add(letter);
  return static_cast<off_t>((kRangeOfCounts << kRangeShift) + name.narrow() % kNames * kBytesOfCount);
}

}  // namespace

int HostCounts::file() {
  try {
    if (!file_) file_ = open_namespace_file();
  } catch (const std::system_error&) {
    // Without /proc, each process counts for itself.
  }
  return file_.get();
}

void HostCounts::change(uint64_t count, PeerId self, uint64_t from, uint64_t to) noexcept {
  const auto [low, high] = std::minmax(from, to);
  flock range{
      .l_type = static_cast<short>(to > from ? F_RDLCK : F_UNLCK),
      .l_whence = SEEK_SET,
      .l_start = start_of_count(count) + (static_cast<off_t>(index_of(self)) << kShareBits) + static_cast<off_t>(low),
      .l_len = static_cast<off_t>(high - low)};
  if (const int locks = file(); locks >= 0) fcntl(locks, F_OFD_SETLK, &range);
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
    shares.push_back({static_cast<PeerId>((found.l_start - start) >> kShareBits), static_cast<uint64_t>(found.l_len)});
    ranges.insert(ranges.end(), {{begin, found.l_start}, {found.l_start + found.l_len, end}});
  }
  return shares;
}

}  // namespace uroce::shm
