#include "inspect/admin/admin_socket.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include "shm/local_socket.h"

namespace uroce::admin {
namespace {

using Question = std::array<char, kLongestQuestion>;

std::string admin_socket_of(size_t peer_id) { return fmt::format("admin-v1/{}", peer_id); }

// The answer comes as a file, so that giving it never waits for the reader.
std::optional<std::string> read_answer(const Fd& socket) {
  char byte = 0;
  const auto files = shm::receive_message(socket, shm::bytes_of(byte));
  struct stat status {};
  if (!files || files->empty() || fstat(files->front().get(), &status) != 0) return std::nullopt;
  std::string text(status.st_size, '\0');
  if (pread(files->front().get(), text.data(), text.size(), 0) != status.st_size) return std::nullopt;
  return text;
}

}  // namespace

AdminSocket::AdminSocket(PeerId peer_id, progress::EngineThread& progress,
                         std::function<std::string(std::string_view)> answer)
    : listener_(shm::listen_as(admin_socket_of(index_of(peer_id)))), progress_(progress), answer_(std::move(answer)) {
  if (!listener_) return;  // The peer id's last holder is still on its way out. Only tools miss us.
  progress.watch(listener_, [this] {
    const auto caller = std::make_shared<Fd>(shm::accept_own_user(listener_));
    if (!*caller) return;
    progress_.watch(*caller, [this, caller] {
      progress_.forget(*caller);
      serve(*caller);
    });
  });
}

void AdminSocket::serve(const Fd& caller) const {
  Question question{};
  if (!shm::receive_message(caller, shm::bytes_of(question))) return;
  const std::string text = answer_({question.data(), strnlen(question.data(), question.size())});
  const Fd file = make_sparse_file("uroce-answer", text.size());
  const char byte = 0;
  if (write(file.get(), text.data(), text.size()) == std::ssize(text))
    shm::send_message(caller, shm::bytes_of(byte), std::array{file.get()});
}

std::vector<Answer> ask_all(std::string_view question, const std::function<bool(pid_t)>& wanted) {
  Question padded{};
  question.copy(padded.data(), padded.size());
  std::vector<Fd> asked;
  for (size_t peer_id = 1; peer_id < kPeerIdCount; ++peer_id) {
    Fd socket = shm::dial(admin_socket_of(peer_id));
    if (socket && shm::is_same_user(socket) && (!wanted || wanted(shm::pid_at(socket))) &&
        shm::send_message(socket, shm::bytes_of(std::as_const(padded))))
      asked.push_back(std::move(socket));
  }
  std::vector<Answer> answers;
  const Instant deadline = Clock::now() + std::chrono::seconds{2};
  for (const Fd& socket : asked) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(std::max(deadline - Clock::now(), Duration{}));
    if (!shm::becomes_readable(socket, static_cast<int>(left.count()))) {
      answers.push_back({shm::pid_at(socket), std::nullopt});
    } else if (auto text = read_answer(socket)) {  // Else it has just ended.
      answers.push_back({shm::pid_at(socket), std::move(text)});
    }
  }
  std::ranges::sort(answers, {}, &Answer::pid);
  return answers;
}

}  // namespace uroce::admin
