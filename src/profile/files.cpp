#include "profile/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "base/system.h"
#include "profile/devinfo.h"
#include "profile/import.h"
#include "profile/keys.h"

namespace uroce {
namespace {

struct Builtin {
  std::string_view name;
  std::string_view text;
};
constexpr auto kBuiltins = std::to_array<Builtin>({
#include "profiles.inc"
});

constexpr uint64_t kFormat = 1;
constexpr size_t kLargestInput = 1 << 20;
constexpr unsigned kLongestChain = 16;

struct Source {
  std::string name;
  std::string text;
  bool builtin;
};

Source open_source(const std::string& name, const std::filesystem::path& folder) {
  if (const auto* found = std::ranges::find(kBuiltins, name, &Builtin::name); found != kBuiltins.end())
    return {name, std::string{found->text}, true};
  if (name.find('\n') != std::string::npos) return {"the piped profile", name, false};
  const std::filesystem::path path = folder / name;
  if (std::error_code unreadable; !std::filesystem::exists(path, unreadable) && !unreadable) {
    throw SettingError(fmt::format("no profile is named '{}', and there is no such file; the built-in ones are {}",
                                   path.string(), fmt::join(builtin_names(), ", ")));
  }
  return {path, read_input(path), false};
}

// What is neither ours nor a list becomes text, which the key's own check then refuses by name.
Value value_of_node(const toml::node& node) {
  if (const auto number = node.value_exact<int64_t>())
    return *number < 0 ? Value{std::to_string(*number)} : Value{static_cast<uint64_t>(*number)};
  if (const auto flag = node.value_exact<bool>()) return *flag;
  if (const auto text = node.value_exact<std::string>()) return *text;
  const toml::array* array = node.as_array();
  if (array == nullptr) return node.is_floating_point() ? fmt::format("{:#}", **node.as_floating_point()) : "?";
  Words words;
  for (const toml::node& item : *array)
    words.push_back(item.is_integer() ? std::to_string(**item.as_integer()) : item.value_or(std::string{"?"}));
  return words;
}

class StatementReader {
 public:
  explicit StatementReader(const Source& source) : source_(source), lines_(split_lines(source.text)) {}

  void read(const toml::table& table, const std::string& prefix, Statements& statements) const {
    for (const auto& [key, node] : table) {
      const std::string name = prefix + std::string{key.str()};
      if (node.is_table() && prefix.empty()) {
        read(*node.as_table(), name + ".", statements);
      } else {
        statements[name] = {value_of_node(node), mark_on(node.source().end.line),
                            fmt::format("{}:{}", source_.name, node.source().begin.line)};
      }
    }
  }

 private:
  // The first word of the comment after the value.
  Mark mark_on(size_t line) const {
    std::string_view text = lines_.at(line - 1);
    text.remove_prefix(std::min(text.rfind("# "), text.size()));
    text.remove_prefix(std::min(text.find_first_not_of("# "), text.size()));
    return mark_named(text.substr(0, text.find_first_of(":, \r")))
        .value_or(source_.builtin ? Mark::kAssumed : Mark::kGiven);
  }

  const Source& source_;
  std::vector<std::string_view> lines_;
};

void check_format(Statements& statements) {
  const auto format = statements.extract("format");
  if (format.empty() || format.mapped().value == Value{kFormat}) return;
  throw SettingError(fmt::format("{}: format is {}, and this uroce reads format {}", format.mapped().origin,
                                 text_of({}, format.mapped().value), kFormat));
}

// Each dot of a key makes a table, and toml++ recurses through them with no limit.
toml::table parse_toml(const Source& source) {
  constexpr ptrdiff_t kMostDots = 4096;
  ptrdiff_t dots = 0;
  for (const std::string_view line : split_lines(source.text))
    dots += trimmed(line).starts_with('#') ? 0 : std::ranges::count(line, '.');
  if (dots > kMostDots)
    throw SettingError(
        fmt::format("{} has {} dots in its keys and values; the limit is {}", source.name, dots, kMostDots));
  try {
    return toml::parse(source.text);
  } catch (const toml::parse_error& error) {
    throw SettingError(fmt::format("{}:{}: neither TOML nor the output of `ibv_devinfo -v`: {}", source.name,
                                   error.source().begin.line, error.description()));
  }
}

Description describe(const Source& source, Words* notes, unsigned depth) {
  toml::table table;
  try {
    table = parse_toml(source);
  } catch (const SettingError&) {
    if (!is_devinfo(source.text)) throw;
    Import imported = import_devinfo(source.text, source.name, {});
    if (notes != nullptr) notes->insert(notes->end(), imported.notes.begin(), imported.notes.end());
    return std::move(imported.description);
  }
  // As an import that failed leaves it.
  if (table.empty()) throw SettingError(fmt::format("{} holds no profile: it is empty", source.name));
  Statements statements;
  StatementReader{source}.read(table, {}, statements);
  check_format(statements);

  // Every chain ends in the first built-in profile, which has every key that an older file lacks.
  Description description;
  const auto extends = statements.extract("extends");
  if (!extends.empty()) {
    const auto& [base, mark, origin, layer] = extends.mapped();
    if (!std::holds_alternative<std::string>(base))
      throw SettingError(fmt::format("{}: extends must be a profile's name or path, in quotes", origin));
    if (depth == kLongestChain)
      throw SettingError(fmt::format("{}: extends leads in a circle, or through over {} files", origin, kLongestChain));
    const auto folder = std::filesystem::path{source.name}.parent_path();
    description = describe(open_source(std::get<std::string>(base), folder), notes, depth + 1);
  } else if (!source.builtin || source.name != kBuiltins.front().name) {
    description = describe(open_source(std::string{kBuiltins.front().name}, {}), notes, depth + 1);
  }
  description.overlay(std::move(statements));
  return description;
}

}  // namespace

Words builtin_names() {
  Words names;
  for (const Builtin& builtin : kBuiltins) names.emplace_back(builtin.name);
  return names;
}

bool is_builtin(std::string_view name) { return std::ranges::find(kBuiltins, name, &Builtin::name) != kBuiltins.end(); }

Description load_description(const std::string& source, Words* notes) {
  const Source opened = open_source(source, {});
  Description description = describe(opened, notes, 0);
  description.name = std::filesystem::path{opened.name}.filename();
  return description;
}

std::string read_input(const std::string& path) try {
  const Fd file{checked(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC), path.c_str())};
  std::string text;
  std::array<char, 16384> chunk{};
  while (const ssize_t size = checked(read(file.get(), chunk.data(), chunk.size()), path.c_str())) {
    text.append(chunk.data(), size);
    if (text.size() > kLargestInput)
      throw SettingError(fmt::format("{} is larger than 1 MiB", path == "-" ? "the input" : path));
  }
  return text;
} catch (const std::system_error& error) {
  throw SettingError(error.what());
}

std::string to_toml(const Statements& statements, std::string_view base) {
  constexpr int kMarkColumn = 48;
  std::string text = fmt::format("format = {}\n", kFormat);
  if (!base.empty()) text += fmt::format("extends = {}\n", text_of({}, std::string{base}));
  text += '\n';
  const auto add = [&](std::string_view key, const Statement& statement) {
    text += fmt::format("{:{}} # {}\n", fmt::format("{} = {}", key, text_of(key, statement.value)), kMarkColumn,
                        name_of(statement.mark));
  };
  for (const Key& key : keys()) {
    if (const auto found = statements.find(key.name); found != statements.end()) add(key.name, found->second);
  }
  for (const std::string_view table : {kRulesPrefix, kDefaultsPrefix}) {
    const auto first = statements.lower_bound(table);
    for (auto entry = first; entry != statements.end() && entry->first.starts_with(table); ++entry) {
      if (entry == first) text += fmt::format("\n[{}]\n", table.substr(0, table.size() - 1));
      add(std::string_view{entry->first}.substr(table.size()), entry->second);
    }
  }
  return text;
}

}  // namespace uroce
