// Checks the model itself: a sample of its sequences on Linux's rxe, where each difference needs an explanation.
#include <sstream>
#include <thread>

#include "reliability/common.h"
#include "reliability/model_device.h"

namespace uroce::test::model {
namespace {

const std::map<std::string, const char*> kExplained{
    {"in ERR; receive: none, not Work Request Flushed Error", "rxe does not flush a receive that is posted in ERR"},
    {"in RTS; event: none, not access error", "rxe raises no event at a responder that refuses a request"},
    {"in RTS; peer's receive: local QP operation error, not local length error; request: remote operation error, not "
     "remote invalid request error",
     "rxe takes a receive that is too short for a malformed one"},
    {"in RTS; post: accepted, not refused", "rxe rounds a queue of 4 receives up to 7, as a device may"},
    {"in RTS; request: local QP operation error, not local protection error",
     "rxe has one status for every failure to read a local buffer"},
};

using Aspects = std::map<std::string, std::string>;

// Leaves out ids and counts, so that one cause always reads the same.
Aspects aspects_of(const Outcome& outcome, size_t qp, const std::function<bool(size_t)>& has_failed) {
  Aspects aspects{{"post", outcome.accepted != 0 ? "accepted" : "refused"},
                  {"event", outcome.events.empty() ? "none" : "access error"},
                  {"state", has_failed(qp) ? "ERR" : "RTS"},
                  {"peer's state", has_failed(qp ^ 1) ? "ERR" : "RTS"},
                  {"request", "none"},
                  {"receive", "none"},
                  {"peer's receive", "none"}};
  for (const auto& [queue, completions] : outcome.completions) {
    aspects[std::string{queue.first == qp ? "" : "peer's "} + (queue.second == kOfReceive ? "receive" : "request")] =
        ibv_wc_status_str(static_cast<ibv_wc_status>(std::get<1>(completions.front())));
  }
  return aspects;
}

// Empty if the device does as the model.
std::string difference(Device& device, Model& model, const Call& call, uint64_t id) {
  const bool had_failed = model.qps.at(call.qp).failed() && call.verb != Verb::kReconnect;
  const Outcome expected = model.apply({&call, 1}, id);
  Outcome outcome = device.apply({{call}}, id, expected, had_failed ? 200ms : 1500ms);
  std::this_thread::sleep_for(2ms);  // For what comes unexpected.
  device.collect(outcome);
  const std::set<size_t> wrong = device.wrong_memories(model);

  std::ostringstream text;
  Aspects wanted = aspects_of(expected, call.qp, [&](size_t qp) { return model.qps.at(qp).failed(); });
  for (const auto& [aspect, found] :
       aspects_of(outcome, call.qp, [&](size_t qp) { return device.state(qp) == IBV_QPS_ERR; })) {
    if (found != wanted[aspect]) text << "; " << aspect << ": " << found << ", not " << wanted[aspect];
  }
  if (text.view().empty() && outcome.completions != expected.completions) text << "; ids or lengths";
  for (const size_t qp : {call.qp, call.qp ^ 1}) {
    if (wrong.contains(qp)) text << (qp == call.qp ? "; memory" : "; peer's memory");
  }
  return text.view().empty() ? "" : (had_failed ? "in ERR" : "in RTS") + text.str();
}

TEST(Model, ASampleDiffersOnRxeOnlyAsExplained) {
  alone([](Side& side) {
    Device device{side};
    std::map<std::string, std::vector<Call>> differences;
    uint64_t calls = 0;
    for (uint64_t seed = 1; seed <= 10; ++seed) {
      Model model = device.start_over();
      for (const Call& untidy : rc::gen::container<std::vector<Call>>(40, any_call())(rc::Random{seed}).value()) {
        Call call = tidied(untidy);
        call.signalled = true;
        const std::string found = difference(device, model, call, ++calls);
        if (found.empty()) continue;
        differences[found].push_back(call);
        model = device.start_over();
      }
    }
    std::cout << calls << " calls\n";
    for (const auto& [found, causes] : differences) {
      const bool is_explained = !side.is_uroce() && kExplained.contains(found);
      EXPECT_TRUE(is_explained) << found << ", first at: " << causes.front();
      if (is_explained) std::cout << causes.size() << " times: " << kExplained.at(found) << '\n';
    }
  });
}

}  // namespace
}  // namespace uroce::test::model
