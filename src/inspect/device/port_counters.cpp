#include "inspect/device/port_counters.h"

#include <nlohmann/json.hpp>

#include "engine/loopback.h"
#include "inspect/admin/admin_socket.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

using Json = nlohmann::ordered_json;

// The data counters are in words of four bytes, as on every card.
std::map<std::string, uint64_t> own_port_counters(Runtime* runtime, Endpoint port) {
  using enum diag::Counter;
  diag::Counters traffic;
  diag::Counters wire;
  uint64_t times_down = 0;
  uint64_t bad_pkeys = 0;
  if (runtime != nullptr) {
    traffic.add(runtime->qp_counters().by_port()[{port.device, port.port}]);
    if (port == engine::kNetdevPort) wire.add(runtime->wire().counters());
    times_down = port.device < devices().size() ? devices()[port.device].times_unplugged(port.port) : 0;
    bad_pkeys = runtime->engine().header().ports.at(port.device)[port.port].bad_pkeys;
  }
  return {
      {"port_xmit_data", (traffic.of(kBytesSent) + traffic.of(kBytesServed)) / 4},
      {"port_rcv_data", (traffic.of(kBytesReceived) + traffic.of(kBytesFetched)) / 4},
      {"port_xmit_packets", traffic.of(kMessagesSent) + traffic.of(kFurtherPacketsOfMessages) + traffic.of(kResent)},
      {"port_rcv_packets", traffic.of(kPacketsOfMessagesReceived)},
      {"port_rcv_errors", wire.of(kMalformed) + wire.of(kBadIcrc)},
      {"port_rcv_constraint_errors", bad_pkeys},
      {"link_downed", times_down},
      {"port_xmit_discards", 0},
      {"port_xmit_wait", 0},
      {"symbol_error", 0}};
}

}  // namespace

std::string own_port_counters_text(Runtime& runtime, Endpoint port) {
  return Json(own_port_counters(&runtime, port)).dump();
}

Words port_counter_names() {
  Words names;
  for (const auto& [name, zero] : own_port_counters(nullptr, {})) names.push_back(name);
  return names;
}

std::map<std::string, uint64_t> port_counters(Endpoint port) {
  std::map<std::string, uint64_t> totals = own_port_counters(nullptr, port);
  const ControlReleased for_our_own_answer{control_mutex()};
  for (const auto& [pid, text, user] : admin::ask_all(fmt::format("port {} {}", port.device, port.port))) {
    const Json counters = Json::parse(text.value_or(""), nullptr, false);
    for (auto& [name, total] : totals) total += counters.is_object() ? counters.value(name, uint64_t{0}) : 0;
  }
  return totals;
}

}  // namespace uroce::verbs
