#include "link/trains.h"

#include <sys/socket.h>

#include <cstring>

namespace uroce::link {

std::span<std::byte> TrainWriter::reserve(const TrainHeader& header) noexcept {
  const bool extends_last =
      size_ != 0 && last_->packet_bytes == header.packet_bytes && last_->envelope.header == header.envelope.header &&
      last_->envelope.source_port == header.envelope.source_port && last_->has_icrc == header.has_icrc &&
      last_->by_lid == header.by_lid && last_->service_level == header.service_level;
  std::byte* end = bytes_.data() + size_;
  reserved_in_ = extends_last ? last_ : new (end) TrainHeader{header};
  return {extends_last ? end : end + sizeof header, header.packet_bytes};
}

void TrainWriter::commit() noexcept {
  last_ = reserved_in_;
  size_ += (last_->count++ == 0 ? sizeof(TrainHeader) : 0) + last_->packet_bytes;
}

int TrainWriter::send_to(const Fd& socket) const noexcept {
  return syscall(SYS_sendto, socket.get(), bytes_.data(), size_, MSG_DONTWAIT | MSG_NOSIGNAL, nullptr, 0) < 0 ? errno
                                                                                                              : 0;
}

std::optional<size_t> read_trains(std::span<const std::byte> message, OtherUser user, uint32_t longest_run,
                                  const ArrivalHandler& handle) {
  constexpr size_t kBoolAt = offsetof(TrainHeader, envelope.header.is_grh);
  size_t packets = 0;
  while (!message.empty()) {
    TrainHeader header{};
    if (message.size() < sizeof header || message[kBoolAt] > std::byte{1}) return std::nullopt;
    std::memcpy(&header, message.data(), sizeof header);
    const size_t size = size_t{header.packet_bytes} * header.count;
    if (!proto::is_packet_size(header.packet_bytes) || size == 0 || size > message.size() - sizeof header)
      return std::nullopt;
    const Arrival train{.envelope = header.envelope,
                        .packet = message.subspan(sizeof header, size),
                        .is_congested = user == OtherUser::kNone && is_marked_congested(header.envelope.header),
                        .user = user,
                        .has_icrc = header.has_icrc != 0,
                        .by_lid = header.by_lid != 0,
                        .service_level = static_cast<uint8_t>(header.service_level & 0xf)};
    packets += for_each_run(train, header.packet_bytes, longest_run, handle);
    message = message.subspan(sizeof header + size);
  }
  return packets;
}

std::optional<size_t> TrainReader::receive(const Fd& socket, OtherUser user, uint32_t longest_run,
                                           const ArrivalHandler& handle) {
  const long size = syscall(SYS_recvfrom, socket.get(), bytes_.data(), kTrainsBytes, MSG_DONTWAIT, nullptr, nullptr);
  if (size <= 0) return size < 0 && errno == EAGAIN ? std::optional<size_t>{0} : std::nullopt;
  return read_trains({bytes_.data(), static_cast<size_t>(size)}, user, longest_run, handle);
}

}  // namespace uroce::link
