#include "cli/comparison.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "profile/files.h"
#include "profile/keys.h"
#include "profile/outcomes.h"

namespace uroce::cli {
namespace {

// What programs trip over most. The table adds every rule that some NIC answers in its own way.
constexpr std::string_view kTableKeys =
    "transport link_layer qp_types opcodes optional_verbs atomics general_odp_caps max_qp max_send_wr max_recv_wr "
    "max_send_sge max_recv_sge max_sge_rd max_inline_data max_qp_rd_atom max_qp_init_rd_atom max_cqe max_srq max_mr "
    "max_mw max_mr_size max_msg_sz max_mcast_grp active_mtu gid_table send_queue_rounding inline_rounding "
    "inline_flag_ignored";

// Also of a key that is left to follow another, and of a rule that is left as it is.
std::optional<Statement> effective(const Description& description, const std::string& key) {
  if (const Statement* statement = description.find(key)) return *statement;
  if (!key.starts_with(kRulesPrefix)) return std::nullopt;
  const Rule& rule = *adjustable_rule(std::string_view{key}.substr(kRulesPrefix.size()));
  if (rule.general != nullptr) {
    auto shared = effective(description, fmt::format("{}{}", kRulesPrefix, rule.id));
    if (parse_outcome(*rule.general, std::get<std::string>(shared->value)).when == Outcome::When::kAtCall)
      return shared;
  }
  return Statement{usual_outcome(rule), Mark::kAssumed};
}

std::string plain_text(const std::string& key, const std::optional<Statement>& statement) {
  if (!statement) return "-";
  if (const auto* text = std::get_if<std::string>(&statement->value)) return *text;
  if (const auto* words = std::get_if<Words>(&statement->value))
    return words->empty() ? "none" : fmt::to_string(fmt::join(*words, " "));
  std::string text = text_of(key, statement->value);
  std::erase(text, '"');
  return text;
}

Words stated_in_tables(const std::vector<Description>& descriptions, std::string_view prefix) {
  std::set<std::string> names;
  for (const Description& description : descriptions) {
    for (const auto& [key, statement] : description.statements()) {
      if (key.starts_with(prefix)) names.insert(key);
    }
  }
  return {names.begin(), names.end()};
}

// Empty where the first profile has the same. A list is shown by what it lacks of that profile's, where that is
// shorter.
std::string table_cell(const std::string& key, const Description& description, const Description& fullest) {
  const auto statement = effective(description, key);
  std::string text = plain_text(key, statement);
  if (&description != &fullest && text == plain_text(key, effective(fullest, key))) return "";
  const Key* known = find_key(key);
  if (known != nullptr && known->kind == Key::Kind::kSet) {
    const auto& has = std::get<Words>(statement->value);
    Words lacks = std::get<Words>(fullest.find(key)->value);
    std::erase_if(lacks, [&](const std::string& word) { return std::ranges::find(has, word) != has.end(); });
    if (lacks.size() < has.size() && key != "qp_types")
      text = lacks.empty() ? "all" : fmt::format("all but {}", fmt::join(lacks, " "));
  }
  return statement->mark == Mark::kAssumed && &description != &fullest ? fmt::format("*{}*", text) : text;
}

}  // namespace

void diff_profiles(const std::vector<Description>& pair) {
  Words names;
  for (const Key& key : keys()) names.emplace_back(key.name);
  for (const std::string_view prefix : {kRulesPrefix, kDefaultsPrefix}) {
    for (const std::string& key : stated_in_tables(pair, prefix)) names.push_back(key);
  }
  const auto print_row = [](std::string_view key, std::string_view first, std::string_view second) {
    fmt::print("{:36}  {:24}  {}\n", key, printable(first), printable(second));
  };
  print_row("KEY", pair[0].name, pair[1].name);
  for (const std::string& key : names) {
    const std::string first = plain_text(key, effective(pair[0], key));
    const std::string second = plain_text(key, effective(pair[1], key));
    if (first != second) print_row(key, first, second);
  }
}

void print_table(const std::vector<Description>& descriptions) {
  fmt::print("| Key | {} |\n|---|", fmt::join(builtin_names(), " | "));
  fmt::print("{}\n", fmt::join(Words(descriptions.size(), "---|"), ""));
  Words names = split_words(kTableKeys);
  for (const std::string& key : stated_in_tables(descriptions, kRulesPrefix)) names.push_back(key);
  for (const std::string& key : names) {
    Words cells;
    for (const Description& description : descriptions) cells.push_back(table_cell(key, description, descriptions[0]));
    if (std::ranges::count(cells, "") + 1 != std::ssize(cells))
      fmt::print("| `{}` | {} |\n", key, fmt::join(cells, " | "));
  }
}

}  // namespace uroce::cli
