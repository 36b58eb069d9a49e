// How a tool asks running processes a question: a line of text goes, and a text of any length comes back.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "progress/engine_thread.h"

namespace uroce::admin {

inline constexpr size_t kLongestQuestion = 4096;

class AdminSocket : Immovable {
 public:
  // `answer` runs on the engine thread.
  AdminSocket(PeerId peer_id, progress::EngineThread& progress, std::function<std::string(std::string_view)> answer);

 private:
  struct Call;
  bool serve(Call& call) const;

  Fd listener_;
  progress::EngineThread& progress_;
  std::function<std::string(std::string_view)> answer_;
};

struct Answer {
  pid_t pid;
  std::optional<std::string> text;  // Empty if it gave none in time, as a stopped process does not.
  uid_t user;
};

// 0 if no process that we can see has it.
pid_t pid_of(PeerId peer_id);

// Of each process of this user and network namespace that has a device open and that `wanted` accepts.
std::vector<Answer> ask_all(std::string_view question, const std::function<bool(pid_t)>& wanted = {});
// The same, and of isolated commands too, unless we are in one.
std::vector<Answer> ask_beyond_isolation(std::string_view question, bool every_user,
                                         const std::function<bool(pid_t)>& wanted);

// The one question that root may ask of any user's process. Those answers are that user's words, so not to be trusted.
inline constexpr std::string_view kStatQuestion = "stat";
std::vector<Answer> ask_for_stat();

}  // namespace uroce::admin
