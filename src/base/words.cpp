#include "base/words.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <iterator>
#include <numeric>
#include <sstream>
#include <utility>

namespace uroce {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

std::optional<uint64_t> parse_unsigned(std::string_view text) {
  const bool is_hex = text.starts_with("0x") || text.starts_with("0X");
  std::string digits{text.substr(is_hex ? 2 : 0)};
  std::erase(digits, '_');
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, is_hex ? 16 : 10);
  if (error != std::errc{} || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

std::optional<uint64_t> parse_size(std::string_view text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  const auto number = parse_unsigned(text.substr(0, digits));
  const std::string_view given = trimmed(text.substr(digits));
  int shift = 0;
  for (const std::string unit : {"", "K", "M", "G", "T"}) {
    if (number && *number <= UINT64_MAX >> shift && (given == unit || (shift != 0 && given == unit + "iB")))
      return *number << shift;
    shift += 10;
  }
  return std::nullopt;
}

std::string printable(std::string_view text) {
  std::string shown;
  unsigned char before = 0;
  for (const unsigned char c : text) {
    const bool is_c1 = std::exchange(before, c) == 0xc2 && c >= 0x80 && c < 0xa0;  // In UTF-8.
    if (is_c1) shown.pop_back();
    if (is_c1 || c == 0x7f || (c < ' ' && c != '\n' && c != '\t')) {
      shown += fmt::format("\\x{:02x}", c);
    } else {
      shown += static_cast<char>(c);
    }
  }
  return shown;
}

Words split_words(std::string_view text) {
  std::istringstream stream{std::string{text}};
  return {std::istream_iterator<std::string>{stream}, {}};
}

Words split_at(char separator, std::string_view text) {
  Words parts;
  std::istringstream stream{std::string{text}};
  for (std::string part; std::getline(stream, part, separator);) {
    if (!trimmed(part).empty()) parts.emplace_back(trimmed(part));
  }
  return parts;
}

std::vector<std::string_view> split_lines(std::string_view text) {
  const char end_of_line = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find(end_of_line)));
    text.remove_prefix(std::min(lines.back().size() + 1, text.size()));
  }
  return lines;
}

const std::string& nearest(std::string_view word, const Words& known) {
  return *std::ranges::min_element(known, {}, [&](const std::string& other) { return edit_distance(word, other); });
}

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view{"%+,-./:=@_"}.find(c) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return word + "'";
}

}  // namespace uroce
