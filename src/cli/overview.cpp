#include "cli/overview.h"

#include <fmt/format.h>

#include "inspect/admin/admin_socket.h"

namespace uroce::cli {
namespace {

double sum_of(const Overview& qp, std::initializer_list<const char*> counters) {
  double sum = 0;
  for (const char* name : counters) sum += qp.at("counters").at(name).get<double>();
  return sum;
}

double messages_of(const Overview& qp) { return sum_of(qp, {"messages_sent", "messages_received"}); }
double bytes_of(const Overview& qp) {
  return sum_of(qp, {"bytes_sent", "bytes_fetched", "bytes_received", "bytes_served"});
}

std::string scaled(double value) {
  size_t step = 0;
  for (; value >= 999.5 && step < 5; ++step) value /= 1000;
  return fmt::format("{:.{}f}{}", value, step != 0 && value < 99.95 ? 1 : 0,
                     std::string_view{" kMGTP"}.substr(step, step == 0 ? 0 : 1));
}

// A name must not be able to steer the terminal.
std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

std::string fill_of(const Overview& queue) {
  return queue.is_null() ? "-"
                         : fmt::format("{}/{}", queue.at("used").get<uint64_t>(), queue.at("limit").get<uint64_t>());
}

constexpr std::string_view kQpColumns =
    "  {:8} {:8} {:5} {:28} {:6} {:6} {:>9} {:>9} {:>6} {:>6} {:>6} {:>6} {:>5} {:>6}";

void add_qp_lines(const Overview& qp, std::vector<std::string>& lines) {
  const auto text = [&](const char* key) { return qp.at(key).get<std::string>(); };
  const auto rate = [&](const char* key) { return qp.contains(key) ? scaled(qp.at(key)) : "-"; };
  const Overview& peer = qp.at("peer");
  lines.push_back(fmt::format(
      kQpColumns, fmt::format("{:#x}", qp.at("qpn").get<uint32_t>()), text("type"), text("state"),
      peer.is_null() ? "-" : fmt::format("{:#x}@{}", peer.at("qpn").get<uint32_t>(), peer.at("gid").get<std::string>()),
      text("transport"), text("memory"), fill_of(qp.at("send_queue")), fill_of(qp.at("receive_queue")),
      scaled(messages_of(qp)), scaled(bytes_of(qp)), rate("messages_per_second"), rate("bytes_per_second"),
      scaled(sum_of(qp, {"rnr_waits"})), scaled(sum_of(qp, {"packets_retransmitted"}))));
  if (!qp.at("last_error").is_null()) lines.push_back("    last error: " + text("last_error"));
}

void add_process_lines(const Overview& process, std::vector<std::string>& lines) {
  const auto pid = process.at("pid").get<int>();
  const auto user = process.at("user").get<uid_t>();
  const std::string whose = user == geteuid() ? "" : fmt::format(" of user {}", user);
  if (process.at("answered") != true)
    return lines.push_back(fmt::format("{}{} does not answer; it may be stopped", pid, whose));
  lines.push_back(fmt::format("{} {} ({}){}", pid, process.at("command").get<std::string>(),
                              process.at("profile").get<std::string>(), whose));
  for (const Overview& device : process.at("devices")) {
    std::string counts;
    for (const auto& [kind, count] : device.at("objects").items()) {
      if (count.at("used") != 0) counts += fmt::format("  {} {}", kind, fill_of(count));
    }
    if (!counts.empty())
      lines.push_back(fmt::format("  {} {}{}", device.at("name").get<std::string>(),
                                  device.at("state").get<std::string>(), counts));
  }
  for (const Overview& srq : process.at("srqs")) lines.push_back(fmt::format("  SRQ {}", fill_of(srq)));
  for (const Overview& fault : process.at("faults"))
    lines.push_back(fmt::format("  fault {} fired {} times", fault.at("fault").get<std::string>(),
                                fault.at("fired").get<uint64_t>()));
  if (!process.at("qps").empty()) {
    lines.push_back(fmt::format(kQpColumns, "QP", "TYPE", "STATE", "PEER", "VIA", "MEMORY", "SQ", "RQ", "MSGS", "BYTES",
                                "MSG/s", "B/s", "RNR", "RESENT"));
  }
  for (const Overview& qp : process.at("qps")) add_qp_lines(qp, lines);
}

// Root hears from other users, who may say anything. What cannot be shown counts as no answer.
Overview process_of(const admin::Answer& answer) {
  constexpr int kDeepest = 8;
  const auto identity = [&](bool answered) {
    return Overview{{"pid", answer.pid}, {"answered", answered}, {"user", answer.user}};
  };
  try {
    Overview process = identity(true);
    process.update(Overview::parse(answer.text.value_or(""), [](int depth, auto&&...) { return depth <= kDeepest; }));
    process.update(identity(true));
    std::vector<std::string> unused;
    add_process_lines(process, unused);
    for (const Overview& qp : process.at("qps")) qp.at("order").get<uint32_t>();
    return process;
  } catch (const Overview::exception&) {
    return identity(false);
  }
}

}  // namespace

Overview take_overview() {
  Overview overview{{"format", 1},
                    {"time", std::chrono::duration<double>{Clock::now().time_since_epoch()}.count()},
                    {"processes", Overview::array()}};
  for (const auto& answer : admin::ask_for_stat()) overview["processes"].push_back(process_of(answer));
  return overview;
}

void add_rates(Overview& now, const Overview& before) {
  std::map<std::pair<int, uint32_t>, const Overview*> earlier;
  for (const Overview& process : before.at("processes")) {
    if (!process.contains("qps")) continue;
    for (const Overview& qp : process.at("qps")) earlier[{process.at("pid"), qp.at("order")}] = &qp;
  }
  const double seconds = now.at("time").get<double>() - before.at("time").get<double>();
  for (Overview& process : now.at("processes")) {
    if (!process.contains("qps")) continue;
    for (Overview& qp : process.at("qps")) {
      const auto then = earlier.find({process.at("pid"), qp.at("order")});
      const bool known = then != earlier.end();
      qp["messages_per_second"] = (messages_of(qp) - (known ? messages_of(*then->second) : 0)) / seconds;
      qp["bytes_per_second"] = (bytes_of(qp) - (known ? bytes_of(*then->second) : 0)) / seconds;
    }
  }
}

std::vector<std::string> lines_of(const Overview& overview) {
  std::vector<std::string> lines;
  for (const Overview& process : overview.at("processes")) {
    if (!lines.empty()) lines.emplace_back();
    add_process_lines(process, lines);
  }
  for (std::string& line : lines) line = printable(std::move(line));
  if (lines.empty()) {
    lines.push_back(
        fmt::format("No process of this {}network namespace has a device open.", geteuid() == 0 ? "" : "user and "));
  }
  return lines;
}

}  // namespace uroce::cli
