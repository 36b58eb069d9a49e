#include "profile/keys.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>
#include <toml++/toml.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <climits>
#include <numeric>
#include <sstream>

#include "base/ids.h"
#include "profile/outcomes.h"

namespace uroce {
namespace {

using Kind = Key::Kind;

std::optional<uint32_t> place_among(std::string_view words, std::string_view word) {
  for (uint32_t place = 0; !words.empty() && word != "-"; ++place) {
    const std::string_view next = words.substr(0, words.find(' '));
    if (next == word) return place;
    words.remove_prefix(std::min(next.size() + 1, words.size()));
  }
  return std::nullopt;
}

template <auto kMember>
void store(Profile& profile, const Key& key, const Value& value) {
  auto& field = profile.*kMember;
  using Field = std::remove_reference_t<decltype(field)>;
  if constexpr (std::is_same_v<Field, std::string>) {
    field = std::get<std::string>(value);
  } else if constexpr (std::is_same_v<Field, std::vector<GidKind>>) {
    for (const std::string& word : std::get<Words>(value))
      field.push_back(static_cast<GidKind>(*place_among(key.words, word)));
  } else if constexpr (std::is_same_v<Field, std::vector<int>>) {
    for (const std::string& word : std::get<Words>(value)) field.push_back(std::stoi(word));
  } else if (const auto* word = std::get_if<std::string>(&value)) {
    field = static_cast<Field>(*place_among(key.words, *word));
  } else if (const auto* members = std::get_if<Words>(&value)) {
    uint32_t bits = 0;
    for (const std::string& member : *members) bits |= 1U << *place_among(key.words, member);
    field = static_cast<Field>(bits);
  } else if (const auto* number = std::get_if<uint64_t>(&value)) {
    // Firmware reports unsigned counts, and verbs holds them in an int.
    field = static_cast<Field>(key.kind == Kind::kDecimal ? std::min<uint64_t>(*number, INT_MAX) : *number);
  } else {
    field = static_cast<Field>(std::get<bool>(value));
  }
}

template <auto kMember>
constexpr Key count(std::string_view name, uint64_t least = 0, uint64_t most = UINT32_MAX,
                    std::string_view follows = {}) {
  return {name, Kind::kDecimal, store<kMember>, least, most, {}, follows};
}

template <auto kMember>
constexpr Key hex(std::string_view name, uint64_t least = 0, uint64_t most = UINT32_MAX) {
  return {name, Kind::kHex, store<kMember>, least, most};
}

template <auto kMember>
constexpr Key of(Kind kind, std::string_view name, std::string_view words = {}) {
  return {name, kind, store<kMember>, 0, 0, words};
}

// `words` are allowed beside the numbers.
template <auto kMember>
constexpr Key per_device(std::string_view name, uint64_t most, std::string_view words = {}) {
  return {name, Kind::kPerDevice, store<kMember>, 0, most, words};
}

constexpr std::string_view kOdpWords = "SEND RECV WRITE READ ATOMIC SRQ";
constexpr std::string_view kRoundings = "none power-of-two power-of-two-less-one";
constexpr std::string_view kQueueRoundings = "none power-of-two power-of-two-less-one blocks";

using P = Profile;
using enum Key::Kind;
constexpr auto kKeys = std::to_array<Key>({
    of<&P::summary>(kText, "summary"),
    of<&P::transport>(kChoice, "transport", "InfiniBand iWARP EFA"),
    of<&P::fw_ver>(kText, "fw_ver"),
    hex<&P::vendor_id>("vendor_id", 0, 0xff'ffff),
    hex<&P::pci_vendor_id>("pci_vendor_id", 0, 0xffff),
    count<&P::vendor_part_id>("vendor_part_id", 0, INT_MAX),
    hex<&P::hw_ver>("hw_ver"),
    of<&P::board_id>(kText, "board_id"),
    of<&P::hca_type>(kText, "hca_type"),
    count<&P::phys_port_cnt>("phys_port_cnt", 1, 254),
    count<&P::num_comp_vectors>("num_comp_vectors", 1),
    hex<&P::device_cap_flags>("device_cap_flags"),
    of<&P::shared_with_host>(kFlag, "shared_with_host"),
    of<&P::passive_may_send_first>(kFlag, "passive_may_send_first"),
    count<&P::local_ca_ack_delay>("local_ca_ack_delay", 0, 31),

    of<&P::pci_driver>(kText, "pci_driver"),
    hex<&P::pci_class>("pci_class", 0, 0xff'ffff),
    count<&P::pci_generation>("pci_generation", 1, 6),
    count<&P::pci_lanes>("pci_lanes", 1, 32),
    hex<&P::pci_domain>("pci_domain", 1, 0xffff),
    per_device<&P::numa_node>("numa_node", 1023, "-1"),
    per_device<&P::pci_switch>("pci_switch", kMaxDevices),

    count<&P::max_qp>("max_qp", 1),
    count<&P::max_qp_wr>("max_qp_wr", 1),
    count<&P::max_send_wr>("max_send_wr", 1, UINT32_MAX, "max_qp_wr"),
    count<&P::max_recv_wr>("max_recv_wr", 1, UINT32_MAX, "max_qp_wr"),
    count<&P::max_sge>("max_sge", 1, kSgeCeiling),
    count<&P::max_send_sge>("max_send_sge", 1, kSgeCeiling, "max_sge"),
    count<&P::max_recv_sge>("max_recv_sge", 1, kSgeCeiling, "max_sge"),
    count<&P::max_sge_rd>("max_sge_rd", 0, kSgeCeiling),
    count<&P::max_inline_data>("max_inline_data", 0, kInlineCeiling),
    count<&P::min_inline_data>("min_inline_data", 0, kInlineCeiling),
    count<&P::max_qp_rd_atom>("max_qp_rd_atom"),
    count<&P::max_qp_init_rd_atom>("max_qp_init_rd_atom"),
    count<&P::max_res_rd_atom>("max_res_rd_atom"),
    count<&P::max_cq>("max_cq", 1),
    count<&P::max_cqe>("max_cqe", 1),
    count<&P::max_cq_count>("max_cq_count", 0, UINT16_MAX),
    count<&P::max_cq_period>("max_cq_period", 0, UINT16_MAX),
    count<&P::max_srq>("max_srq"),
    count<&P::max_srq_wr>("max_srq_wr"),
    count<&P::max_srq_sge>("max_srq_sge", 0, kSgeCeiling),
    count<&P::max_pd>("max_pd", 1),
    count<&P::max_mr>("max_mr", 1),
    count<&P::max_mw>("max_mw"),
    hex<&P::max_mr_size>("max_mr_size", 1, UINT64_MAX),
    hex<&P::page_size_cap>("page_size_cap", 0, UINT64_MAX),
    count<&P::max_fmr>("max_fmr"),
    count<&P::max_map_per_fmr>("max_map_per_fmr"),
    count<&P::max_dm_size>("max_dm_size"),
    count<&P::max_ah>("max_ah"),
    count<&P::max_mcast_grp>("max_mcast_grp"),
    count<&P::max_mcast_qp_attach>("max_mcast_qp_attach"),
    count<&P::max_total_mcast_qp_attach>("max_total_mcast_qp_attach"),
    hex<&P::completion_timestamp_mask>("completion_timestamp_mask", 0, UINT64_MAX),
    count<&P::hca_core_clock>("hca_core_clock"),

    count<&P::max_sq_id>("max_sq_id"),
    count<&P::max_rq_id>("max_rq_id"),
    count<&P::max_cq_id>("max_cq_id"),
    count<&P::max_requester_sq_size>("max_requester_sq_size"),
    count<&P::max_responder_sq_size>("max_responder_sq_size"),
    count<&P::max_requester_rq_size>("max_requester_rq_size"),
    count<&P::max_responder_rq_size>("max_responder_rq_size"),
    count<&P::max_send_wqe_size>("max_send_wqe_size"),
    count<&P::max_recv_wqe_size>("max_recv_wqe_size"),
    count<&P::send_wqe_header>("send_wqe_header", 0, 1024),
    count<&P::recv_wqe_header>("recv_wqe_header", 0, 1024),

    of<&P::send_queue_rounding>(kChoice, "send_queue_rounding", kQueueRoundings),
    of<&P::recv_queue_rounding>(kChoice, "recv_queue_rounding",
                                "none power-of-two power-of-two-less-one blocks descriptors"),
    count<&P::min_qp_wr>("min_qp_wr", 0, 1024),
    count<&P::min_srq_wr>("min_srq_wr", 0, 1024),
    of<&P::reports_rounded_depths>(kFlag, "reports_rounded_depths"),
    of<&P::cq_rounding>(kChoice, "cq_rounding", kRoundings),
    of<&P::srq_rounding>(kChoice, "srq_rounding", kRoundings),
    of<&P::inline_rounding>(kChoice, "inline_rounding", "none zero shared-with-sges"),
    of<&P::inline_flag_ignored>(kFlag, "inline_flag_ignored"),
    of<&P::sge_caps_ignored>(kFlag, "sge_caps_ignored"),
    of<&P::srq_can_be_queried>(kFlag, "srq_can_be_queried"),
    of<&P::srq_limit_event>(kFlag, "srq_limit_event"),
    of<&P::srq_qp_checks_recv_wr>(kFlag, "srq_qp_checks_recv_wr"),

    of<&P::qp_types>(kSet, "qp_types", "- - RC UC UD - - - - XRC"),
    of<&P::opcodes>(kSet, "opcodes",
                    "RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ - - LOCAL_INV BIND_MW SEND_WITH_INV "
                    "- - - - FLUSH ATOMIC_WRITE"),
    of<&P::rdma_read>(kFlag, "rdma_read"),
    of<&P::rdma_write>(kFlag, "rdma_write"),
    of<&P::vendor_verbs>(kFlag, "vendor_verbs"),
    of<&P::unsolicited_write_recv>(kFlag, "unsolicited_write_recv"),
    hex<&P::max_rdma_size>("max_rdma_size", 1, kMessageCeiling),
    count<&P::reorder_one_in>("reorder_one_in"),
    of<&P::optional_verbs>(kSet, "optional_verbs",
                           "query_qp resize_cq create_cq_ex wr_calls rereg_mr reg_dmabuf_mr alloc_null_mr alloc_td "
                           "alloc_parent_domain import_device"),
    of<&P::general_odp_caps>(kSet, "general_odp_caps", "ODP_SUPPORT ODP_SUPPORT_IMPLICIT"),
    of<&P::rc_odp_caps>(kSet, "rc_odp_caps", kOdpWords),
    of<&P::uc_odp_caps>(kSet, "uc_odp_caps", kOdpWords),
    of<&P::ud_odp_caps>(kSet, "ud_odp_caps", kOdpWords),
    of<&P::xrc_odp_caps>(kSet, "xrc_odp_caps", kOdpWords),

    of<&P::atomics>(kFlag, "atomics"),
    of<&P::atomic_operations>(kSet, "atomic_operations", "- - - - - ATOMIC_CMP_AND_SWP ATOMIC_FETCH_AND_ADD"),
    of<&P::atomic_sizes>(kSet, "atomic_sizes", "1 2 4 8 16 32"),
    of<&P::atomics_reply_big_endian>(kChoice, "atomic_byte_order", "host big-endian"),
    of<&P::atomics_are_global>(kChoice, "atomic_scope", "device global"),
    of<&P::atomic_buffer>(kChoice, "atomic_buffer", "exact at-least first-aligned"),
    of<&P::atomic_right_needs_atomics>(kFlag, "atomic_right_needs_atomics"),

    of<&P::link_layer>(kChoice, "link_layer", "Ethernet InfiniBand Unspecified"),
    count<&P::max_mtu>("max_mtu", 256, 4096),
    count<&P::active_mtu>("active_mtu", 256, 4096, "max_mtu"),
    hex<&P::max_msg_sz>("max_msg_sz", 1),
    count<&P::max_pkeys>("max_pkeys", 0, 0x7ffe),
    count<&P::pkey_tbl_len>("pkey_tbl_len", 0, 0x7ffe, "max_pkeys"),
    count<&P::gid_tbl_len>("gid_tbl_len", 1, 4096),
    of<&P::gid_table>(kSequence, "gid_table", "empty link-local ipv4 ipv6 link-local-v1 ipv4-v1 ipv6-v1 mac"),
    of<&P::grh_required>(kFlag, "grh_required"),
    hex<&P::port_cap_flags>("port_cap_flags"),
    count<&P::max_vl_num>("max_vl_num", 0, 5),
    count<&P::subnet_timeout>("subnet_timeout", 0, 31),
    count<&P::active_width>("active_width", 1, 16),
    count<&P::active_speed>("active_speed", 1, 256),

    count<&P::early_resend_us>("early_resend_us", 0, 1'000'000),
    count<&P::min_ack_timeout_ms>("min_ack_timeout_ms", 0, 60'000),
    count<&P::linger_ms>("linger_ms", 0, 60'000),
    of<&P::datagram_read_ahead>(kFlag, "datagram_read_ahead"),
    of<&P::send_completes_first>(kFlag, "send_completes_first"),
    count<&P::cm_listener_wait_ms>("cm_listener_wait_ms", 0, 60'000),
    count<&P::cm_disconnect_wait_ms>("cm_disconnect_wait_ms", 0, 60'000),
    of<&P::last_word_placed_last>(kFlag, "last_word_placed_last"),
});

[[noreturn]] void refuse_key(std::string_view name) {
  constexpr size_t kLongestKey = 100;
  const std::string_view shown = name.substr(0, kLongestKey);
  const std::string_view table = name.starts_with(kDefaultsPrefix) ? kDefaultsPrefix : "";
  Words known{"extends", "format", "atomic_cap"};
  for (const Key& key : kKeys) known.push_back(fmt::format("{}{}", table, key.name));
  for (const std::string_view rule : adjustable_rules()) known.push_back(fmt::format("{}{}", kRulesPrefix, rule));
  throw SettingError(fmt::format("a profile has no key '{}'; the nearest is '{}'", shown, nearest(shown, known)));
}

// TOML has no integer above 2^63 - 1, so a number may come in quotes.
uint64_t checked_number(const Key& key, const Value& value) {
  std::optional<uint64_t> number;
  if (const auto* given = std::get_if<uint64_t>(&value)) number = *given;
  if (const auto* text = std::get_if<std::string>(&value)) number = parse_unsigned(*text);
  if (!number || *number < key.least || *number > key.most) {
    throw SettingError(fmt::format("{} must be a whole number from {} to {}, not {}", key.name, key.least, key.most,
                                   text_of(key.name, value)));
  }
  if (key.name.ends_with("_mtu") && !std::has_single_bit(*number))
    throw SettingError(fmt::format("{} must be 256, 512, 1024, 2048 or 4096, not {}", key.name, *number));
  return *number;
}

// Gives it in its usual case.
std::string checked_word(const Key& key, const Value& value) {
  const auto* word = std::get_if<std::string>(&value);
  if (word != nullptr && place_among(key.words, *word)) return *word;
  Words allowed = split_words(key.words);
  std::erase(allowed, "-");
  for (const std::string& candidate : allowed) {
    if (word != nullptr && strcasecmp(word->c_str(), candidate.c_str()) == 0) return candidate;
  }
  throw SettingError(fmt::format("{} takes {}, not {}", key.name, fmt::join(allowed, ", "), text_of({}, value)));
}

void check_text(const Key& key, const Value& value) {
  constexpr size_t kLongestVersion = 63;  // ibv_device_attr::fw_ver
  const auto* text = std::get_if<std::string>(&value);
  if (text == nullptr) throw SettingError(fmt::format("{} must be text in quotes", key.name));
  if (key.name == "fw_ver" && text->size() > kLongestVersion)
    throw SettingError(fmt::format("fw_ver holds at most {} bytes, not {}", kLongestVersion, text->size()));
  constexpr size_t kLongestDriver = 32;
  const auto is_of_name = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_' || c == '-'); };
  if (key.name == "pci_driver" && (text->size() > kLongestDriver || !std::ranges::all_of(*text, is_of_name))) {
    throw SettingError(fmt::format("pci_driver is up to {} letters, digits, '_' and '-', not {}", kLongestDriver,
                                   text_of(key.name, value)));
  }
}

// One number, or a list of them.
Words checked_per_device(const Key& key, const Value& value) {
  Words items{text_of({}, value)};
  if (const auto* text = std::get_if<std::string>(&value)) items = {*text};
  if (const auto* list = std::get_if<Words>(&value)) items = *list;
  if (items.empty() || items.size() > kMaxDevices)
    throw SettingError(fmt::format("{} takes 1 to {} numbers, not {}", key.name, kMaxDevices, items.size()));
  for (std::string& item : items) {
    if (!place_among(key.words, item)) item = std::to_string(checked_number(key, item));
  }
  return items;
}

std::string quoted_text(const std::string& text) {
  std::ostringstream out;
  out << toml::toml_formatter{toml::value{text}, toml::format_flags::allow_unicode_strings};
  return out.str();
}

}  // namespace

std::span<const Key> keys() { return kKeys; }

const Key* find_key(std::string_view name) {
  if (name.starts_with(kDefaultsPrefix)) name.remove_prefix(kDefaultsPrefix.size());
  const auto* key = std::ranges::find(kKeys, name, &Key::name);
  return key == kKeys.end() ? nullptr : key;
}

Value checked_value(std::string_view name, Value value) {
  if (const Rule* rule = name.starts_with(kRulesPrefix) ? adjustable_rule(name.substr(kRulesPrefix.size())) : nullptr) {
    const auto* word = std::get_if<std::string>(&value);
    parse_outcome(*rule, word != nullptr ? *word : text_of(name, value));
    return value;
  }
  const Key* key = find_key(name);
  if (key == nullptr) refuse_key(name);
  switch (key->kind) {
    case kDecimal:
    case kHex: return checked_number(*key, value);
    case kFlag:
      if (!std::holds_alternative<bool>(value))
        throw SettingError(fmt::format("{} must be true or false, not {}", name, text_of(name, value)));
      break;
    case kText: check_text(*key, value); break;
    case kChoice: return checked_word(*key, value);
    case kPerDevice: return checked_per_device(*key, value);
    case kSet:
    case kSequence:
      if (const auto* word = std::get_if<std::string>(&value)) value = Words{*word};
      if (!std::holds_alternative<Words>(value))
        throw SettingError(fmt::format("{} must be a list in brackets, not {}", name, text_of(name, value)));
      for (std::string& word : std::get<Words>(value)) word = checked_word(*key, word);
      break;
  }
  return value;
}

std::string text_of(std::string_view name, const Value& value) {
  if (const auto* number = std::get_if<uint64_t>(&value)) {
    if (*number > INT64_MAX) return fmt::format("\"{:#x}\"", *number);
    const Key* key = find_key(name);
    return key != nullptr && key->kind == kHex ? fmt::format("{:#x}", *number) : std::to_string(*number);
  }
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* text = std::get_if<std::string>(&value)) return quoted_text(*text);
  Words items;
  for (const std::string& word : std::get<Words>(value))
    items.push_back(parse_unsigned(word) || word == "-1" ? word : quoted_text(word));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

}  // namespace uroce
