#include "host/rendezvous.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

namespace uroce::host {
namespace {

constexpr size_t kMostFiles = 3;

// This layout never changes, so that any two builds can tell that they differ.
struct GreetingBytes {
  uint64_t build;
  uint64_t slot;
};

class Message : Immovable {
 public:
  GreetingBytes bytes{};
  msghdr header{nullptr, 0, &vector_, 1, &control_, sizeof control_, 0};

 private:
  iovec vector_{&bytes, sizeof bytes};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostFiles * sizeof(int))> control_{};
};

class SlotAddress {
 public:
  explicit SlotAddress(Slot slot) {
    static const uid_t user = geteuid();  // A later setuid must not cut this process off from its peers.
    const char* end = fmt::format_to(&address_.sun_path[1], "uroce/{}/{}", user, index_of(slot));
    size_ = static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address_));
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{AF_UNIX, {}};
  socklen_t size_;
};

int new_socket() { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

ucred credentials_of(const Fd& socket) {
  ucred credentials{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t size = sizeof credentials;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials;
}

}  // namespace

Listener claim_slot() {
  Fd socket{checked(new_socket(), "socket")};
  const uint64_t start = random_bits() % kSlotCount;  // So that a dead process's QP numbers rarely return soon.
  for (size_t tried = 0; tried < kSlotCount - 1; ++tried) {
    const auto slot = static_cast<Slot>(1 + (start + tried) % (kSlotCount - 1));
    const SlotAddress address{slot};
    if (bind(socket.get(), address.get(), address.size()) == 0) {
      checked(listen(socket.get(), kSlotCount), "listen");
      return {slot, std::move(socket)};
    }
    if (errno != EADDRINUSE) checked(-1, "bind");
  }
  throw std::system_error(EBUSY, std::generic_category(), "255 processes of this user already have the device open");
}

Fd dial(Slot slot) {
  Fd socket{new_socket()};
  const SlotAddress address{slot};
  return syscall(SYS_connect, socket.get(), address.get(), address.size()) == 0 ? std::move(socket) : Fd{};
}

bool is_same_user(const Fd& socket) { return credentials_of(socket).uid == geteuid(); }

bool send_greeting(const Fd& socket, uint64_t build, Slot slot, std::span<const int> files) {
  Message message;
  message.bytes = {build, index_of(slot)};
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(files.size_bytes());
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::ranges::copy(std::as_bytes(files), reinterpret_cast<std::byte*>(CMSG_DATA(control)));
  message.header.msg_controllen = files.empty() ? 0 : CMSG_SPACE(files.size_bytes());
  return syscall(SYS_sendmsg, socket.get(), &message.header, MSG_NOSIGNAL) == sizeof message.bytes;
}

std::optional<Greeting> receive_greeting(const Fd& socket) {
  Message message;
  const ssize_t size = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  if (size <= 0) return std::nullopt;
  Greeting greeting{message.bytes.build, static_cast<Slot>(message.bytes.slot), {}, credentials_of(socket).pid};
  if (const cmsghdr* control = CMSG_FIRSTHDR(&message.header); control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    for (size_t offset = 0; CMSG_LEN(offset) < control->cmsg_len; offset += sizeof(int)) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(control) + offset, sizeof file);
      greeting.files.emplace_back(file);
    }
  }
  if (size != sizeof message.bytes || (message.header.msg_flags & MSG_CTRUNC) != 0) return std::nullopt;
  return greeting;
}

void ring(const Fd& socket) noexcept {
  const char byte = 0;  // If the socket is full, a ring is pending anyway.
  syscall(SYS_sendto, socket.get(), &byte, 1, MSG_NOSIGNAL, nullptr, 0);
}

bool absorb_rings(const Fd& socket) {
  char byte = 0;
  ssize_t size = 0;
  do {
    size = recv(socket.get(), &byte, 1, 0);
  } while (size > 0);
  return size < 0 && errno == EAGAIN;
}

bool has_hung_up(const Fd& socket) {
  pollfd entry{socket.get(), 0, 0};
  return syscall(SYS_ppoll, &entry, 1, &static_cast<const timespec&>(timespec{}), nullptr, 0) != 0 &&
         entry.revents != 0;
}

}  // namespace uroce::host
