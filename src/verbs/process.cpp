#include "verbs/process.h"

#include <fcntl.h>
#include <pthread.h>

#include <cstdlib>
#include <thread>

#include "diag/crashes.h"
#include "diag/host_limits.h"
#include "diag/report_memory.h"
#include "inspect/fault/chaos.h"
#include "inspect/fault/injector.h"
#include "mem/shareable_buffer.h"
#include "shm/isolation.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

struct Configuration {
  Settings settings;
  std::deque<Device> devices;
};

// Nothing here is ever destroyed: the program's threads and ours may still be running during exit.
// The mutex must not be on the heap, whose pages may be moved while the engine thread waits for it.
constinit ControlMutex control;
constinit std::atomic<Configuration*> configuration = nullptr;
constinit std::atomic<Inventory*> current_inventory = nullptr;
constinit std::atomic<Runtime*> current = nullptr;
constinit std::atomic<uint32_t> runtime_uses = 0;
constinit std::atomic<bool> main_thread_has_left = false;
constinit pthread_key_t main_thread_key{};

struct ForkState {
  bool is_locked;
  std::array<int, 2> pipe;
};
constinit thread_local ForkState forking{};

constinit std::atomic<bool> fork_init_was_called = false;

// As rdma-core would, on a kernel that does not copy pinned pages at a fork.
bool hides_pages_from_children() {
  return fork_init_was_called || std::getenv("RDMAV_FORK_SAFE") != nullptr || std::getenv("IBV_FORK_SAFE") != nullptr;
}

// The lock spares the child a half-made change. Its holder may be waiting for a lock that another of the program's
// fork handlers has taken, so we do not wait for long.
void before_fork() {
  forking = {configuration != nullptr && !control.is_mine() && control.try_lock_for(std::chrono::milliseconds{200}),
             {-1, -1}};
  const RuntimeUse use;
  Runtime* running = current;
  if (running == nullptr) return;
  if (running->engine().pages().any_shared() && pipe2(forking.pipe.data(), O_CLOEXEC) != 0) forking.pipe = {-1, -1};
  if (forking.is_locked && running->settings().strict && hides_pages_from_children()) running->audit()->on_fork();
}

// The parent waits until the child has its copy of any moved pages, or the child would see later stores.
void after_fork_in_parent() {
  const int saved_errno = errno;
  if (const Fd done{forking.pipe[0]}; done) {
    syscall(SYS_close, forking.pipe[1]);
    char byte = 0;
    while (syscall(SYS_read, done.get(), &byte, 1) < 0 && errno == EINTR) {
    }
  }
  if (forking.is_locked) control.unlock();
  errno = saved_errno;
}

// Other threads may have held any lock, so nothing of the parent's is destroyed: it is only let go of.
void after_fork_in_child() {
  const int saved_errno = errno;
  forget_threads();
  pthread_setspecific(main_thread_key, &main_thread_key);
  main_thread_has_left = false;
  runtime_uses = 0;
  if (Runtime* parents = current.exchange(nullptr)) {
    parents->disinherit();
    parents->engine().pages().make_all_private();
  }
  for (const int end : forking.pipe) const Fd closed{end};
  if (configuration != nullptr) {
    mem::ShareableBuffer::make_all_private();
    mem::set_own_memory_file(-1);
    OwnDescriptors::close_parents();
    progress::AllAsleep::reset_in_child();
    current_inventory = nullptr;
    fault::injector().restart();
    for (Device& device : configuration.load()->devices) device.start_afresh();
  }
  if (forking.is_locked || !control.is_mine()) std::construct_at(&control);
  errno = saved_errno;
}

// From then on, the process ends with its last thread, and the engine thread must not count.
void on_main_thread_exit(void* /*mark*/) {
  main_thread_has_left = true;
  const RuntimeUse use;
  if (Runtime* running = current) running->end_with_last_thread();
}

// Before the program registers its own fork handlers, so that those can call verbs.
[[gnu::constructor]] void join_process() {
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  if (pthread_key_create(&main_thread_key, on_main_thread_exit) == 0)
    pthread_setspecific(main_thread_key, &main_thread_key);
}

// At exit this very thread may be holding the lock, in a signal handler.
template <class Work>
void if_lock_comes(Work work) {
  if (current_inventory == nullptr || control.is_mine() || !control.try_lock_for(std::chrono::milliseconds{100}))
    return;
  const std::lock_guard lock{control, std::adopt_lock};
  work(*current_inventory);
}

// A peer that lost our last ACK sends its request again, and fails if nobody is left to answer.
void linger(Runtime& running) {
  if (running.wire().active()) std::this_thread::sleep_for(running.wire().time_to_linger());
}

void before_exit() {
  if (fault::hooks_enabled())
    if_lock_comes([](Inventory& made) { made.objects.for_each<Qp>([](Qp& qp) { qp.catch_up(); }); });
  const RuntimeUse use;
  if (Runtime* running = current) linger(*running);
}

// Later than atexit handlers, so that the program's static objects have had their turn to clean up.
[[gnu::destructor]] void take_stock() {
  if (configuration == nullptr || (!fault::hooks_enabled() && diag::report_memory() == nullptr)) return;
  if_lock_comes([](Inventory& made) {
    if (made.wire_counters == nullptr) return;  // No device was ever opened.
    made.qp_counters.read_all();
    if (configuration.load()->settings.strict) {
      Runtime* running = current;
      made.objects.report_leaks([](const Object&) { return true; }, "the program is exiting",
                                running != nullptr && running->leaked_ids ? running->leaked_ids() : Leaks{});
    }
    for (const auto& [text, fired] : fault::injector().times_fired()) {
      if (fired == 0 && diag::report_memory() == nullptr) diag::warn_of_idle_fault(text);
    }
  });
}

void join_launcher(const Settings& settings) {
  try {
    if (!settings.report_memory.empty()) diag::join_report_memory(settings.report_memory);
  } catch (const std::system_error& error) {
    warn(reject_for_host(error), "this process will be missing from the report");
  }
  const auto wants = diag::report_memory() != nullptr ? diag::report_memory()->wants : diag::ReportMemory::Wants{};
  if (wants.crashes) diag::record_crashes();
  if (wants.suppressions) diag::keep_whole_stacks();
  diag::keeps_sites = is_audited(settings) || wants.suppressions || settings.explanations.needs_stacks() ||
                      !settings.explanations.break_on.empty();
  if (diag::keeps_sites || wants.calls || wants.trace || settings.chaos) fault::hooks_on = true;
  const uint64_t seed = settings.seed.value_or(static_cast<uint32_t>(random_bits()));
  if (!settings.seed && fault::depends_on_seed(settings.faults))
    diag::note(reject(rule::kFaultInjected, "to repeat them, set UROCE_SEED={}", seed), "faults are chosen at random");
  fault::injector().add(settings.faults, seed, true);
  chaos::options.seed = settings.seed.value_or(0);  // SRD reorders without --chaos too, and then alike in every run.
  if (!settings.chaos) return;
  chaos::options = {true, seed, settings.profile.last_word_placed_last};
  if (!settings.seed) diag::note(reject(rule::kChaos, "to repeat its choices, set UROCE_SEED={}", seed), "chaos is on");
}

Configuration& configured() {
  if (configuration != nullptr) return *configuration;
  try {
    auto fresh = std::make_unique<Configuration>(Configuration{read_settings(std::getenv), {}});
    diag::configure(fresh->settings.explanations);
    shm::isolation();
    for (size_t index = 0; index < fresh->settings.device_names.size(); ++index)
      fresh->devices.emplace_back(index, fresh->settings);
    join_launcher(fresh->settings);
    std::atexit(before_exit);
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

ControlMutex& control_mutex() { return control; }

RuntimeUse::RuntimeUse() noexcept { ++runtime_uses; }
RuntimeUse::~RuntimeUse() { --runtime_uses; }

std::deque<Device>& devices() { return configured().devices; }

Inventory& inventory() {
  if (current_inventory == nullptr) current_inventory = new Inventory;
  return *current_inventory;
}

Runtime& runtime() {
  if (current != nullptr) return *current;
  current = new Runtime{control, configured().settings, inventory()};
  if (main_thread_has_left) current.load()->end_with_last_thread();
  return *current;
}

void release_runtime() {
  if (current == nullptr || current.load()->is_needed()) return;
  linger(*current);
  const std::unique_ptr<Runtime> released{current.exchange(nullptr)};
  for (Backoff backoff; runtime_uses != 0;) backoff.pause();
}

int error_of(const Rule& rule) noexcept {
  if (configuration == nullptr) return rule.default_errno;
  const Outcome outcome = configuration.load()->settings.profile.outcome(rule);
  return outcome.when == Outcome::When::kAtCall ? outcome.code : rule.default_errno;
}

void note_fork_init() noexcept { fork_init_was_called = true; }

bool is_configured() noexcept { return configuration != nullptr; }

void before_abrupt_exit() noexcept {
  const RuntimeUse use;
  Runtime* running = current;
  if (running == nullptr || running->engine().self().identity().pid != getpid()) return;
  running->wire().send_last_acks();
  if (diag::report_memory() != nullptr) if_lock_comes([](Inventory& made) { made.qp_counters.read_all(); });
}

inspect::Quarantine* quarantine() noexcept {
  Inventory* made = current_inventory;
  return made != nullptr ? &made->quarantine : nullptr;
}

Runtime* current_runtime() noexcept { return current; }

}  // namespace uroce::verbs
