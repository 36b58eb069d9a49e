#include "link/capture.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "engine/completion_ring.h"
#include "proto/pcap.h"

namespace uroce::link {
namespace {

// A UDP socket does not show the real ones.
proto::Mac stand_in_mac(const proto::Gid& gid) {
  return {0x02, 0, gid.bytes[12], gid.bytes[13], gid.bytes[14], gid.bytes[15]};
}

// Each process that writes the file holds a lock on one byte.
struct flock mark_of(PeerId process) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(index_of(process)), .l_len = 1};
}

}  // namespace

Capture::Capture(const std::string& path, PeerId own) : file_(open_for_writing(path, O_APPEND)) {
  struct stat status {};
  flock(file_.get(), LOCK_EX);
  checked(fstat(file_.get(), &status), path.c_str());
  const proto::PcapFileHeader header;
  if (status.st_size == 0) checked(write(file_.get(), &header, sizeof header), path.c_str());
  flock(file_.get(), LOCK_UN);
  auto mark = mark_of(own);
  fcntl(file_.get(), F_OFD_SETLK, &mark);
}

bool Capture::is_also_written_by(PeerId process) const noexcept {
  auto mark = mark_of(process);
  return syscall(SYS_fcntl, file_.get(), F_OFD_GETLK, &mark) == 0 && mark.l_type != F_UNLCK;
}

void Capture::record(const proto::Envelope& envelope, uint16_t vlan_tag,
                     std::span<const std::byte> packet) const noexcept {
  constexpr uint64_t kNanosecondsPerSecond = 1'000'000'000;
  std::array<std::byte, proto::kMostFrameHeaderBytes> header;
  const proto::LinkHeader link{stand_in_mac(envelope.header.destination), stand_in_mac(envelope.header.source),
                               vlan_tag};
  const size_t header_bytes = proto::write_frame_header(link, envelope, packet.size(), header.data()) - header.data();
  if (!envelope.header.is_grh && !envelope.header.source.is_ipv4())
    proto::fill_ipv6_udp_checksum(header.data() + header_bytes, packet);
  const auto size = static_cast<uint32_t>(header_bytes + packet.size());
  const uint64_t now = engine::device_time();
  proto::PcapRecordHeader record{static_cast<uint32_t>(now / kNanosecondsPerSecond),
                                 static_cast<uint32_t>(now % kNanosecondsPerSecond), size, size};
  const std::array parts{iovec{&record, sizeof record}, iovec{header.data(), header_bytes},
                         iovec{const_cast<std::byte*>(packet.data()), packet.size()}};
  syscall(SYS_writev, file_.get(), parts.data(), parts.size());  // One call, so that records never mix.
}

}  // namespace uroce::link
