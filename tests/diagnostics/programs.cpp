// Random programs that are correct by construction draw no finding and move the right bytes. Each becomes wrong by one
// small change, which --strict must find.
#include <random>

#include "diagnostics/races.h"

namespace uroce::test {
namespace {

constexpr size_t kSlots = 5;
constexpr size_t kSlotBytes = 2048;
constexpr size_t kReceivesAt = 64 << 10;
constexpr size_t kMostSteps = 60;

struct Step {
  enum class Kind : uint8_t { kPost, kWait, kFill };
  Kind kind;
  size_t qp = 0;
  size_t local = 0;
  ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE;
  size_t remote = 0;
  uint32_t length = 0;
  unsigned flags = 0;
  // The rule that finds it if this wait or fence is left out. Null if that might do no harm, or leave no trace.
  const char* guards_against = nullptr;

  bool fetches() const { return opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD; }
  bool is_one_sided() const { return opcode != IBV_WR_SEND; }
  bool shares_local(const Step& other) const { return local == other.local && (fetches() || other.fetches()); }
  bool shares_remote(const Step& other) const {
    return is_one_sided() && other.is_one_sided() && remote == other.remote &&
           (opcode != IBV_WR_RDMA_READ || other.opcode != IBV_WR_RDMA_READ);
  }
};
using Program = std::vector<Step>;

// Chooses each step freely, and then puts in the waits and fences that the specification asks for.
class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {
    for (size_t steps = 0; steps < kMostSteps; ++steps) random_() % 4 == 0 ? fill() : post();
    wait(0, nullptr);
    wait(1, nullptr);
  }
  Program program;

 private:
  void wait(size_t qp, const char* guards_against) {
    program.push_back({.kind = Step::Kind::kWait, .qp = qp, .guards_against = guards_against});
    outstanding_.at(qp).clear();
    unfenced_.at(qp).clear();
    may_have_polled_.at(1 - qp) = !unfenced_.at(1 - qp).empty();
  }

  void fill() {
    const size_t slot = random_() % kSlots;
    for (const size_t qp : {0, 1}) {
      const auto users = std::ranges::count(outstanding_.at(qp), slot, &Step::local);
      if (users == 0) continue;
      const Step& user = *std::ranges::find(outstanding_.at(qp), slot, &Step::local);
      const bool is_watched = users == 1 && (user.fetches() || (user.flags & IBV_SEND_SIGNALED) != 0) &&
                              std::ranges::count(outstanding_.at(1 - qp), slot, &Step::local) == 0 &&
                              was_last(user, qp);
      wait(qp, !is_watched ? nullptr : (user.fetches() ? "fetch-buffer-changed" : "send-buffer-changed"));
    }
    program.push_back({.kind = Step::Kind::kFill, .local = slot});
  }

  bool was_last(const Step& step, size_t qp) const {
    return program.back().kind == Step::Kind::kPost && program.back().qp == qp && &step == &outstanding_.at(qp).back();
  }

  void post() {
    constexpr std::array kOpcodes{IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND};
    Step step{Step::Kind::kPost, random_() % 2, random_() % kSlots, kOpcodes.at(random_() % kOpcodes.size()),
              random_() % kSlots};
    step.length = step.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 16 + random_() % (kSlotBytes - 16);
    step.flags = random_() % 2 == 0 ? IBV_SEND_SIGNALED : 0;

    const auto& others = outstanding_.at(1 - step.qp);
    const auto conflicts = [&](const Step& other) { return step.shares_local(other) || step.shares_remote(other); };
    if (std::ranges::any_of(others, conflicts)) {
      const bool is_plain = was_last(others.back(), 1 - step.qp) && conflicts(others.back()) &&
                            std::max(step.length, others.back().length) > 8;
      wait(1 - step.qp, is_plain ? "unordered-access" : nullptr);
    }
    auto& unfenced = unfenced_.at(step.qp);
    if (std::ranges::any_of(unfenced, [&](const Step& earlier) {
          return (!step.fetches() && step.shares_local(earlier)) ||
                 (earlier.opcode == IBV_WR_RDMA_READ && step.shares_remote(earlier));
        })) {
      step.flags |= IBV_SEND_FENCE;
      step.guards_against = std::exchange(may_have_polled_.at(step.qp), false) ? nullptr : "missing-fence";
      unfenced.clear();
    }
    if (step.fetches()) unfenced.push_back(step);
    outstanding_.at(step.qp).push_back(step);
    program.push_back(step);
  }

  std::mt19937_64 random_;
  std::array<std::vector<Step>, 2> outstanding_;
  std::array<std::vector<Step>, 2> unfenced_;  // The READs and atomics since the last fence.
  std::array<bool, 2> may_have_polled_{};      // Their completions, while waiting for the other QP.
};

// The slots of both sides, had each step been carried out at once.
struct Slots {
  Bytes local = pattern(1, kSlots* kSlotBytes);
  Bytes remote = pattern(2, kSlots* kSlotBytes);

  void apply(const Step& step) {
    uint8_t* here = &local[step.local * kSlotBytes];
    uint8_t* there = &remote[step.remote * kSlotBytes];
    if (step.kind == Step::Kind::kFill) std::ranges::for_each(here, here + 8, [](uint8_t& byte) { ++byte; });
    if (step.kind != Step::Kind::kPost || !step.is_one_sided()) return;
    step.fetches() ? std::copy_n(there, step.length, here) : std::copy_n(here, step.length, there);
    if (step.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) ++*reinterpret_cast<uint64_t*>(there);
  }
};

void play(const Pair& pair, const Program& program) {
  const std::array qps{pair.qp, pair.other_qp};
  for (const Step& step : program) {
    const size_t local = step.local * kSlotBytes;
    if (step.kind == Step::Kind::kFill) {
      for (uint8_t& byte : pair.local.bytes.subspan(local, 8)) ++byte;
    } else if (step.kind == Step::Kind::kPost) {
      Request request{step.opcode, {pair.local.sge(local, step.length)}, pair.remote + step.remote * kSlotBytes};
      if (step.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.operands(1);
      request.flags(step.flags).post(qps.at(step.qp));
    } else {
      Request{IBV_WR_RDMA_WRITE}.id(1).post(qps.at(step.qp));
      while (pair.expect_completion().wr_id != 1) continue;
    }
  }
}

// Each message has a place of its own.
void take_messages(const Pair& pair, const Program& program) {
  size_t offset = kReceivesAt;
  for (const Step& step : program) {
    if (step.kind == Step::Kind::kPost && !step.is_one_sided())
      receive(step.qp == 0 ? pair.qp : pair.other_qp,
              {pair.local.sge(std::exchange(offset, offset + kSlotBytes), kSlotBytes)});
  }
  pair.meet();
  pair.meet();
}

TEST(Programs, ThatAreCorrectDrawNothingAndMoveTheRightBytes) {
  for (uint64_t seed = 1; seed <= 30; ++seed) {
    SCOPED_TRACE(seed);
    const Program program = Generator{seed}.program;
    Slots slots;
    for (const Step& step : program) slots.apply(step);
    Variables variables = std::array{kStrict, kChaos, kStrictChaos}.at(seed % 3);
    const std::string seed_text = std::to_string(seed);
    variables.emplace_back("UROCE_SEED", seed_text.c_str());
    run_pair(
        variables,
        [&](Pair& pair) {
          pair.meet();
          play(pair, program);
          EXPECT_TRUE(holds(pair.local.bytes.first(slots.local.size()), slots.local));
          expect_nothing_said();
          pair.meet();
        },
        [&](Pair& pair) {
          take_messages(pair, program);
          EXPECT_TRUE(holds(pair.local.bytes.first(slots.remote.size()), slots.remote));
          expect_nothing_said();
        });
  }
}

TEST(Programs, ThatLackOneFenceOrWaitAreFoundOut) {
  std::map<std::string, int> mutations;
  for (uint64_t seed = 1; seed <= 12; ++seed) {
    const Program correct = Generator{seed}.program;
    for (size_t index = 0; index < correct.size(); ++index) {
      const char* rule = correct[index].guards_against;
      if (rule == nullptr || mutations[rule] >= 10) continue;
      SCOPED_TRACE(testing::Message{} << "seed " << seed << ", step " << index);
      ++mutations[rule];
      Program program = correct;
      program[index].flags &= ~unsigned{IBV_SEND_FENCE};
      if (program[index].kind == Step::Kind::kWait) program.erase(program.begin() + static_cast<ptrdiff_t>(index));
      run_pair(
          kStrict,
          [&](Pair& pair) {
            expect_found(rule, {}, [&] {
              pair.tell(true);
              pair.meet();
              play(pair, program);
              pair.meet();
            });
            pair.tell(false);
          },
          [&](Pair& pair) {
            while (pair.hear<bool>()) take_messages(pair, program);
          });
    }
  }
  EXPECT_EQ(mutations.size(), 4U);
}

}  // namespace
}  // namespace uroce::test
