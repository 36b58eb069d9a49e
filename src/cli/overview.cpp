#include "cli/overview.h"

#include <fmt/format.h>

#include <numeric>

#include "base/words.h"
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

std::string fill_of(const Overview& queue) {
  return queue.is_null() ? "-"
                         : fmt::format("{}/{}", queue.at("used").get<uint64_t>(), queue.at("limit").get<uint64_t>());
}

struct Column {
  std::string_view title;
  bool is_number;
  int importance;  // On a narrow screen, the lowest goes first.
};
constexpr auto kQpColumns = std::to_array<Column>({{"QP", false, 14},
                                                   {"TYPE", false, 6},
                                                   {"STATE", false, 13},
                                                   {"PEER", false, 5},
                                                   {"VIA", false, 4},
                                                   {"MEMORY", false, 1},
                                                   {"SQ", true, 8},
                                                   {"RQ", true, 7},
                                                   {"MSGS", true, 3},
                                                   {"BYTES", true, 2},
                                                   {"MSG/s", true, 12},
                                                   {"B/s", true, 11},
                                                   {"RNR", true, 9},
                                                   {"RESENT", true, 10}});
using QpRow = std::array<std::string, kQpColumns.size()>;

QpRow row_of(const Overview& qp) {
  const auto text = [&](const char* key) { return qp.at(key).get<std::string>(); };
  const auto rate = [&](const char* key) { return qp.contains(key) ? scaled(qp.at(key)) : "-"; };
  const Overview& peer = qp.at("peer");
  return {
      fmt::format("{:#x}", qp.at("qpn").get<uint32_t>()),
      text("type"),
      text("state"),
      peer.is_null() ? "-" : fmt::format("{:#x}@{}", peer.at("qpn").get<uint32_t>(), peer.at("gid").get<std::string>()),
      text("transport"),
      text("memory"),
      fill_of(qp.at("send_queue")),
      fill_of(qp.at("receive_queue")),
      scaled(messages_of(qp)),
      scaled(bytes_of(qp)),
      rate("messages_per_second"),
      rate("bytes_per_second"),
      scaled(sum_of(qp, {"rnr_waits"})),
      scaled(sum_of(qp, {"packets_retransmitted"}))};
}

// 0 for a column that is left out.
std::array<size_t, kQpColumns.size()> widths_for(const std::vector<QpRow>& rows, size_t screen) {
  constexpr size_t kWidthOfNumber = 5;  // So that the columns stand still as the figures change.
  std::array<size_t, kQpColumns.size()> widths{};
  for (const QpRow& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      widths.at(column) = std::max(
          {widths.at(column), row.at(column).size() + 1, kQpColumns.at(column).is_number ? kWidthOfNumber + 1 : 0});
  }
  for (int least = 1; least < std::ssize(widths) && std::accumulate(widths.begin(), widths.end(), size_t{1}) > screen;
       ++least)
    widths.at(std::ranges::find(kQpColumns, least, &Column::importance) - kQpColumns.begin()) = 0;
  return widths;
}

void add_qp_lines(const Overview& qps, size_t screen, std::vector<std::string>& lines) {
  std::vector<QpRow> rows(1);
  std::ranges::transform(kQpColumns, rows[0].begin(), [](const Column& column) { return std::string{column.title}; });
  for (const Overview& qp : qps) rows.push_back(row_of(qp));
  const auto widths = widths_for(rows, screen);
  for (size_t row = 0; row < rows.size(); ++row) {
    std::string& line = lines.emplace_back(" ");
    for (size_t column = 0; column < widths.size(); ++column) {
      if (widths.at(column) == 0) continue;
      const std::string& cell = rows[row].at(column);
      line += kQpColumns.at(column).is_number ? fmt::format(" {:>{}}", cell, widths.at(column) - 1)
                                              : fmt::format(" {:{}}", cell, widths.at(column) - 1);
    }
    if (row == 0 || qps.at(row - 1).at("last_error").is_null()) continue;
    constexpr size_t kIndent = 4;
    const std::string error = "last error: " + qps.at(row - 1).at("last_error").get<std::string>();
    const size_t room = std::min(std::max(screen, 2 * kIndent) - kIndent, error.size());
    for (size_t at = 0; at < error.size(); at += room)
      lines.push_back(std::string(kIndent, ' ') + error.substr(at, room));
  }
}

void add_process_lines(const Overview& process, size_t screen, std::vector<std::string>& lines) {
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
  if (!process.at("qps").empty()) add_qp_lines(process.at("qps"), screen, lines);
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
    add_process_lines(process, SIZE_MAX, unused);
    for (const Overview& qp : process.at("qps")) qp.at("order").get<uint32_t>();
    return process;
  } catch (const Overview::exception&) {
    return identity(false);
  }
}

}  // namespace

std::string scaled(double value) {
  size_t step = 0;
  for (; value >= 999.5 && step < 5; ++step) value /= 1000;
  return fmt::format("{:.{}f}{}", value, step != 0 && value < 99.95 ? 1 : 0,
                     std::string_view{" kMGTP"}.substr(step, step == 0 ? 0 : 1));
}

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

std::vector<std::string> lines_of(const Overview& overview, size_t screen) {
  std::vector<std::string> lines;
  for (const Overview& process : overview.at("processes")) {
    if (!lines.empty()) lines.emplace_back();
    add_process_lines(process, screen, lines);
  }
  for (std::string& line : lines) {
    std::ranges::replace(line, '\n', ' ');
    line = printable(line);
  }
  if (lines.empty()) {
    lines.push_back(
        fmt::format("No process of this {}network namespace has a device open.", geteuid() == 0 ? "" : "user and "));
  }
  return lines;
}

}  // namespace uroce::cli
