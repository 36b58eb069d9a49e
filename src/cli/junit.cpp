#include "cli/junit.h"

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>

namespace uroce::cli {
namespace {

// A program may print any bytes, and XML holds only characters.
std::string valid_utf8(std::string bytes) {
  std::string text(bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv_t converter = iconv_open("UTF-8//IGNORE", "UTF-8");
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  text.resize(text.size() - out_left);
  return text;
}

std::string xml_text(std::string_view bytes) {
  std::string escaped;
  for (const char c : valid_utf8(std::string{bytes})) {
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
  const auto failures = std::ranges::count_if(cases, [](const TestCase& test) { return !test.result.passed(); });
  std::string xml = fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="{}" tests="{}" failures="{}" errors="0">
)",
                                xml_text(suite), cases.size(), failures);
  for (const auto& [name, result, finding] : cases) {
    xml += fmt::format("    <testcase name=\"{}\" classname=\"{}\" time=\"{:.3f}\">\n", xml_text(name), xml_text(suite),
                       result.time.count());
    if (!result.passed()) {
      xml += fmt::format("      <failure message=\"{}{}{}\"/>\n", result.verdict(), finding.empty() ? "" : ": ",
                         xml_text(finding));
    }
    xml += fmt::format("      <system-out>{}</system-out>\n    </testcase>\n", xml_text(result.output));
  }
  return xml + "  </testsuite>\n</testsuites>\n";
}

}  // namespace uroce::cli
