#include "verbs/process.h"

#include <fcntl.h>
#include <pthread.h>

#include <cstdlib>
#include <thread>

#include "diag/report_memory.h"
#include "inspect/fault/injector.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

struct Configuration {
  Settings settings;
  std::deque<Device> devices;
};

// Nothing here is ever destroyed: the program's threads and ours may still be running during exit.
// The mutex must not be on the heap, whose pages may be moved while the engine thread waits for it.
constinit std::mutex control;
constinit std::atomic<Configuration*> configuration = nullptr;
constinit std::atomic<Runtime*> current = nullptr;
constinit std::array<int, 2> fork_pipe{-1, -1};

void before_fork() {
  control.lock();
  Runtime* runtime = current;
  if (runtime != nullptr) runtime->engine().lock_shards();
  fault::injector().lock();
  if (runtime == nullptr) return;
  if (!runtime->engine().pages().any_shared() || pipe2(fork_pipe.data(), O_CLOEXEC) != 0) fork_pipe = {-1, -1};
}

// The parent waits until the child has its copy of the shared pages, or the child would see later stores.
void after_fork_in_parent() {
  const int saved_errno = errno;
  fault::injector().unlock();
  if (Runtime* runtime = current) {
    const Fd done{fork_pipe[0]};
    if (done) syscall(SYS_close, fork_pipe[1]);
    char byte = 0;
    while (done && syscall(SYS_read, done.get(), &byte, 1) < 0 && errno == EINTR) {
    }
    runtime->engine().unlock_shards();
  }
  control.unlock();
  errno = saved_errno;
}

void after_fork_in_child() {
  OwnDescriptors::clear();
  fault::injector().restart();
  fault::injector().unlock();
  if (Runtime* runtime = current.exchange(nullptr)) {
    const Fd unused{fork_pipe[0]};
    const Fd done{fork_pipe[1]};
    runtime->disinherit();
    for (Device& device : configuration.load()->devices) device.start_afresh();
  }
  control.unlock();
}

// At exit this very thread may be holding the lock, in a signal handler.
template <class Work>
void if_lock_comes(Work work) {
  Runtime* runtime = current;
  if (runtime == nullptr || runtime->engine().shared().pid != getpid()) return;
  for (const Instant deadline = Clock::now() + std::chrono::milliseconds{100}; !control.try_lock(); sched_yield()) {
    if (Clock::now() > deadline) return;
  }
  const std::lock_guard lock{control, std::adopt_lock};
  work(*runtime);
}

// A peer that lost our last ACK sends its request again, and fails if nobody is left to answer.
void linger() {
  if (fault::hooks_enabled())
    if_lock_comes([](Runtime& running) { running.objects().for_each<Qp>([](Qp& qp) { qp.catch_up(); }); });
  Runtime* runtime = current;
  if (runtime == nullptr || !runtime->wire().active()) return;
  std::this_thread::sleep_for(runtime->wire().time_to_linger());
}

// Later than atexit handlers, so that the program's static objects have had their turn to clean up.
[[gnu::destructor]] void take_stock() {
  if (configuration == nullptr || (!fault::hooks_enabled() && diag::report_memory() == nullptr)) return;
  if_lock_comes([](Runtime& runtime) {
    runtime.qp_counters().read_all();
    if (runtime.audit() != nullptr)
      runtime.objects().report_leaks([](const Object&) { return true; }, "the program is exiting");
    for (const auto& [text, fired] : fault::injector().times_fired()) {
      if (fired == 0 && diag::report_memory() == nullptr) diag::warn_of_idle_fault(text);
    }
  });
}

void join_launcher(const Settings& settings) {
  try {
    if (!settings.report_memory.empty()) diag::join_report_memory(settings.report_memory);
  } catch (const std::system_error& error) {
    // A daemon may outlive its launcher.
    if (error.code().value() != ENOENT)
      warn(reject(rule::kHostResource, "{}", error.what()), "this process will be missing from the report");
  }
  if (settings.strict || (diag::report_memory() != nullptr && diag::report_memory()->wants_calls))
    fault::hooks_on = true;
  const uint64_t seed = settings.seed.value_or(static_cast<uint32_t>(random_bits()));
  if (!settings.seed && fault::depends_on_seed(settings.faults))
    diag::note(reject(rule::kFaultInjected, "to repeat them, set UROCE_SEED={}", seed), "faults are chosen at random");
  fault::injector().add(settings.faults, seed, true);
}

Configuration& configured() {
  if (configuration != nullptr) return *configuration;
  try {
    auto fresh = std::make_unique<Configuration>(Configuration{read_settings(std::getenv), {}});
    diag::direct_output(fresh->settings.log, fresh->settings.quiet);
    for (size_t index = 0; index < fresh->settings.device_names.size(); ++index)
      fresh->devices.emplace_back(index, fresh->settings);
    join_launcher(fresh->settings);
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

Runtime& runtime() {
  if (current == nullptr) current = new Runtime{control, configured().settings};
  return *current;
}

int error_of(const Rule& rule) noexcept {
  if (configuration == nullptr) return rule.default_errno;
  const Outcome outcome = configuration.load()->settings.profile.outcome(rule);
  return outcome.when == Outcome::When::kAtCall ? outcome.code : rule.default_errno;
}

bool is_configured() noexcept { return configuration != nullptr; }

void before_abrupt_exit() noexcept {
  if (Runtime* running = current) running->wire().send_last_acks();
  if (diag::report_memory() != nullptr) if_lock_comes([](Runtime& running) { running.qp_counters().read_all(); });
}

Runtime* current_runtime() noexcept { return current; }

}  // namespace uroce::verbs
