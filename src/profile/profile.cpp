#include "profile/profile.h"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <variant>

namespace uroce {
namespace {

constexpr std::string_view kGeneric =
#include "generic.toml.inc"
    ;

struct Field {
  std::string_view key;
  std::variant<uint32_t Profile::*, uint64_t Profile::*, bool Profile::*> member;
  int64_t least = 0;
  int64_t most = INT_MAX;
};

constexpr int64_t kTableCeiling = 65'000;
constexpr int64_t kDepthCeiling = 1 << 20;

constexpr auto kFields = std::to_array<Field>({
    {"vendor_id", &Profile::vendor_id, 0, 0xff'ffff},
    {"vendor_part_id", &Profile::vendor_part_id},
    {"hw_ver", &Profile::hw_ver},
    {"phys_port_cnt", &Profile::phys_port_cnt, 1, 254},
    {"num_comp_vectors", &Profile::num_comp_vectors, 1},
    {"max_qp", &Profile::max_qp, 1, kTableCeiling},
    {"max_qp_wr", &Profile::max_qp_wr, 1, kDepthCeiling},
    {"max_sge", &Profile::max_sge, 1, kSgeCeiling},
    {"max_sge_rd", &Profile::max_sge_rd, 1, kSgeCeiling},
    {"max_inline_data", &Profile::max_inline_data, 0, 4096},
    {"min_inline_data", &Profile::min_inline_data, 0, 4096},
    {"max_qp_rd_atom", &Profile::max_qp_rd_atom, 0, 255},
    {"max_qp_init_rd_atom", &Profile::max_qp_init_rd_atom, 0, 255},
    {"max_cq", &Profile::max_cq, 1, kTableCeiling},
    {"max_cqe", &Profile::max_cqe, 1, 1 << 24},
    {"max_srq", &Profile::max_srq, 0, kTableCeiling},
    {"max_srq_wr", &Profile::max_srq_wr, 0, kDepthCeiling},
    {"max_srq_sge", &Profile::max_srq_sge, 0, kSgeCeiling},
    {"max_pd", &Profile::max_pd, 1},
    {"max_mr", &Profile::max_mr, 1, 1'000'000},
    {"max_mw", &Profile::max_mw, 0, 1'000'000},
    {"max_mr_size", &Profile::max_mr_size, 1, INT64_MAX},
    {"max_dm_size", &Profile::max_dm_size},
    {"max_ah", &Profile::max_ah},
    {"max_mcast_grp", &Profile::max_mcast_grp, 0, kMulticastGroupCeiling},
    {"max_mcast_qp_attach", &Profile::max_mcast_qp_attach, 0, kMulticastAttachCeiling},
    {"atomics", &Profile::atomics},
    {"atomic_right_needs_atomics", &Profile::atomic_right_needs_atomics},
    {"max_mtu", &Profile::max_mtu, 256, 4096},
    {"max_msg_sz", &Profile::max_msg_sz, 1, int64_t{1} << 31},
    {"max_pkeys", &Profile::max_pkeys, 1, 0x7ffe},
    {"gid_tbl_len", &Profile::gid_tbl_len, 4, 256},
});

void assign(bool& target, const Field& field, const toml::node& value) {
  if (!value.is_boolean()) throw SettingError(fmt::format("{} must be true or false", field.key));
  target = value.as_boolean()->get();
}

template <class Number>
void assign(Number& target, const Field& field, const toml::node& value) {
  const auto number = value.value_exact<int64_t>();
  if (!number || *number < field.least || *number > field.most) {
    throw SettingError(fmt::format("{} must be a whole number from {} to {}", field.key, field.least, field.most));
  }
  target = static_cast<Number>(*number);
}

void apply(Profile& profile, const toml::table& values) {
  for (const auto& [key, value] : values) {
    const auto* field = std::ranges::find(kFields, key.str(), &Field::key);
    if (field == kFields.end()) throw SettingError(fmt::format("a profile has no key '{}'", key.str()));
    std::visit([&, &value = value](auto member) { assign(profile.*member, *field, value); }, field->member);
  }
  if (!std::has_single_bit(profile.max_mtu)) throw SettingError("max_mtu must be 256, 512, 1024, 2048 or 4096");
}

}  // namespace

Profile builtin_profile(std::string_view name) {
  if (name != "generic") throw SettingError(fmt::format("no profile is named '{}'; the built-in one is generic", name));
  Profile profile{};
  apply(profile, toml::parse(kGeneric));
  return profile;
}

void override_value(Profile& profile, std::string_view assignment) {
  try {
    const toml::table values = toml::parse(assignment);
    if (values.size() == 1) return apply(profile, values);
  } catch (const toml::parse_error&) {
    // Reported below: the parser's wording speaks of documents and lines.
  }
  throw SettingError(fmt::format("'{}' is not KEY=VALUE with a number, true or false as its value", assignment));
}

}  // namespace uroce
