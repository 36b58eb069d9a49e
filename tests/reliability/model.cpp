// Random sequences of calls against the model. RC_PARAMS="seed=N max_success=M" tries others.
#include "reliability/common.h"
#include "reliability/model_device.h"

namespace uroce::test::model {
namespace {

void compare_batch(Device& device, Model& model, const Batch& batch, uint64_t id, std::chrono::milliseconds patience) {
  const Outcome expected = model.apply(batch.calls, id);
  const Outcome outcome = device.apply(batch, id, expected, patience);
  RC_ASSERT(outcome.accepted == expected.accepted);
  RC_ASSERT(outcome.completions == expected.completions);
  RC_ASSERT(outcome.events == expected.events);
  // No completion tells when an unsignalled request, or a WRITE on UC, has landed.
  if (model.unreported || model.service.type == IBV_QPT_UC) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    eventually([&] {
      Model trial = model;
      return device.wrong_memories(trial).empty() || std::chrono::steady_clock::now() > deadline;
    });
  }
  RC_ASSERT(device.wrong_memories(model) == std::set<size_t>{});
  for (size_t index = 0; index < kQps; ++index) RC_ASSERT(device.state(index) == model.qps.at(index).state);
  RC_ASSERT(device.is_quiet());
}

void compare(Device& device, const std::vector<Batch>& batches, std::chrono::milliseconds patience = kPatience) {
  Model model = device.start_over();
  uint64_t id = 0;
  for (const Batch& wanted : batches) {
    const Batch batch = fitted(wanted, model);
    compare_batch(device, model, batch, id += 100, patience);
    // Until a later request completes, a failure of the QP could still flush it.
    if (model.unreported)
      compare_batch(device, model, {{{Verb::kWrite, batch.calls.front().qp, 0, 0, 0, Flaw::kNone, true}}}, id += 100,
                    patience);
  }
}

void expect_agreement(Device& device, size_t seed) {
  const std::string amount = is_soaking() ? " max_success=100" : " max_success=4";
  setenv("RC_PARAMS", ("seed=" + std::to_string(seed) + amount).c_str(), 0);
  // Shrinking repeats a failure many times. It is hurried and then cut short, so that its result is seen.
  std::optional<std::chrono::steady_clock::time_point> end_of_shrinking;
  EXPECT_TRUE(rc::check([&] {
    const auto batches = *rc::gen::resize(rc::kNominalSize, rc::gen::container<std::vector<Batch>>(any_batch()));
    if (end_of_shrinking && std::chrono::steady_clock::now() > *end_of_shrinking) return;
    try {
      compare(device, batches, end_of_shrinking ? 300ms : kPatience);
    } catch (...) {
      if (!end_of_shrinking) end_of_shrinking = std::chrono::steady_clock::now() + kPatience;
      throw;
    }
  }));
}

// One seed with all QPs in one process, and one for each habit of a second process.
void expect_agreement(const Service& service) {
  alone([&](Side& side) {
    Device device{side, service};
    expect_agreement(device, 1);
  });
  for (const Habit habit : kHabits) {
    if (testing::Test::HasFailure()) return;
    SCOPED_TRACE(testing::PrintToString(habit));
    run_sides({[&](Side& side) {
                 add_idle_thread();
                 Device device{side, service, true};
                 expect_agreement(device, 2 + static_cast<size_t>(habit));
                 side.tell<Job>(nullptr);
               },
               [&](Side& side) { add_idle_thread(), host_odd_qps(side, service, habit); }});
  }
}

TEST(Model, AgreesOnRc) { expect_agreement({IBV_QPT_RC}); }
TEST(Model, AgreesOnRcWithSrqs) { expect_agreement({IBV_QPT_RC, true}); }
TEST(Model, AgreesOnUc) { expect_agreement({IBV_QPT_UC}); }
TEST(Model, AgreesOnUd) { expect_agreement({IBV_QPT_UD}); }
TEST(Model, AgreesOnUdWithSrqs) { expect_agreement({IBV_QPT_UD, true}); }

TEST(Model, AgreesWhenAReceiveHasABadKeyAndIsAlsoTooShort) {
  alone([](Side& side) {
    Device device{side};
    for (const size_t room : {1000, 1023}) {
      const std::vector<Batch> batches{{{{Verb::kReceive, 0, 0, 0, room, Flaw::kLocalKey, true}}},
                                       {{{Verb::kSend, 1, 0, 0, 1024, Flaw::kNone, true}}}};
      EXPECT_NO_THROW(compare(device, batches));
    }
  });
}

}  // namespace
}  // namespace uroce::test::model
