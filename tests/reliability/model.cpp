// Random sequences of calls against the model. RC_PARAMS="seed=N max_success=M" tries others.
#include "reliability/common.h"
#include "reliability/model_device.h"

namespace uroce::test::model {
namespace {

void compare(Device& device, const std::vector<Call>& calls) {
  Model model = device.start_over();
  uint64_t id = 0;
  for (const Call& untidy : calls) {
    Call call = tidied(untidy);
    // On the wire, nothing tells when an unsignalled request is over.
    call.signalled = call.signalled || is_on_wire();
    const Outcome expected = model.apply(call, ++id);
    const Outcome outcome = device.apply(call, id, expected);
    RC_ASSERT(outcome.accepted == expected.accepted);
    RC_ASSERT(outcome.completions == expected.completions);
    RC_ASSERT(outcome.access_errors == expected.access_errors);
    device.settle_undefined_bytes(model);
    for (size_t index = 0; index < kQps; ++index) {
      RC_ASSERT(device.has_failed(index) == model.qps.at(index).failed);
      RC_ASSERT(static_cast<bool>(holds(device.memory.at(index).bytes, model.qps.at(index).memory)));
    }
    RC_ASSERT(device.is_quiet());
  }
}

TEST(Model, AgreesOnCompletionsEventsAndMemory) {
  alone([](Side& side) {
    setenv("RC_PARAMS", is_soaking() ? "seed=1 max_success=1000" : "seed=1 max_success=40 max_size=60", 0);
    Device device{side};
    EXPECT_TRUE(rc::check([&] { compare(device, *rc::gen::container<std::vector<Call>>(any_call())); }));
  });
}

TEST(Model, AgreesWhenAReceiveHasABadKeyAndIsAlsoTooShort) {
  alone([](Side& side) {
    Device device{side};
    for (const size_t room : {1000, 1023}) {
      const std::vector<Call> calls{{Verb::kReceive, 0, 0, 0, room, Flaw::kLocalKey, true},
                                    {Verb::kSend, 1, 0, 0, 1024, Flaw::kNone, true}};
      EXPECT_NO_THROW(compare(device, calls));
    }
  });
}

}  // namespace
}  // namespace uroce::test::model
