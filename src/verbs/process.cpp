#include "verbs/process.h"

#include <fcntl.h>
#include <pthread.h>

#include <cstdlib>
#include <thread>

namespace uroce::verbs {
namespace {

struct Configuration {
  Settings settings;
  std::deque<Device> devices;
};

// Nothing here is ever destroyed: the program's threads and ours may still be running during exit.
// The mutex must not be on the heap, whose pages may be moved while the progress thread waits for it.
constinit std::mutex control;
constinit Configuration* configuration = nullptr;
constinit std::atomic<Adapter*> current = nullptr;
constinit std::array<int, 2> fork_pipe{-1, -1};

void before_fork() {
  control.lock();
  Adapter* adapter = current;
  if (adapter == nullptr) return;
  adapter->nic().lock_stripes();
  if (!adapter->nic().pages().any_shared() || pipe2(fork_pipe.data(), O_CLOEXEC) != 0) fork_pipe = {-1, -1};
}

// The parent waits until the child has its copy of the shared pages, or the child would see later stores.
void after_fork_in_parent() {
  const int saved_errno = errno;
  if (Adapter* adapter = current) {
    const Fd done{fork_pipe[0]};
    if (done) syscall(SYS_close, fork_pipe[1]);
    char byte = 0;
    while (done && syscall(SYS_read, done.get(), &byte, 1) < 0 && errno == EINTR) {
    }
    adapter->nic().unlock_stripes();
  }
  control.unlock();
  errno = saved_errno;
}

void after_fork_in_child() {
  if (Adapter* adapter = current.exchange(nullptr)) {
    const Fd unused{fork_pipe[0]};
    const Fd done{fork_pipe[1]};
    adapter->disinherit();
    for (Device& device : configuration->devices) device.usage() = {};
  }
  control.unlock();
}

// A peer that lost our last ACK sends its request again, and fails if nobody is left to answer.
void linger() {
  Adapter* adapter = current;
  if (adapter == nullptr || !adapter->wire().active()) return;
  std::this_thread::sleep_for(adapter->wire().time_to_linger());
}

Configuration& configured() {
  if (configuration != nullptr) return *configuration;
  try {
    auto fresh = std::make_unique<Configuration>(Configuration{read_settings(std::getenv), {}});
    diag::direct_output(fresh->settings.log, fresh->settings.quiet);
    for (size_t index = 0; index < fresh->settings.device_names.size(); ++index)
      fresh->devices.emplace_back(index, fresh->settings);
    std::atexit(linger);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    configuration = fresh.release();
    return *configuration;
  } catch (const SettingError& error) {
    refuse(rule::kBadSetting, "{}", error.what());
  }
}

}  // namespace

ControlLock::ControlLock() {
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
  control.lock();
}

ControlLock::~ControlLock() {
  control.unlock();
  pthread_setcancelstate(cancel_state_, nullptr);
}

ControlReleased::ControlReleased() { control.unlock(); }
ControlReleased::~ControlReleased() { control.lock(); }

std::deque<Device>& devices() { return configured().devices; }

Adapter& adapter() {
  if (current == nullptr) current = new Adapter{control, configured().settings};
  return *current;
}

int error_of(const Rule& rule) noexcept {
  if (configuration == nullptr) return rule.default_errno;
  const Outcome outcome = configuration->settings.profile.outcome(rule);
  return outcome.when == Outcome::When::kAtCall ? outcome.code : rule.default_errno;
}

Adapter* running_adapter() noexcept { return current; }

}  // namespace uroce::verbs
