#include "profile/description.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "profile/derive.h"
#include "profile/keys.h"
#include "profile/outcomes.h"

namespace uroce {
namespace {

constexpr auto kMarkNames = std::to_array<std::string_view>({"seen", "driver", "assumed", "given"});

// The shell has eaten most quotes, so the key decides what the text means.
Value value_of_option(std::string_view name, std::string_view text) {
  const Key* key = find_key(name);
  if (key != nullptr && key->kind == Key::Kind::kFlag && (text == "true" || text == "false")) return text == "true";
  if (text.starts_with('[') && text.ends_with(']')) {
    std::string items{text};
    std::ranges::replace_if(
        items, [](char c) { return std::string_view{"[],\"'"}.find(c) != std::string_view::npos; }, ' ');
    return split_words(items);
  }
  if (text.size() >= 2 && text.front() == text.back() && (text.front() == '"' || text.front() == '\''))
    return std::string{text.substr(1, text.size() - 2)};
  const auto number = key != nullptr && key->kind != Key::Kind::kText ? parse_unsigned(text) : std::nullopt;
  return number ? Value{*number} : Value{std::string{text}};
}

// ibv_devinfo's word for what the atomic_ keys add up to.
void expand_atomic_cap(Statements& statements) {
  auto node = statements.extract("atomic_cap");
  if (node.empty()) return;
  const Statement& stated = node.mapped();
  const auto* text = std::get_if<std::string>(&stated.value);
  std::string_view word = text == nullptr ? std::string_view{} : *text;
  if (word.starts_with("ATOMIC_")) word.remove_prefix(word.find('_') + 1);
  if (word != "NONE" && word != "HCA" && word != "GLOB")
    throw SettingError(
        fmt::format("{}: atomic_cap takes NONE, HCA, GLOB, not {}", stated.origin, text_of({}, stated.value)));
  statements.try_emplace("atomics", Statement{word != "NONE", stated.mark, stated.origin});
  if (word == "NONE") return;
  statements.try_emplace("atomic_scope",
                         Statement{std::string{word == "GLOB" ? "global" : "device"}, stated.mark, stated.origin});
}

}  // namespace

void Description::overlay(Statements statements) {
  ++layers_;
  expand_atomic_cap(statements);
  for (auto& [key, statement] : statements) {
    statement.layer = layers_;
    try {
      statement.value = checked_value(key, std::move(statement.value));
    } catch (const SettingError& error) {
      throw SettingError(fmt::format("{}: {}", statement.origin, error.what()));
    }
  }
  for (const Key& key : keys()) {
    if (!key.follows.empty() && statements.contains(key.follows)) statements_.erase(std::string{key.name});
  }
  statements.merge(statements_);
  statements_ = std::move(statements);
}

void Description::override_value(std::string_view assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos || trimmed(assignment.substr(equals + 1)).empty())
    throw SettingError(fmt::format("'{}' is not KEY=VALUE", assignment));
  const std::string_view key = trimmed(assignment.substr(0, equals));
  overlay({{std::string{key}, {value_of_option(key, trimmed(assignment.substr(equals + 1))), Mark::kGiven, "--set"}}});
}

void Description::fall_back_to_driver_defaults() {
  Statements defaults;
  for (const auto& [key, statement] : statements_) {
    if (key.starts_with(kDefaultsPrefix)) defaults.emplace(key.substr(kDefaultsPrefix.size()), statement);
  }
  overlay(std::move(defaults));
}

void Description::settle() {
  const Profile settled = profile();
  for (const auto& [key, value] : {std::pair{"max_sge_rd", settled.max_sge_rd},
                                   {"min_inline_data", settled.min_inline_data},
                                   {"active_mtu", settled.active_mtu},
                                   {"pkey_tbl_len", settled.pkey_tbl_len},
                                   {"max_sq_id", settled.max_sq_id},
                                   {"max_rq_id", settled.max_rq_id},
                                   {"max_cq_id", settled.max_cq_id},
                                   {"max_send_wqe_size", settled.max_send_wqe_size},
                                   {"max_recv_wqe_size", settled.max_recv_wqe_size},
                                   {"max_requester_sq_size", settled.max_requester_sq_size},
                                   {"max_responder_sq_size", settled.max_responder_sq_size},
                                   {"max_requester_rq_size", settled.max_requester_rq_size},
                                   {"max_responder_rq_size", settled.max_responder_rq_size}}) {
    if (const auto found = statements_.find(key);
        found != statements_.end() && found->second.value != Value{uint64_t{value}}) {
      found->second.value = uint64_t{value};
      found->second.mark = Mark::kAssumed;
    }
  }
  std::get<Words>(statements_.at("gid_table").value).resize(settled.gid_table.size());
}

const Statement* Description::find(std::string_view key) const {
  if (const auto found = statements_.find(key); found != statements_.end()) return &found->second;
  const Key* known = find_key(key);
  return known == nullptr || known->follows.empty() ? nullptr : find(known->follows);
}

Profile Description::profile() const {
  Profile profile{};
  profile.name = name;
  for (const Key& key : keys()) {
    if (const Statement* statement = find(key.name)) key.store(profile, key, statement->value);
  }
  for (const auto& [key, statement] : statements_) {
    if (!key.starts_with(kRulesPrefix)) continue;
    const Rule* rule = adjustable_rule(std::string_view{key}.substr(kRulesPrefix.size()));
    profile.outcomes.emplace_back(rule, parse_outcome(*rule, std::get<std::string>(statement.value)));
  }
  derive(profile, *this);
  return profile;
}

std::string_view name_of(Mark mark) { return kMarkNames.at(static_cast<size_t>(mark)); }

std::optional<Mark> mark_named(std::string_view word) {
  const auto* found = std::ranges::find(kMarkNames, word);
  if (found == kMarkNames.end()) return std::nullopt;
  return static_cast<Mark>(found - kMarkNames.begin());
}

}  // namespace uroce
