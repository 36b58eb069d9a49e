// For reading what users type.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace uroce {

using Words = std::vector<std::string>;

class SettingError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string_view trimmed(std::string_view text);
Words split_words(std::string_view text);
std::vector<std::string_view> split_lines(std::string_view text);
// Trims each part, and leaves out the empty ones.
Words split_at(char separator, std::string_view text);
// Decimal, or hexadecimal after 0x.
std::optional<uint64_t> parse_unsigned(std::string_view text);
// The one of `known` that takes the fewest edits.
const std::string& nearest(std::string_view word, const Words& known);
// A number of bytes, such as 65536, 64K or 8MiB.
std::optional<uint64_t> parse_size(std::string_view text);
// With each control character but newline and tab spelt out, so that it cannot steer a terminal.
std::string printable(std::string_view text);
// So that a shell reads it as one word.
std::string shell_word(const std::string& text);

}  // namespace uroce
