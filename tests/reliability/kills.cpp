// A hub takes checked messages from a steady peer and from one victim after another, all through one SRQ and one CQ.
// Each victim is stopped or killed at a random moment, and on the wire so is the holder of the port.
#include <sys/mman.h>
#include <sys/prctl.h>

#include <cstring>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "reliability/common.h"

namespace uroce::test {
namespace {

constexpr uint32_t kReceives = 32;
constexpr size_t kLongest = 6000;
constexpr size_t kGuardBytes = 64;
constexpr size_t kSlotBytes = kLongest + kGuardBytes;
constexpr uint8_t kGuard = 0x5a;
constexpr uint64_t kOwnRequest = UINT64_MAX;

struct Contact {
  QpAddress address;
  Remote source;
};

// Shared by all the processes. Turns count victims from 1.
struct Board {
  Contact hub, victim;
  std::atomic<uint32_t> turn_of_victim_contact, turn_of_hub_contact, turn_heard, turn_killed, turn_cleared;
  std::atomic<uint64_t> steady_messages;
  std::atomic<bool> over;
};

// A connection's nth message is a stretch of this.
const Bytes kSource = pattern(7, 2 * kLongest);
size_t start_of(uint64_t nth) { return nth * 61 % kLongest; }
size_t length_of(uint64_t nth) { return 1 + nth * 2'654'435'761 % (nth % 2 == 0 ? kLongest : 50); }

Buffer source_buffer(const Side& side) {
  const Buffer source = side.buffer(kSource.size());
  source.put(0, kSource);
  return source;
}

void send_nth(const Side& side, ibv_qp* qp, const Buffer& source, uint64_t nth) {
  Request{IBV_WR_SEND_WITH_IMM, {source.sge(start_of(nth), length_of(nth))}}.immediate(nth).post(qp);
  const ibv_wc wc = side.completion();
  if (wc.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(wc.status));
}

void wait_for(const char* what, const std::function<bool()>& condition) {
  if (!eventually([&] { return condition() || (sched_yield(), false); }))
    throw std::runtime_error(std::string{"waited in vain for "} + what);
}

class Hub {
 public:
  Hub(Side& side, Board& board) : side_(side), board_(board) {
    std::ranges::fill(memory_, kGuard);
    inbox_ = side.registered(memory_.subspan(kGuardBytes, kReceives * kSlotBytes));
    for (uint64_t slot = 0; slot < kReceives; ++slot) post(slot);
    steady_ = side.connected_qp({.srq = srq_});
  }

  void run() {
    wait_for("the steady peer", [&] { return poll(), board_.steady_messages > 100; });
    std::pair<long, long> after_first{};
    for (uint32_t turn = 1; serve(turn); ++turn) {
      if (turn == 1) {
        const auto forgotten = std::chrono::steady_clock::now() + 200ms;
        wait_for("the first victim to be forgotten",
                 [&] { return poll(), std::chrono::steady_clock::now() > forgotten; });
        after_first = footprint();
      }
      board_.turn_cleared = turn;
    }
    // No receive is lost: each can still be filled.
    reposting_ = false;
    wait_for("every receive", [&] { return poll(), posted_.empty(); });
    side_.tell('s');
    EXPECT_TRUE(footprint_falls_to(after_first));
    EXPECT_EQ(std::ranges::count(memory_.first(kGuardBytes), kGuard), kGuardBytes);
    EXPECT_EQ(std::ranges::count(memory_.last(kGuardBytes), kGuard), kGuardBytes);
  }

 private:
  bool serve(uint32_t turn) {
    wait_for("a victim", [&] { return poll(), board_.turn_of_victim_contact == turn || board_.over; });
    if (board_.over) return false;
    ibv_qp* qp = side_.new_qp({.srq = srq_});
    side_.connect(qp, board_.victim.address);
    board_.hub.address = side_.address_of(qp);
    board_.turn_of_hub_contact = turn;
    wait_for("the kill", [&] {
      poll();
      if (next_[qp->qp_num] > 0) board_.turn_heard = turn;
      if (next_[qp->qp_num] > 0 && !reading_) read_from_victim(qp);
      return board_.turn_killed == turn;
    });
    dying_ = true;
    MUST(move_to(qp, IBV_QPS_ERR));
    side_.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    wait_for("the READ to be flushed", [&] { return poll(), !reading_; });
    // The steady peer may never let the CQ run empty.
    for (uint32_t left = kReceives; left > 0; --left) poll();
    next_.erase(qp->qp_num);
    MUST(ibv_destroy_qp(qp));
    dying_ = false;
    return true;
  }

  void read_from_victim(ibv_qp* qp) {
    fetched_.put(0, Bytes(kLongest));
    Request{IBV_WR_RDMA_READ, {fetched_.sge(0, kLongest)}, board_.victim.source}.id(kOwnRequest).post(qp);
    reading_ = true;
  }

  void post(uint64_t slot) {
    inbox_.put(slot * kSlotBytes, Bytes(kLongest, kGuard));
    receive(srq_, {inbox_.sge(slot * kSlotBytes, kLongest)}, slot);
    posted_.insert(slot);
  }

  static void require(bool condition, const char* what) {
    if (!condition) throw std::runtime_error(what);
  }

  void poll() {
    ibv_wc wc{};
    if (ibv_poll_cq(side_.cq, 1, &wc) == 0) return;
    const bool succeeded = wc.status == IBV_WC_SUCCESS;
    require(succeeded || wc.qp_num != steady_->qp_num, "the steady connection failed");
    if (wc.wr_id == kOwnRequest) {
      require(std::exchange(reading_, false), "a READ completed twice");
      require(succeeded || wc.status == IBV_WC_WR_FLUSH_ERR || wc.status == IBV_WC_RETRY_EXC_ERR,
              "a dead peer refused a READ");
      require(!succeeded || std::equal(kSource.begin(), kSource.begin() + kLongest, fetched_.bytes.begin()),
              "a READ fetched wrong bytes");
      return;
    }
    require(posted_.erase(wc.wr_id) == 1, "a receive completed twice");
    require(succeeded || (dying_ && wc.status == IBV_WC_WR_FLUSH_ERR), "a receive failed");
    if (succeeded) {
      const uint64_t nth = next_[wc.qp_num]++;
      require(wc.imm_data == nth && wc.byte_len == length_of(nth), "a message was lost or doubled");
      Bytes expected(kSlotBytes, kGuard);
      std::memcpy(expected.data(), &kSource[start_of(nth)], wc.byte_len);
      require(inbox_.copy(wc.wr_id * kSlotBytes, kSlotBytes) == expected,
              "a byte of a message, or beside it, is wrong");
      if (wc.qp_num == steady_->qp_num) ++board_.steady_messages;
    }
    if (reposting_) post(wc.wr_id);
  }

  Side& side_;
  Board& board_;
  std::span<uint8_t> memory_ = map_pages(kReceives * kSlotBytes + 2 * kGuardBytes);
  Buffer inbox_{};
  Buffer fetched_ = side_.buffer(kLongest);
  ibv_srq* srq_ = side_.new_srq(kReceives);
  ibv_qp* steady_ = nullptr;
  std::set<uint64_t> posted_;
  std::map<uint32_t, uint64_t> next_;

  bool reading_ = false;
  bool dying_ = false;
  bool reposting_ = true;
};

void be_steady(const Lines& lines) {
  const Side side{lines};
  const Buffer source = source_buffer(side);
  ibv_qp* qp = side.connected_qp();
  std::thread{[&] { side.hear<char>(), _exit(0); }}.detach();
  for (uint64_t nth = 0;; ++nth) send_nth(side, qp, source, nth), std::this_thread::sleep_for(50us);
}

[[noreturn]] void be_victim(const Lines& lines, Board& board, uint32_t turn) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const Side side{lines};
  const Buffer source = source_buffer(side);
  ibv_qp* qp = side.new_qp();
  board.victim = {side.address_of(qp), source.remote()};
  board.turn_of_victim_contact = turn;
  wait_for("the hub", [&] { return board.turn_of_hub_contact == turn; });
  side.connect(qp, board.hub.address);
  for (uint64_t nth = 0;; ++nth) send_nth(side, qp, source, nth);
}

void strike(const Lines& lines, Board& board) {
  std::mt19937 random{1};
  for (uint32_t turn = 1; turn <= (is_soaking() ? 1100U : 30U); ++turn) {
    SCOPED_TRACE(turn);
    const pid_t victim = fork();
    if (victim == 0) be_victim(lines, board, turn);
    wait_for("the victim's first message", [&] { return board.turn_heard == turn; });
    for (unsigned stops = random() % 3; stops > 0; --stops) {
      std::this_thread::sleep_for(1us * (random() % 300));
      kill(victim, SIGSTOP);
      waitpid(victim, nullptr, WUNTRACED);
      wait_for("progress beside a stopped peer",
               [&, before = board.steady_messages.load()] { return board.steady_messages > before + 2; });
      if (stops > 1 || random() % 2 == 0) kill(victim, SIGCONT);
    }
    std::this_thread::sleep_for(1us * (random() % 300));
    if (is_on_wire() && turn % 10 == 0) kill_port_holders();
    kill(victim, SIGKILL);
    EXPECT_EQ(status_of(victim), SIGKILL);
    board.turn_killed = turn;
    wait_for("the hub to clear up", [&] { return board.turn_cleared == turn; });
  }
  board.over = true;
}

TEST(Kills, LeaveTheSurvivorsWhole) {
  if (is_on_wire() && std::getenv("HOST_A") == nullptr)
    GTEST_SKIP() << "it kills the port's holder, so it needs scripts/two-hosts";
  auto& board = shared_with_children<Board>();
  run_processes({[&](const Lines& lines) {
                   Side side{lines};
                   Hub{side, board}.run();
                 },
                 be_steady, [&](const Lines& lines) { strike(lines, board); }});
}

TEST(Kills, TheFirstAndLastPacketsOfASenderAreCaptured) {
  const QpOptions datagrams{.type = IBV_QPT_UD};
  run_processes({[&](const Lines& lines) {
                   const std::string file = "/proc/self/fd/" + std::to_string(memfd_create("capture", 0));
                   setenv("UROCE_PCAP", file.c_str(), 1);
                   Side side{lines};
                   const Link link = link_up(side, datagrams, 1);
                   std::vector<uintmax_t> sizes;
                   for (int round = 0; round < 3; ++round) {
                     receive(link.qp, {link.local.sge(0, kGrhBytes)});
                     link.tell(getpid());
                     link.expect_completion();
                     sizes.push_back(std::filesystem::file_size(file));
                   }
                   EXPECT_THAT(sizes, testing::ElementsAre(106, 188, 270));  // A header of 24 bytes, and 82 a packet.
                 },
                 [&](const Lines& lines) {
                   Side side{lines};
                   const Link link = link_up(side, datagrams, 2);
                   for (int round = 0; round < 3; ++round) {
                     const auto receiver = link.hear<pid_t>();
                     if (const pid_t sender = getpid(); round == 2 && fork() == 0) {
                       eventually([&] { return getppid() != sender; });
                       _exit(kill(receiver, SIGCONT));
                     }
                     if (round == 2) kill(receiver, SIGSTOP), std::this_thread::sleep_for(kQuietTime);
                     link.datagram({}).post(link.qp);
                     link.expect_completion();
                   }
                   raise(SIGKILL);
                 }});
}

}  // namespace
}  // namespace uroce::test
