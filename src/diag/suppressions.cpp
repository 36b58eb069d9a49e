#include "diag/suppressions.h"

#include <fmt/format.h>

#include <algorithm>

#include "diag/rules.h"

namespace uroce::diag {
namespace {

constexpr std::string_view kTool = "uroce:";
constexpr std::string_view kAnyFrames = "...";

// Whether `items` fits `pattern`, in which what `is_wildcard` stands for any number of them.
template <class Pattern, class Items>
bool fits(const Pattern& pattern, const Items& items, auto is_wildcard, auto fits_one) {
  size_t at = 0;
  size_t after_wildcard = 0;
  for (size_t item = 0, retry_from = 0; item < items.size();) {
    if (at < pattern.size() && is_wildcard(pattern[at])) {
      after_wildcard = ++at;
      retry_from = item;
    } else if (at < pattern.size() && fits_one(pattern[at], items[item])) {
      ++at, ++item;
    } else if (after_wildcard != 0) {
      at = after_wildcard;
      item = ++retry_from;
    } else {
      return false;
    }
  }
  return std::all_of(pattern.begin() + static_cast<ptrdiff_t>(at), pattern.end(), is_wildcard);
}

// Not fnmatch, since the brackets and backslashes of a name must stand for themselves.
bool fits_text(std::string_view pattern, std::string_view text) {
  return fits(
      pattern, text, [](char wanted) { return wanted == '*'; },
      [](char wanted, char found) { return wanted == '?' || wanted == found; });
}

bool fits_path(std::string_view pattern, std::string_view path) {
  return fits_text(pattern, path) || fits_text(pattern, path.substr(path.rfind('/') + 1));
}

bool fits_frame(std::string_view line, const Frame& frame) {
  const std::string_view pattern = line.substr(line.find(':') + 1);
  if (line.starts_with("obj:")) return fits_path(pattern, frame.object);
  if (line.starts_with("src:"))
    return fits_path(pattern, frame.file) || fits_path(pattern, fmt::format("{}:{}", frame.file, frame.line));
  // A C++ function may be named without its parameters.
  return !frame.function.empty() &&
         (fits_text(pattern, frame.function) || fits_text(std::string{pattern} + "(*", frame.function));
}

bool is_frame_line(std::string_view line) {
  const bool has_kind = line.starts_with("fun:") || line.starts_with("obj:") || line.starts_with("src:");
  return line == kAnyFrames || (has_kind && !line.ends_with(':'));
}

// `lines` are those between the braces.
Suppression parse_entry(const Words& lines) {
  if (lines.size() < 2 || !lines[1].starts_with(kTool))
    throw SettingError("an entry begins with a name, and then a line uroce:RULE");
  const std::string_view id = trimmed(std::string_view{lines[1]}.substr(kTool.size()));
  Suppression entry{lines[0], id == "*" ? nullptr : &rule_named(id), {lines.begin() + 2, lines.end()}};
  if (const auto odd = std::ranges::find_if_not(entry.frames, is_frame_line); odd != entry.frames.end())
    throw SettingError(fmt::format("a frame is fun:NAME, obj:FILE, src:FILE or ..., not '{:.100}'", *odd));
  return entry;
}

}  // namespace

bool Suppression::matches(const CallSite& site) const {
  const auto is_wildcard = [](const std::string& line) { return line == kAnyFrames; };
  const bool needs_lines = std::ranges::any_of(
      frames, [&](const std::string& line) { return !is_wildcard(line) && !line.starts_with("obj:"); });
  Words pattern = frames;
  pattern.emplace_back(kAnyFrames);
  return fits(pattern, site.frames(needs_lines || frames.size() > 2 ? Detail::kLines : Detail::kObjects), is_wildcard,
              fits_frame);
}

const Rule& rule_named(std::string_view id) {
  Words ids;
  for (const Rule* rule : rule::kCatalogue) {
    if (rule->id == id) return *rule;  // A rule comes before its cases.
    ids.emplace_back(rule->id);
  }
  id = id.substr(0, 100);
  throw SettingError(fmt::format("there is no rule '{}'; the nearest is '{}'", id, nearest(id, ids)));
}

std::vector<Suppression> parse_suppressions(std::string_view text, std::string_view origin) {
  if (constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf"; text.starts_with(kByteOrderMark))
    text.remove_prefix(kByteOrderMark.size());
  std::vector<Suppression> entries;
  std::optional<Words> open;
  size_t number = 0;
  size_t opened_at = 0;
  try {
    for (std::string_view line : split_lines(text)) {
      ++number;
      line = trimmed(line);
      if (line.empty() || line.starts_with('#')) continue;
      if (!open) {
        opened_at = number;
        if (line != "{") throw SettingError(fmt::format("an entry begins with a line '{{', not '{:.100}'", line));
        open.emplace();
      } else if (line == "}") {
        entries.push_back(parse_entry(*std::exchange(open, std::nullopt)));
      } else {
        open->emplace_back(line);
      }
    }
    if (open) throw SettingError("this entry has no closing '}'");
  } catch (const SettingError& error) {
    throw SettingError(fmt::format("{}:{}: {}", origin, opened_at, error.what()));
  }
  return entries;
}

const std::vector<Suppression>& known_probing() {
  static const auto* const entries = [] {
    constexpr auto kLibraries =
        std::to_array<std::pair<const char*, const char*>>({{"UCX", "obj:libuct_ib*.so*"},
                                                            {"UCX", "obj:libuct_rdmacm.so*"},
                                                            {"libfabric", "obj:libfabric*.so*"},
                                                            {"libfabric", "obj:libverbs-fi.so*"},
                                                            {"Open MPI", "obj:*mca_btl_openib.so*"},
                                                            {"Open MPI", "obj:*mca_common_verbs.so*"}});
    auto made = std::make_unique<std::vector<Suppression>>();
    for (const auto& [name, object] : kLibraries) {
      for (const Rule* rule :
           {&rule::kUnsupported, &rule::kQueueCapacity, &rule::kInlineNotGranted, &rule::kUnaskedCapacity})
        made->push_back({fmt::format("known probing by {}", name), rule, {object}});
    }
    // Its RDM endpoints use RNR as their flow control, and post the request again.
    made->push_back({"libfabric's flow control", &rule::kSrdNotReady, {"obj:libfabric*.so*"}});
    // Its helper thread arms a UD CQ that the program's own thread polls, and also wakes by a timer.
    made->push_back({"UCX's helper thread", &rule::kLostWakeup, {"obj:libuct_ib*.so*"}});
    return made.release();
  }();
  return *entries;
}

std::string suppression_for(const Rule& rule, const CallSite& site) {
  constexpr size_t kFramesNamed = 3;
  constexpr size_t kLongestName = 200;
  std::vector<Frame> frames = site.frames(Detail::kLines, kFramesNamed);
  frames.resize(std::min(frames.size(), kFramesNamed));
  std::string text = fmt::format("{{\n  {}\n  {}{}\n", rule.summary, kTool, rule.id);
  for (const Frame& frame : frames) {
    // Whatever the library's version.
    std::string line = "obj:" + frame.object.substr(frame.object.rfind('/') + 1);
    if (const size_t suffix = line.find(".so"); suffix != std::string::npos) line.replace(suffix, line.size(), ".so*");
    if (!frame.function.empty()) line = "fun:" + frame.function;
    if (line.size() > kLongestName) line.replace(kLongestName, line.size(), "*");
    std::ranges::replace_if(
        line, [](unsigned char c) { return c < ' '; }, '?');
    text += fmt::format("  {}\n", line);
    if (frame.function == "main") break;
  }
  return text + "}\n";
}

}  // namespace uroce::diag
