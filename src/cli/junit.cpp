#include "cli/junit.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace uroce::cli {
namespace {

// A program may print any bytes, and XML holds only characters.
std::string valid_utf8(std::string_view bytes) {
  return nlohmann::json::parse(nlohmann::json(bytes).dump(-1, ' ', false, nlohmann::json::error_handler_t::ignore));
}

std::string xml_text(std::string_view bytes) {
  std::string escaped;
  for (const char c : valid_utf8(bytes)) {
    const bool is_control = static_cast<unsigned char>(c) < ' ';
    if (std::string_view{"<>&\"\t\r"}.find(c) != std::string_view::npos) {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    } else {
      escaped += is_control && c != '\n' ? '?' : c;
    }
    if (escaped.ends_with("\uFFFE") || escaped.ends_with("\uFFFF")) escaped.replace(escaped.size() - 3, 3, "?");
  }
  return escaped;
}

}  // namespace

std::string junit_xml(std::string_view suite, std::span<const TestCase> cases) {
  const auto failures = std::ranges::count_if(cases, [](const TestCase& test) { return !test.passed(); });
  const auto skipped =
      std::ranges::count_if(cases, [](const TestCase& test) { return test.passed() && test.moved_nothing; });
  std::string xml = fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="{}" tests="{}" failures="{}" errors="0" skipped="{}">
)",
                                xml_text(suite), cases.size(), failures, skipped);
  for (const TestCase& test : cases) {
    xml += fmt::format("    <testcase name=\"{}\" classname=\"{}\" time=\"{:.3f}\">\n", xml_text(test.name),
                       xml_text(suite), test.result.time.count());
    if (!test.passed()) {
      xml += fmt::format("      <failure message=\"{}{}{}\"/>\n",
                         xml_text(test.result.passed() ? test.objection : test.verdict()),
                         test.finding.empty() ? "" : ": ", xml_text(test.finding));
    } else if (test.moved_nothing) {
      xml += "      <skipped message=\"no traffic\"/>\n";
    }
    xml += fmt::format("      <system-out>{}</system-out>\n    </testcase>\n", xml_text(test.result.output));
  }
  return xml + "  </testsuite>\n</testsuites>\n";
}

}  // namespace uroce::cli
