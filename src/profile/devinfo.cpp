#include "profile/devinfo.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "profile/keys.h"

namespace uroce {
namespace {

// Those that are named as their keys and always printed.
constexpr std::string_view kUsualLabels =
    "transport fw_ver vendor_id vendor_part_id hw_ver phys_port_cnt max_mr_size page_size_cap max_qp max_qp_wr "
    "device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_res_rd_atom "
    "max_qp_init_rd_atom atomic_cap max_mw max_mcast_grp max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr "
    "max_srq max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay general_odp_caps rc_odp_caps uc_odp_caps ud_odp_caps "
    "xrc_odp_caps hca_core_clock num_comp_vectors max_mtu active_mtu link_layer max_msg_sz port_cap_flags max_vl_num "
    "pkey_tbl_len gid_tbl_len subnet_timeout active_width active_speed";
constexpr std::string_view kOtherLabels = "board_id max_map_per_fmr max_cq_count max_cq_period";

bool has_word(std::string_view words, std::string_view word) {
  return fmt::format(" {} ", words).find(fmt::format(" {} ", word)) != std::string::npos;
}

// Only what ibv_devinfo itself prints is kept. Quoting, markup, byte-order marks and wide spaces become gaps.
Words words_on(std::string_view line) {
  constexpr size_t kLongestLine = 512;  // Far past any value.
  line = line.substr(0, kLongestLine);
  line = line.substr(0, line.find('#', line.find(':')));
  std::string plain;
  for (size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (c == '\x1b') i = std::min(line.find('m', i), line.size());  // A colour.
    const bool kept = c > ' ' && c < '\x7f' && std::strchr(">|*`\"", c) == nullptr;
    if (c != '\\') plain += kept ? c : ' ';
  }
  return split_words(plain);
}

// A unit or a remark may follow, as in 156250kHZ. A figure in groups, as in 32,768, is not taken for its first part.
std::optional<uint64_t> leading_number(std::string_view word) {
  const bool is_hex = word.starts_with("0x") || word.starts_with("0X");
  const size_t end =
      std::min(word.find_first_not_of(is_hex ? "0123456789abcdefABCDEF" : "0123456789", is_hex ? 2 : 0), word.size());
  const std::string_view rest = word.substr(end);
  if (rest.find_first_of("0123456789xX?") != std::string_view::npos || rest.starts_with("..")) return std::nullopt;
  return parse_unsigned(word.substr(0, end));
}

class PasteReader {
 public:
  explicit PasteReader(std::string_view origin) : origin_(origin) {}

  void read_line(std::string_view line) {
    ++line_;
    read_value_ = false;
    const Words words = words_on(line);
    if (words.empty()) return;
    const std::string text = fmt::format("{}", fmt::join(words, " "));
    if (text.find("timestamp_mask not supported") != std::string::npos) state("completion_timestamp_mask", uint64_t{0});
    if (text.find("core clock not supported") != std::string::npos) state("hca_core_clock", uint64_t{0});
    if (const size_t gid = text.find("GID["); gid != std::string::npos) return read_gid(text.substr(gid));
    // A log's timestamp or a host's name may come before the label.
    for (size_t i = 0; i < words.size(); ++i) {
      const size_t colon = words[i].find(':');
      if (colon == std::string::npos) continue;
      Words rest{words.begin() + static_cast<ptrdiff_t>(i) + 1, words.end()};
      if (colon + 1 < words[i].size()) rest.insert(rest.begin(), words[i].substr(colon + 1));
      if (read_field(words[i].substr(0, colon), rest, text)) return;
    }
    read_list_item(words);
  }

  std::vector<PastedDevice> finish(bool ends_in_mid_line) {
    if (ends_in_mid_line && read_value_)
      device().remarks.push_back(fmt::format("the text stops on line {}, whose value may be cut short", line_));
    return std::move(devices_);
  }

 private:
  PastedDevice& device() { return devices_.empty() ? devices_.emplace_back() : devices_.back(); }

  // The first statement holds: later ones are of other ports.
  void state(const std::string& key, Value value) {
    device().values.try_emplace(key, Statement{std::move(value), Mark::kSeen, fmt::format("{}:{}", origin_, line_)});
  }

  bool read_field(const std::string& label, const Words& rest, std::string_view line) {
    if (label == "hca_id") {
      devices_.push_back({.name = rest.empty() ? "" : rest.front()});
      ports_ = 0;
      in_tag_matching_ = false;
    } else if (label == "port") {
      ++ports_;
    } else if (label == "max_num_tags" || label == "max_ops") {
      in_tag_matching_ = true;
    } else if (label.ends_with("_odp_caps")) {
      list_ = has_word(kUsualLabels, label) ? label : "";
      if (!list_.empty()) state(list_, Words{});
      return true;
    } else if (label == "timestamp_mask" || label == "completion_timestamp_mask") {
      read_value("completion_timestamp_mask", rest);
    } else if (label == "memory" && line.find("device memory") != std::string_view::npos) {
      read_value("max_dm_size", rest);
    } else if (has_word(kUsualLabels, label) || has_word(kOtherLabels, label)) {
      if (label != "max_sge" || !in_tag_matching_) read_value(label, rest);
    } else {
      if (line.ends_with(':')) list_.clear();
      return false;
    }
    list_.clear();
    return true;
  }

  void read_value(const std::string& key, const Words& rest) {
    if (rest.empty() || ports_ > 1) return;
    read_value_ = true;
    if (key == "transport" && rest.front() == "unspecified") return state(key, std::string{"EFA"});
    const Key* known = find_key(key);
    if (known == nullptr || known->kind == Key::Kind::kText || known->kind == Key::Kind::kChoice)
      return state(key, rest.front());
    std::string_view word = rest.front();
    if (key == "max_vl_num" || key == "active_width" || key == "active_speed") {  // As in "4X (2)": the code counts.
      const auto code = std::ranges::find_if(rest, [](const std::string& other) { return other.starts_with('('); });
      word = code == rest.end() ? std::string_view{} : std::string_view{*code}.substr(1);
    }
    const auto number = leading_number(word);
    state(key, number ? Value{*number} : Value{rest.front()});
  }

  void read_list_item(const Words& words) {
    if (list_.empty()) return;
    for (std::string_view word : words) {
      if (word.starts_with("SUPPORT_"))
        word.remove_prefix(word.find('_') + 1);
      else if (!word.starts_with("ODP_"))
        continue;
      if (has_word(find_key(list_)->words, word)) std::get<Words>(device().values.at(list_).value).emplace_back(word);
    }
  }

  void read_gid(std::string_view text) {
    const size_t close = text.find("]:");
    if (close == std::string_view::npos || ports_ > 1) return;
    const Words index = split_words(text.substr(4, close - 4));
    const auto number = index.size() == 1 ? parse_unsigned(index.front()) : std::nullopt;
    if (number && *number < find_key("gid_tbl_len")->most) device().gids.try_emplace(*number, text.substr(close + 2));
  }

  std::string_view origin_;
  std::vector<PastedDevice> devices_;
  size_t line_ = 0;
  size_t ports_ = 0;
  std::string list_;  // The key whose items follow.
  bool in_tag_matching_ = false;
  bool read_value_ = false;
};

}  // namespace

std::vector<PastedDevice> parse_devinfo(std::string_view text, std::string_view origin) {
  PasteReader reader{origin};
  for (const std::string_view line : split_lines(text)) reader.read_line(line);
  std::vector<PastedDevice> devices = reader.finish(!text.ends_with('\n') && !text.ends_with('\r'));
  // The words around a paste may mention a field or two.
  constexpr size_t kFewestFields = 3;
  std::erase_if(devices, [](const PastedDevice& device) { return device.values.size() < kFewestFields; });
  return devices;
}

bool is_devinfo(std::string_view text) { return !parse_devinfo(text, {}).empty(); }

Words devinfo_keys() {
  Words names = split_words(kUsualLabels);
  names.emplace_back("completion_timestamp_mask");
  return names;
}

}  // namespace uroce
