#include "inspect/device/stat.h"

#include <nlohmann/json.hpp>

#include "engine/failure.h"
#include "engine/names.h"
#include "inspect/fault/injector.h"
#include "verbs/mr.h"
#include "verbs/process.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

using Json = nlohmann::ordered_json;
using diag::Counter;

Json fill(uint64_t used, uint64_t limit) { return {{"used", used}, {"limit", limit}}; }

Json counters_of(const diag::Counters& counters, Counter first, Counter last) {
  Json json;
  for (auto index = static_cast<size_t>(first); index <= static_cast<size_t>(last); ++index) {
    if (!diag::kCounterNames[index].empty())
      json[std::string{diag::kCounterNames[index]}] = counters.of(static_cast<Counter>(index));
  }
  return json;
}

Json describe(Device& device) {
  const Usage& used = device.usage();
  const Profile& most = device.profile();
  return {{"name", device.name},
          {"state", device.has_failed() ? "FAILED" : (device.is_up(1) ? "ACTIVE" : "DOWN")},
          {"objects",
           {{"pd", fill(used.of(Resource::kPd), most.max_pd)},
            {"mr", fill(used.of(Resource::kMr), most.max_mr)},
            {"mw", fill(used.of(Resource::kMw), most.max_mw)},
            {"ah", fill(used.of(Resource::kAh), most.max_ah)},
            {"cq", fill(used.of(Resource::kCq), most.max_cq)},
            {"qp", fill(used.of(Resource::kQp), most.max_qp)},
            {"srq", fill(used.of(Resource::kSrq), most.max_srq)}}}};
}

struct Registered {
  uint64_t shared = 0;
  uint64_t copied = 0;

  // Partial pages are always copied, so a few such bytes do not make a mixture.
  const char* kind() const {
    if (shared == 0) return copied == 0 ? "none" : "copied";
    return copied <= shared / 4 ? "shared" : "mixed";
  }
};

Json describe(Runtime& runtime, const engine::QpContext& qp, const Registered& memory) {
  const bool connected = !engine::has_many_peers(qp.type) && qp.state >= IBV_QPS_RTR && qp.attr.dest_qp_num != 0;
  const std::string failure = engine::last_failure(runtime.engine().self(), qp);
  auto* queues = dynamic_cast<Qp*>(qp.handler);
  const engine::ReceiveQueue* receives = queues != nullptr ? queues->receives() : nullptr;
  return {
      {"qpn", qp.qpn.raw()},
      {"order", qp.order},
      {"type", engine::name_of(qp.type)},
      {"state", engine::name_of(qp.state.load())},
      {"device", devices().at(qp.route.from.device).name},
      {"peer", connected ? Json{{"qpn", qp.attr.dest_qp_num}, {"gid", qp.route.header.destination.text()}} : Json()},
      {"transport", qp.shared.on_wire != 0 || (qp.type != engine::kDci && qp.route.on_wire) ? "wire" : "memory"},
      {"memory", memory.kind()},
      {"send_queue",
       queues != nullptr ? fill(queues->sender().queue().occupied(), queues->sender().queue().depth()) : Json()},
      {"receive_queue", receives != nullptr ? fill(receives->outstanding(), receives->max_wr()) : Json()},
      {"counters", counters_of(runtime.qp_counters().of(qp), Counter::kMessagesSent, Counter::kResent)},
      {"last_error", failure.empty() ? Json() : Json(failure)}};
}

}  // namespace

std::string describe_process(Runtime& runtime) {
  std::map<PdId, Registered> registered;
  runtime.objects().for_each<Mr>([&](const Mr& mr) {
    Registered& total = registered[mr.protection()];
    total.shared += mr.shared_bytes();
    total.copied += std::min<uint64_t>(mr.length, uint64_t{1} << 48) - mr.shared_bytes();
  });
  Json process{{"command", program_invocation_short_name},
               {"profile", devices().front().profile().name},
               {"devices", Json::array()},
               {"srqs", Json::array()},
               {"qps", Json::array()},
               {"faults", Json::array()},
               {"wire", counters_of(runtime.wire().counters(), Counter::kSent, Counter::kCmBacklogFull)}};
  for (Device& device : devices()) process["devices"].push_back(describe(device));
  runtime.objects().for_each<Srq>(
      [&](Srq& srq) { process["srqs"].push_back(fill(srq.queue().outstanding(), srq.queue().max_wr())); });
  runtime.qp_counters().read_all();
  runtime.qp_counters().for_each_qp(
      [&](const engine::QpContext& qp) { process["qps"].push_back(describe(runtime, qp, registered[qp.pd])); });
  for (const auto& [text, fired] : fault::injector().times_fired())
    process["faults"].push_back({{"fault", text}, {"fired", fired}});
  return process.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace uroce::verbs
