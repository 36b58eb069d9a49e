// The program's signals stay its own: it gets each of its faults, none of ours, and may post from a handler.
#include <csetjmp>
#include <csignal>

#include "reliability/protection.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

constexpr std::array kFaultSignals{SIGSEGV, SIGBUS};

// What the program's handler has been given.
struct Caught {
  std::atomic<int> signal;
  std::atomic<void*> address;
  std::atomic<bool> with_mask;
  std::atomic<bool> expected;
  sigjmp_buf way_out;
} caught;

void catch_fault(int signal, siginfo_t* info, void* /*context*/) {
  constexpr std::string_view kComplaint = "the program's handler got a fault that was not the program's\n";
  if (!caught.expected.exchange(false)) _exit(write(STDOUT_FILENO, kComplaint.data(), kComplaint.size()) < 0 ? 2 : 1);
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  caught.signal = signal, caught.address = info->si_addr, caught.with_mask = sigismember(&blocked, SIGUSR2) == 1;
  siglongjmp(caught.way_out, 1);
}

void install_fault_handlers(int flags = 0) {
  struct sigaction action {};
  action.sa_sigaction = catch_fault;
  action.sa_flags = SA_SIGINFO | flags;
  sigaddset(&action.sa_mask, SIGUSR2);
  for (const int signal : kFaultSignals) MUST(sigaction(signal, &action, nullptr));
}

struct sigaction action_for(int signal) {
  struct sigaction action {};
  MUST(sigaction(signal, nullptr, &action));
  return action;
}

// The signal that `act` brought to the handler, or 0.
int signal_from(const std::function<void()>& act) {
  caught.signal = 0;
  caught.expected = true;
  if (sigsetjmp(caught.way_out, 1) == 0) act();
  caught.expected = false;
  return caught.signal;
}

// A page on which a store raises that signal.
uint8_t* faulting_page(int signal) {
  uint8_t* page = map_apart(kPage, signal == SIGBUS ? new_memfd(0) : -1).data();
  if (signal == SIGSEGV) MUST(mprotect(page, kPage, PROT_NONE));
  return page;
}

void store_to(volatile uint8_t* byte) { *byte = 1; }

void expect_own_faults_caught() {
  for (const int signal : kFaultSignals) {
    uint8_t* page = faulting_page(signal);
    EXPECT_EQ(signal_from([&] { store_to(page + 5); }), signal);
    EXPECT_EQ(caught.address, page + 5);
    EXPECT_TRUE(caught.with_mask);
    EXPECT_EQ(signal_from([&] { raise(signal); }), signal);
  }
}

// Every copy that could fault, as the initiator and as the target. The other process is `answer_faulting_transfers`.
void make_faulting_transfers(const Side& side) {
  const Link link = link_over(side);
  make_transfers(link, protect_as(PROT_NONE));
  serve_transfers(link, Habit::kPolls, protect_as(PROT_NONE));
  make_transfers_despite(side, Loss::kTruncated);
  serve_transfers_despite(side, Loss::kTruncated, Habit::kPolls);
}

void answer_faulting_transfers(const Lines& lines) {
  const Side side{lines};
  answer_transfers_both_ways(link_over(side));
  serve_transfers_despite(side, Loss::kNone, Habit::kPolls);
  make_transfers_despite(side, Loss::kNone);
}

void around_faulting_transfers(const Undo& before_opening, const Undo& after_opening, const Undo& at_last) {
  run_processes({[&](const Lines& lines) {
                   add_idle_thread();
                   before_opening();
                   const Side side{lines};
                   after_opening();
                   make_faulting_transfers(side);
                   at_last();
                   side.await_end();
                 },
                 answer_faulting_transfers});
}

void do_nothing() {}

TEST(Signals, AHandlerFromBeforeOpeningGetsOnlyTheProgramsFaults) {
  around_faulting_transfers([] { install_fault_handlers(); }, expect_own_faults_caught, expect_own_faults_caught);
}

TEST(Signals, AHandlerFromAfterOpeningGetsOnlyTheProgramsFaults) {
  around_faulting_transfers(
      do_nothing, [] { install_fault_handlers(); }, expect_own_faults_caught);
}

TEST(Signals, RestoringTheDefaultActionExposesNoFaultOfOurs) {
  const auto restore = [] {
    for (const int signal : kFaultSignals) EXPECT_NE(std::signal(signal, SIG_DFL), SIG_ERR);
  };
  around_faulting_transfers([] { install_fault_handlers(); }, restore,
                            [] { EXPECT_EQ(action_for(SIGSEGV).sa_handler, SIG_DFL); });
}

// Servers block all signals in their workers. A fault that is blocked kills the process, whatever its handler.
TEST(Signals, AThreadThatBlocksThemAllSurvivesOurFaults) {
  const auto block_all = [] {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGALRM);  // The time limit.
    MUST(pthread_sigmask(SIG_SETMASK, &all, nullptr));
  };
  const auto expect_blocked = [] {
    sigset_t blocked;
    MUST(pthread_sigmask(SIG_BLOCK, nullptr, &blocked));
    for (const int signal : kFaultSignals) EXPECT_EQ(sigismember(&blocked, signal), 1);
  };
  around_faulting_transfers(block_all, do_nothing, expect_blocked);
  around_faulting_transfers(do_nothing, block_all, expect_blocked);
}

TEST(Signals, SigactionReportsWhatTheProgramSet) {
  const auto expect_ours = [] {
    for (const int signal : kFaultSignals) {
      const struct sigaction action = action_for(signal);
      EXPECT_EQ(action.sa_sigaction, catch_fault);
      EXPECT_EQ(action.sa_flags & (SA_SIGINFO | SA_RESTART | SA_ONSTACK | SA_NODEFER), SA_SIGINFO | SA_RESTART);
      EXPECT_EQ(sigismember(&action.sa_mask, SIGUSR2), 1);
      EXPECT_EQ(sigismember(&action.sa_mask, SIGUSR1), 0);
    }
  };
  run_processes({[&](const Lines& lines) {
    for (const int signal : kFaultSignals) std::signal(signal, SIG_DFL);
    const Side side{lines};
    expect_loopback(side, connected_to_itself(side), side.buffer(kLinkBytes));
    for (const int signal : kFaultSignals) {
      EXPECT_EQ(action_for(signal).sa_handler, SIG_DFL);
      EXPECT_EQ(std::signal(signal, SIG_IGN), SIG_DFL);
      EXPECT_EQ(std::signal(signal, SIG_DFL), SIG_IGN);
    }
    install_fault_handlers(SA_RESTART);
    expect_ours();
  }});
  run_processes({[&](const Lines& lines) {
    install_fault_handlers(SA_RESTART);
    const Side side{lines};
    expect_loopback(side, connected_to_itself(side), side.buffer(kLinkBytes));
    expect_ours();
  }});
}

// The signal that ends a process which has used the device, and then does this.
int fatal_signal_of(const std::function<void()>& act) {
  const int status = in_child([&] {
    lower_limit(RLIMIT_CORE, 0);
    const Side side{Lines{{}}};
    expect_loopback(side, connected_to_itself(side), side.buffer(kLinkBytes));
    act();
  });
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

TEST(Signals, AFaultThatTheProgramDoesNotHandleEndsItAsUsual) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer handles SIGBUS";
  for (const int signal : kFaultSignals) {
    EXPECT_EQ(fatal_signal_of([&] { store_to(faulting_page(signal)); }), signal);
    EXPECT_EQ(fatal_signal_of([&] { raise(signal); }), signal);
    EXPECT_EQ(fatal_signal_of([&] { std::signal(signal, SIG_IGN), store_to(faulting_page(signal)); }), signal);
    EXPECT_EQ(fatal_signal_of([&] {
                install_fault_handlers(SA_RESETHAND);
                if (signal_from([&] { store_to(faulting_page(signal)); }) == signal) raise(signal);
              }),
              signal);
  }
}

// Go and Rust find the overflow of a stack in this way.
TEST(Signals, AHandlerRunsOnTheAlternateStackThatItAskedFor) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer has an alternate stack of its own";
  alone([](Side& side) {
    const auto memory = map_pages(kTransferBytes);
    const stack_t stack{memory.data(), 0, memory.size()};
    MUST(sigaltstack(&stack, nullptr));
    install_fault_handlers(SA_ONSTACK);
    expect_loopback(side, connected_to_itself(side), side.buffer(kLinkBytes));
    lower_limit(RLIMIT_STACK, 1 << 20);
    EXPECT_EQ(signal_from([] {
                for (;;) store_to(static_cast<uint8_t*>(alloca(kPage / 2)));
              }),
              SIGSEGV);
  });
}

// As a software DSM does: the handler gives the page back, and the store is made again.
TEST(Signals, AHandlerMayRepairTheProgramsFaultOnARegisteredPage) {
  alone([](Side& side) {
    static const Buffer kRegion = side.registered(map_apart(kPage));
    static std::atomic<int> repairs;
    std::signal(SIGSEGV, [](int) { ++repairs, mprotect(kRegion.bytes.data(), kPage, PROT_READ | PROT_WRITE); });
    const Buffer source = side.buffer(8);
    ibv_qp* qp = connected_to_itself(side);
    for (int round = 0; round < 3; ++round) {
      source.word(0) = 100 + round;
      MUST(mprotect(kRegion.bytes.data(), kPage, PROT_NONE));
      Request{IBV_WR_RDMA_WRITE, {source.sge(0, 8)}, kRegion.remote()}.post(qp);
      side.expect_completion();
      ASSERT_EQ(repairs, round);
      EXPECT_EQ(kRegion.word(0)++, 100U + round);
      ASSERT_EQ(repairs, round + 1);
    }
  });
}

// Adds to a counter, one request at a time, on a QP and a CQ that nothing else uses.
struct PostingHandler {
  ibv_qp* qp;
  ibv_send_wr* request;
  std::atomic<int> posted, completed, failed;
} posting;

void post_from_handler(int /*signal*/) {
  const int saved_errno = errno;
  ibv_wc wc{};
  if (ibv_poll_cq(posting.qp->send_cq, 1, &wc) == 1)
    ++(wc.status == IBV_WC_SUCCESS ? posting.completed : posting.failed);
  ibv_send_wr* refused = nullptr;
  if (posting.posted == posting.completed)
    ++(ibv_post_send(posting.qp, posting.request, &refused) == 0 ? posting.posted : posting.failed);
  errno = saved_errno;
}

// The handler interrupts `work`, which is given one QP after another.
void expect_posting_during(bool to_itself, const std::function<void(const Link&, ibv_qp*)>& work) {
  constexpr size_t kOtherQps = 16;
  run_sides({[&](Side& side) {
               const Link link = link_over(side);
               std::vector<ibv_qp*> qps;
               while (qps.size() < kOtherQps) qps.push_back(side.connected_qp({.cq = side.new_cq()}));
               const QpOptions own_cq{.cq = side.new_cq()};
               const Buffer words = side.buffer(16);
               const Remote counter = to_itself ? words.remote() + 8 : link.remote + (kTransferBytes - 8);
               Request add{IBV_WR_ATOMIC_FETCH_AND_ADD, {words.sge(0, 8)}, counter};
               posting.qp = to_itself ? connected_to_itself(side, own_cq) : side.connected_qp(own_cq);
               posting.request = &add.operands(1).wr();
               limit_time();
               std::signal(SIGUSR1, post_from_handler);
               sigevent event{.sigev_signo = SIGUSR1, .sigev_notify = SIGEV_SIGNAL};
               timer_t timer{};
               const itimerspec often{{0, 150'000}, {0, 150'000}};
               MUST(timer_create(CLOCK_MONOTONIC, &event, &timer));
               MUST(timer_settime(timer, 0, &often, nullptr));
               for (size_t turn = 0; posting.completed < 500 && posting.failed == 0; ++turn)
                 work(link, qps[turn % kOtherQps]);
               std::signal(SIGUSR1, SIG_IGN);
               if (posting.posted > posting.completed + posting.failed) side.completion(own_cq.cq);
               EXPECT_EQ(posting.failed, 0);
               EXPECT_EQ(words.word(0), posting.posted - 1U);
               side.meet();
             },
             [&](Side& side) {
               link_over(side);
               for (size_t count = 0; count < kOtherQps + (to_itself ? 0 : 1); ++count) side.connected_qp();
               Waiter{side, Habit::kAlternates}.meet();
             }});
}

TEST(Signals, AHandlerMayPostWhileItsThreadPostsAndPollsElsewhere) {
  for (const bool to_itself : {false, true}) {
    expect_posting_during(to_itself, [](const Link& link, ibv_qp* qp) {
      Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, qp->qp_num % 2 == 0 ? 8 : kPage)}, link.remote}.post(qp);
      ASSERT_EQ(link.completion(qp->send_cq).status, IBV_WC_SUCCESS);
    });
  }
}

TEST(Signals, AHandlerMayPostWhileItsThreadMakesAndDestroysObjects) {
  for (const bool to_itself : {false, true}) {
    expect_posting_during(to_itself, [](const Link& link, ibv_qp*) {
      MUST(ibv_dereg_mr(link.registered(link.local.bytes.first(64)).mr));
      MUST(ibv_destroy_qp(connected_to_itself(link)));
    });
  }
}

}  // namespace
}  // namespace uroce::test
