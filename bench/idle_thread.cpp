// Preloaded, this gives a program and each of its forked children a second thread, which only sleeps.
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

namespace {

void* sleep_for_ever(void* /*unused*/) {
  for (;;) pause();
}

// It blocks every signal, so that they still reach the program's own thread.
void start_thread() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  if (pthread_create(&thread, nullptr, sleep_for_ever, nullptr) != 0) std::abort();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

[[gnu::constructor]] void on_load() {
  start_thread();
  pthread_atfork(nullptr, nullptr, start_thread);
}

}  // namespace
