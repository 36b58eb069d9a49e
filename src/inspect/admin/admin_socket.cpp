#include "inspect/admin/admin_socket.h"

#include <fmt/format.h>

#include <cstdio>
#include <fstream>
#include <regex>
#include <set>

#include "shm/isolation.h"
#include "shm/local_socket.h"

namespace uroce::admin {
namespace {

using Question = std::array<char, kLongestQuestion>;
using Outcome = shm::Received::Outcome;

// An answer comes in pages, each when it is asked for, so that giving it never waits for the reader.
struct Page {
  uint32_t size;
  uint32_t is_last;
  std::array<char, 32 << 10> text;
};
constexpr size_t kLongestAnswer = 1 << 30;
constexpr std::chrono::seconds kPatience{2};

std::string admin_socket_of(size_t peer_id) { return fmt::format("admin-v2/{}", peer_id); }

bool send_question(const Fd& socket, std::string_view text) {
  Question question{};
  text.copy(question.data(), question.size());
  return shm::send_message(socket, shm::bytes_of(std::as_const(question)));
}

// Empty if the process has just ended.
std::optional<Answer> read_answer(const Fd& socket, Instant first_page_by) {
  Answer answer{shm::pid_at(socket), std::nullopt, shm::user_at(socket)};
  const auto page = std::make_unique<Page>();
  std::string text;
  const Instant last_page_by = Clock::now() + 5 * kPatience;
  for (Instant deadline = first_page_by; page->is_last == 0; deadline = Clock::now() + kPatience) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(std::max(deadline - Clock::now(), Duration{}));
    if (Clock::now() > last_page_by || !shm::becomes_readable(socket, static_cast<int>(left.count()))) return answer;
    if (shm::receive_only_bytes(socket, shm::bytes_of(*page)) != Outcome::kMessage || page->size > page->text.size() ||
        text.size() > kLongestAnswer || (page->is_last == 0 && !send_question(socket, {})))
      return std::nullopt;
    text.append(page->text.data(), page->size);
  }
  answer.text = std::move(text);
  return answer;
}

std::vector<Answer> ask(std::vector<Fd> sockets, std::string_view question) {
  std::erase_if(sockets, [&](const Fd& socket) { return !send_question(socket, question); });
  std::vector<Answer> answers;
  const Instant deadline = Clock::now() + kPatience;
  for (const Fd& socket : sockets) {
    if (auto answer = read_answer(socket, deadline)) answers.push_back(std::move(*answer));
  }
  std::ranges::sort(answers, {}, &Answer::pid);
  return answers;
}

}  // namespace

struct AdminSocket::Call {
  Fd socket;
  std::optional<std::string> answer{};
  size_t sent = 0;
};

AdminSocket::AdminSocket(PeerId peer_id, progress::EngineThread& progress,
                         std::function<std::string(std::string_view)> answer)
    : listener_(shm::listen_as(admin_socket_of(index_of(peer_id)))), progress_(progress), answer_(std::move(answer)) {
  if (!listener_) return;  // The peer id's last holder is still on its way out. Only tools miss us.
  progress.watch(listener_, [this] {
    const auto call = std::make_shared<Call>(Call{shm::accept_any_user(listener_)});
    if (!shm::is_same_user(call->socket) && shm::user_at(call->socket) != 0) return;
    progress_.watch(call->socket, [this, call] {
      if (!serve(*call)) progress_.forget(call->socket);
    });
  });
}

// False once the call is over.
bool AdminSocket::serve(Call& call) const {
  Question question{};
  if (shm::receive_only_bytes(call.socket, shm::bytes_of(question)) != Outcome::kMessage) return false;
  const std::string_view asked{question.data(), strnlen(question.data(), question.size())};
  if (!call.answer && asked != kStatQuestion && !shm::is_same_user(call.socket)) return false;
  if (!call.answer) call.answer = answer_(asked);
  const auto page = std::make_unique<Page>();
  page->size = call.answer->copy(page->text.data(), page->text.size(), call.sent);
  page->is_last = (call.sent += page->size) == call.answer->size() ? 1 : 0;
  return shm::send_message(call.socket, shm::bytes_of(std::as_const(*page))) && page->is_last == 0;
}

pid_t pid_of(PeerId peer_id) { return shm::pid_at(shm::dial(admin_socket_of(index_of(peer_id)))); }

std::vector<Answer> ask_all(std::string_view question, const std::function<bool(pid_t)>& wanted) {
  std::vector<Fd> sockets;
  for (size_t peer_id = 1; peer_id < kPeerIdCount; ++peer_id) {
    Fd socket = shm::dial(admin_socket_of(peer_id));
    if (socket && shm::is_same_user(socket) && (!wanted || wanted(shm::pid_at(socket))))
      sockets.push_back(std::move(socket));
  }
  return ask(std::move(sockets), question);
}

// Only the kernel's list tells which users and which isolated commands have names.
std::vector<Answer> ask_beyond_isolation(std::string_view question, bool every_user,
                                         const std::function<bool(pid_t)>& wanted) {
  std::ifstream list{"/proc/net/unix"};
  if (shm::isolation().number != 0 || !list) return ask_all(question, wanted);
  std::set<std::tuple<uid_t, size_t, std::string>> names;
  const std::regex admin_socket{"@uroce/([0-9]{1,10})/(([0-9a-f-]{1,16}:)?admin-v2/[0-9]{1,3})$"};
  for (std::string line; std::getline(list, line);) {
    if (std::smatch found; line.find("admin-v2") != std::string::npos && std::regex_search(line, found, admin_socket))
      names.emplace(std::stoul(found[1]), found.length(2), found[2]);
  }
  std::vector<Fd> sockets;
  for (const auto& [user, length, name] : names) {
    Fd socket = every_user || user == shm::first_user() ? shm::dial_outside_isolation(name, user) : Fd{};
    if (socket && (every_user || shm::is_same_user(socket)) && (!wanted || wanted(shm::pid_at(socket))))
      sockets.push_back(std::move(socket));
  }
  return ask(std::move(sockets), question);
}

std::vector<Answer> ask_for_stat() { return ask_beyond_isolation(kStatQuestion, geteuid() == 0, {}); }

}  // namespace uroce::admin
