#include "verbs/answers.h"

#include <nlohmann/json.hpp>

#include "fault/injector.h"
#include "inquiry/inquiry.h"
#include "nic/failure.h"
#include "nic/loopback.h"
#include "nic/names.h"
#include "verbs/incidents.h"
#include "verbs/mr.h"
#include "verbs/process.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

using Json = nlohmann::ordered_json;
using diag::Counter;

Json fill(uint64_t used, uint64_t limit) { return {{"used", used}, {"limit", limit}}; }

Json counters_of(const diag::Tally& tally, Counter first, Counter last) {
  Json counters;
  for (auto index = static_cast<size_t>(first); index <= static_cast<size_t>(last); ++index) {
    if (!diag::kCounterNames[index].empty())
      counters[std::string{diag::kCounterNames[index]}] = tally.of(static_cast<Counter>(index));
  }
  return counters;
}

Json describe(Device& device) {
  const Usage& used = device.usage();
  const Profile& most = device.profile();
  return {{"name", device.name},
          {"state", device.has_failed() ? "FAILED" : (device.is_up(1) ? "ACTIVE" : "DOWN")},
          {"objects",
           {{"pd", fill(used.pds, most.max_pd)},
            {"mr", fill(used.mrs, most.max_mr)},
            {"mw", fill(used.mws, most.max_mw)},
            {"ah", fill(used.ahs, most.max_ah)},
            {"cq", fill(used.cqs, most.max_cq)},
            {"qp", fill(used.qps, most.max_qp)},
            {"srq", fill(used.srqs, most.max_srq)}}}};
}

struct Registered {
  uint64_t shared = 0;
  uint64_t copied = 0;

  // Partial pages are always copied, so a few such bytes do not make a mixture.
  const char* tier() const {
    if (shared == 0) return copied == 0 ? "none" : "copied";
    return copied <= shared / 4 ? "shared" : "mixed";
  }
};

Json describe(Adapter& adapter, const nic::QpContext& qp, const Registered& memory) {
  const bool connected = qp.type != IBV_QPT_UD && qp.state >= IBV_QPS_RTR && qp.attr.dest_qp_num != 0;
  const std::string failure = nic::last_failure(adapter.nic().segment(), qp.qpn.index());
  auto* queues = dynamic_cast<Qp*>(qp.attendee);
  const nic::ReceiveQueue* receives = queues != nullptr ? queues->receives() : nullptr;
  return {
      {"qpn", qp.qpn.raw()},
      {"order", qp.order},
      {"type", nic::name_of(qp.type)},
      {"state", nic::name_of(qp.state.load())},
      {"device", devices().at(qp.route.from.device).name},
      {"peer", connected ? Json{{"qpn", qp.attr.dest_qp_num}, {"gid", qp.route.header.destination.text()}} : Json()},
      {"transport", qp.route.on_wire || qp.on_wire ? "wire" : "memory"},
      {"memory", memory.tier()},
      {"send_queue",
       queues != nullptr ? fill(queues->sender().queue().occupied(), queues->sender().queue().depth()) : Json()},
      {"receive_queue", receives != nullptr ? fill(receives->outstanding(), receives->max_wr()) : Json()},
      {"counters", counters_of(adapter.meters().of(qp), Counter::kMessagesSent, Counter::kResent)},
      {"last_error", failure.empty() ? Json() : Json(failure)}};
}

Json describe(Adapter& adapter) {
  std::map<PdId, Registered> registered;
  adapter.objects().for_each<Mr>([&](const Mr& mr) {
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
               {"wire", counters_of(adapter.wire().counters(), Counter::kSent, Counter::kCmBacklogFull)}};
  for (Device& device : devices()) process["devices"].push_back(describe(device));
  adapter.objects().for_each<Srq>(
      [&](Srq& srq) { process["srqs"].push_back(fill(srq.queue().outstanding(), srq.queue().max_wr())); });
  adapter.meters().read_all();
  adapter.meters().for_each_qp(
      [&](const nic::QpContext& qp) { process["qps"].push_back(describe(adapter, qp, registered[qp.pd])); });
  for (const auto& [text, fired] : fault::injector().times_fired())
    process["faults"].push_back({{"fault", text}, {"fired", fired}});
  return process;
}

// The data counters are in words of four bytes, as on every card.
std::map<std::string, uint64_t> own_port_counters(Adapter* adapter, Endpoint port) {
  using enum Counter;
  diag::Tally traffic;
  diag::Tally wire;
  uint64_t times_down = 0;
  uint64_t bad_pkeys = 0;
  if (adapter != nullptr) {
    traffic.add(adapter->meters().by_port()[{port.device, port.port}]);
    if (port == nic::kNetdevPort) wire.add(adapter->wire().counters());
    times_down = adapter->nic().segment().ports.at(port.device)[port.port].times_down;
    bad_pkeys = adapter->nic().segment().ports.at(port.device)[port.port].bad_pkeys;
  }
  return {{"port_xmit_data", (traffic.of(kBytesSent) + traffic.of(kBytesServed)) / 4},
          {"port_rcv_data", (traffic.of(kBytesReceived) + traffic.of(kBytesFetched)) / 4},
          {"port_xmit_packets", traffic.of(kMessagesSent) + traffic.of(kFurtherSegments) + traffic.of(kResent)},
          {"port_rcv_packets", traffic.of(kSegmentsReceived)},
          {"port_rcv_errors", wire.of(kMalformed) + wire.of(kBadIcrc)},
          {"port_rcv_constraint_errors", bad_pkeys},
          {"link_downed", times_down},
          {"port_xmit_discards", 0},
          {"port_xmit_wait", 0},
          {"symbol_error", 0}};
}

std::string inject(Adapter& adapter, std::string_view seed_and_faults) {
  const size_t space = seed_and_faults.find(' ');
  const std::vector<fault::Spec> specs = fault::parse_faults(seed_and_faults.substr(space + 1));
  Words names;
  for (const Device& device : devices()) names.emplace_back(device.name);
  fault::check_targets(specs, names, devices().front().profile().phys_port_cnt);
  fault::injector().add(specs, parse_unsigned(seed_and_faults.substr(0, space)).value_or(0), false);

  run_incidents(adapter);
  const bool needs_packets = std::ranges::any_of(specs, [](const fault::Spec& spec) {
    return spec.kind == fault::Kind::kDuplicate || spec.kind == fault::Kind::kReorder;
  });
  return needs_packets && !adapter.wire().active()
             ? "it has no packets to repeat or reorder; start it with --transport wire"
             : "done";
}

}  // namespace

std::string answer(Adapter& adapter, std::string_view question) {
  const Words words = split_words(question);
  try {
    if (question == "stat") return describe(adapter).dump(-1, ' ', false, Json::error_handler_t::replace);
    if (question.starts_with("inject ")) return inject(adapter, question.substr(question.find(' ') + 1));
    if (words.size() == 3 && words[0] == "port") {
      const Endpoint port{static_cast<uint8_t>(std::stoi(words[1])), static_cast<uint8_t>(std::stoi(words[2]))};
      return Json(own_port_counters(&adapter, port)).dump();
    }
    if (question != "clear") return "it runs an older uroce";
    fault::injector().clear();
    bring_ports_up(adapter);
    return "done";
  } catch (const std::exception& error) {
    return error.what();
  }
}

Words port_counter_names() {
  Words names;
  for (const auto& [name, zero] : own_port_counters(nullptr, {})) names.push_back(name);
  return names;
}

std::map<std::string, uint64_t> port_counters(Endpoint port) {
  std::map<std::string, uint64_t> totals = own_port_counters(nullptr, port);
  const ControlReleased for_our_own_answer;
  for (const auto& [pid, text] : host::ask_all(fmt::format("port {} {}", port.device, port.port))) {
    const Json counters = Json::parse(text.value_or(""), nullptr, false);
    for (auto& [name, total] : totals) total += counters.is_object() ? counters.value(name, uint64_t{0}) : 0;
  }
  return totals;
}

}  // namespace uroce::verbs
