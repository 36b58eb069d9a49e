#include "shm/local_socket.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <cstring>

#include "shm/isolation.h"

namespace uroce::shm {
namespace {

constexpr size_t kMostFiles = 3;
constexpr int kBacklog = 256;
constexpr auto kNobodyYet = static_cast<uid_t>(-1);

constinit std::atomic<uid_t> adopted_user = kNobodyYet;

class Message : Immovable {
 public:
  Message(const std::byte* bytes, size_t size) : vector_{const_cast<std::byte*>(bytes), size} {}
  msghdr header{nullptr, 0, &vector_, 1, &control_, sizeof control_, 0};

 private:
  iovec vector_;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostFiles * sizeof(int))> control_{};
};

class Address {
 public:
  explicit Address(std::string_view name, uid_t user = first_user(), std::string_view prefix = isolation().prefix) {
    const char* end = user == kEveryUser ? fmt::format_to(&address_.sun_path[1], "uroce/host/{}{}", prefix, name)
                                         : fmt::format_to(&address_.sun_path[1], "uroce/{}/{}{}", user, prefix, name);
    size_ = static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address_));
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{AF_UNIX, {}};
  socklen_t size_;
};

int new_socket() { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

Fd new_datagram_socket() { return Fd{checked(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket")}; }

ucred credentials_of(const Fd& socket) {
  ucred credentials{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t size = sizeof credentials;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials;
}

bool has_event(const Fd& socket, short events, int milliseconds) {
  pollfd entry{socket.get(), events, 0};
  int ready = 0;
  do {
    ready = poll(&entry, 1, milliseconds);
  } while (ready < 0 && errno == EINTR);
  return ready > 0;
}

Fd listen_at(const Address& address) {
  Fd socket{checked(new_socket(), "socket")};
  if (bind(socket.get(), address.get(), address.size()) != 0) {
    if (errno != EADDRINUSE) checked(-1, "bind");
    return {};
  }
  checked(listen(socket.get(), kBacklog), "listen");
  return socket;
}

// The data path dials and sends, so these are raw calls, at which no thread can be cancelled.
Fd dial_at(const Address& address) noexcept {
  Fd socket{new_socket()};
  if (!socket) return {};
  return syscall(SYS_connect, socket.get(), address.get(), address.size()) == 0 ? std::move(socket) : Fd{};
}

}  // namespace

void adopt_user() { adopted_user = geteuid(); }
uid_t first_user() { return adopted_user == kNobodyYet ? geteuid() : adopted_user.load(); }

Fd listen_as(std::string_view name, uid_t user) { return listen_at(Address{name, user}); }
Fd listen_outside_isolation(std::string_view name) { return listen_at(Address{name, kEveryUser, ""}); }

Fd dial(std::string_view name, uid_t user) noexcept { return dial_at(Address{name, user}); }
Fd dial_outside_isolation(std::string_view name, uid_t user) noexcept { return dial_at(Address{name, user, ""}); }

Fd accept_any_user(const Fd& listener) {
  return Fd{checked(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC), "accept4")};
}

Fd accept_own_user(const Fd& listener) {
  Fd socket = accept_any_user(listener);
  return is_same_user(socket) ? std::move(socket) : Fd{};
}

Fd hold_name(std::string_view name) {
  Fd socket = new_datagram_socket();
  const Address address{name};
  checked(bind(socket.get(), address.get(), address.size()), "bind");
  return socket;
}

bool is_name_held(std::string_view name) {
  const Address address{name};
  return connect(new_datagram_socket().get(), address.get(), address.size()) == 0;
}

bool is_same_user(const Fd& socket) {
  const uid_t user = credentials_of(socket).uid;
  return user == geteuid() || user == first_user();
}
bool is_still_our_user(const Fd& socket) {
  struct stat process {};
  return stat(fmt::format("/proc/{}", credentials_of(socket).pid).c_str(), &process) == 0 &&
         process.st_uid == geteuid();
}
uid_t user_at(const Fd& socket) { return credentials_of(socket).uid; }
pid_t pid_at(const Fd& socket) { return credentials_of(socket).pid; }

bool send_message(const Fd& socket, std::span<const std::byte> bytes, std::span<const int> files) noexcept {
  Message message{bytes.data(), bytes.size()};
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(files.size_bytes());
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::ranges::copy(std::as_bytes(files), reinterpret_cast<std::byte*>(CMSG_DATA(control)));
  message.header.msg_controllen = files.empty() ? 0 : CMSG_SPACE(files.size_bytes());
  return syscall(SYS_sendmsg, socket.get(), &message.header, MSG_NOSIGNAL) == std::ssize(bytes);
}

Received receive(const Fd& socket, std::span<std::byte> bytes) {
  using enum Received::Outcome;
  Message message{bytes.data(), bytes.size()};
  const ssize_t size = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  if (size <= 0) return {size < 0 && errno == EAGAIN ? kNothingYet : kHungUp};
  std::vector<Fd> files;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&message.header); control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    for (size_t offset = 0; CMSG_LEN(offset) < control->cmsg_len; offset += sizeof(int)) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(control) + offset, sizeof file);
      files.emplace_back(file);
    }
  }
  if (size != std::ssize(bytes) || (message.header.msg_flags & MSG_TRUNC) != 0) return {kHungUp};
  return {kMessage, std::move(files), (message.header.msg_flags & MSG_CTRUNC) != 0};
}

std::optional<std::vector<Fd>> receive_message(const Fd& socket, std::span<std::byte> bytes) {
  Received received = receive(socket, bytes);
  if (received.outcome != Received::Outcome::kMessage || received.files_lost) return std::nullopt;
  return std::move(received.files);
}

Received::Outcome receive_only_bytes(const Fd& socket, std::span<std::byte> bytes) {
  using enum Received::Outcome;
  const ssize_t size = recv(socket.get(), bytes.data(), bytes.size(), MSG_TRUNC);
  if (size < 0 && errno == EAGAIN) return kNothingYet;
  return size == std::ssize(bytes) ? kMessage : kHungUp;
}

bool becomes_readable(const Fd& socket, int milliseconds) { return has_event(socket, POLLIN, milliseconds); }
bool has_hung_up(const Fd& socket) { return has_event(socket, 0, 0); }

}  // namespace uroce::shm
