#include "profile/import.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "profile/devinfo.h"
#include "profile/files.h"
#include "profile/keys.h"

namespace uroce {
namespace {

constexpr uint64_t kXrcFlag = 1 << 20;
constexpr uint64_t kRawIpChecksumFlag = 1 << 26;

// A port that is down has its own values for these.
bool is_of_the_link(std::string_view key) { return key.starts_with("active_") || key == "subnet_timeout"; }

bool have_same_limits(const PastedDevice& first, const PastedDevice& other) {
  return std::ranges::all_of(first.values, [&](const auto& entry) {
    const auto found = other.values.find(entry.first);
    return is_of_the_link(entry.first) || found == other.values.end() || found->second.value == entry.second.value;
  });
}

PastedDevice choose_device(const std::vector<PastedDevice>& devices, std::string_view origin, std::string_view wanted,
                           Words& notes) {
  if (devices.empty()) throw SettingError(fmt::format("{} holds no output of `ibv_devinfo -v` as UTF-8 text", origin));
  Words names;
  for (const PastedDevice& device : devices) names.push_back(device.name);
  if (!wanted.empty()) {
    const auto found = std::ranges::find(devices, wanted, &PastedDevice::name);
    if (found == devices.end())
      throw SettingError(fmt::format("{} has no device '{}'; it has {}", origin, wanted, fmt::join(names, ", ")));
    return *found;
  }
  if (!std::ranges::all_of(devices, [&](const auto& other) { return have_same_limits(devices.front(), other); })) {
    notes.push_back(
        fmt::format("the devices {} differ; took the first, {}. `uroce profile import --device NAME` takes another",
                    fmt::join(names, ", "), names.front()));
  }
  return devices.front();
}

class Importer {
 public:
  Importer(PastedDevice device, Import& result) : device_(std::move(device)), result_(result) {}

  void run(std::string_view origin) {
    const auto is_verbose = [](const auto& entry) {
      return entry.first.starts_with("max_") && entry.first != "max_mtu";
    };
    if (std::ranges::none_of(device_.values, is_verbose)) {
      if (!has("vendor_id"))
        throw SettingError(
            fmt::format("{} has neither limits nor a vendor_id; add -v, as in `ibv_devinfo -v`", origin));
      result_.notes.emplace_back("the paste has no limits, so all of them are assumed; `ibv_devinfo -v` shows them");
    }
    result_.notes = concatenated(std::move(result_.notes), device_.remarks);
    drop_bad_values();
    infer_link_layer();
    choose_base();
    drop_what_only_efa_has();
    imply_absent_lines();
    follow_xrc_flag();
    lay_out_gids();
    assume_the_rest();
    keep_finer_limits();
    state("summary", fmt::format("Imported from {}", device_.name.empty() ? "ibv_devinfo" : device_.name),
          Mark::kGiven);
    result_.description.overlay(device_.values);
    result_.description.profile();
    // As the description has them: atomic_cap has become the keys that it stands for.
    const unsigned layer = result_.description.find("summary")->layer;
    result_.statements = result_.description.statements();
    std::erase_if(result_.statements, [&](const auto& entry) { return entry.second.layer != layer; });
  }

 private:
  static Words concatenated(Words first, const Words& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }
  bool has(std::string_view key) const { return device_.values.contains(key); }
  std::optional<uint64_t> number(std::string_view key) const {
    const auto found = device_.values.find(key);
    return found == device_.values.end() ? std::nullopt : std::optional{std::get<uint64_t>(found->second.value)};
  }
  const Statement* in_base(std::string_view key) const { return result_.description.find(key); }
  void state(const std::string& key, Value value, Mark mark) {
    device_.values.try_emplace(key, Statement{std::move(value), mark, "the paste"});
  }

  void drop_bad_values() {
    std::erase_if(device_.values, [&](const auto& entry) {
      try {
        Description{}.overlay({entry});
        return false;
      } catch (const SettingError& error) {
        result_.notes.push_back(fmt::format("{}; left it out", error.what()));
        return true;
      }
    });
  }

  // A paste may stop before its port. Only an Ethernet port has raw packets.
  void infer_link_layer() {
    if ((number("device_cap_flags").value_or(0) & kRawIpChecksumFlag) != 0)
      state("link_layer", std::string{"Ethernet"}, Mark::kAssumed);
  }

  // Of the vendor's profiles, the one of the same link layer, then of the same part, then with most in common.
  void choose_base() {
    constexpr size_t kWeightOfLinkLayer = 1000;
    constexpr size_t kWeightOfPart = 100;
    const auto vendor = number("vendor_id");
    size_t best = 0;
    for (const std::string& name : builtin_names()) {
      const Description candidate = load_description(name);
      const auto is_vendor = [&](const char* key) {
        return candidate.find(key) != nullptr && vendor == std::get<uint64_t>(candidate.find(key)->value);
      };
      if (!is_vendor("vendor_id") && !is_vendor("pci_vendor_id")) continue;
      size_t score = 1;
      for (const auto& [key, statement] : device_.values) {
        const Statement* theirs = candidate.find(key);
        if (theirs != nullptr && theirs->value == statement.value)
          score += key == "link_layer" ? kWeightOfLinkLayer : (key == "vendor_part_id" ? kWeightOfPart : 1);
      }
      if (score > best) std::tie(best, result_.base) = std::pair{score, name};
    }
    if (best == 0) {
      result_.base = builtin_names().front();
      result_.notes.push_back(
          fmt::format("{}; error numbers and quirks are assumed from {}",
                      vendor ? fmt::format("no built-in profile has vendor {:#x}", *vendor) : "vendor_id is missing",
                      result_.base));
    } else {
      result_.notes.push_back(fmt::format(
          "ibv_devinfo does not show the inline size, opcodes, error numbers or quirks; they are assumed from {}",
          result_.base));
    }
    result_.description = load_description(result_.base);
  }

  // Other vendors' devices may be unspecified too, and are nothing like it.
  void drop_what_only_efa_has() {
    if (result_.description.profile().is_efa()) return;
    for (const auto& [key, word] : {std::pair{"transport", "EFA"}, {"link_layer", "Unspecified"}}) {
      if (!has(key) || device_.values.at(key).value != Value{std::string{word}}) continue;
      device_.values.erase(key);
      result_.notes.push_back(fmt::format("the {} is unspecified, and the device is no EFA; left it out", key));
    }
  }

  // ibv_devinfo leaves out what a device lacks.
  void imply_absent_lines() {
    if (has("max_mr_size") && has("fw_ver")) state("board_id", std::string{}, Mark::kSeen);
    if (number("max_fmr") == 0U) state("max_map_per_fmr", uint64_t{0}, Mark::kSeen);
    if (number("max_srq") == 0U) {
      for (const char* key : {"max_srq_wr", "max_srq_sge"}) state(key, uint64_t{0}, Mark::kSeen);
    }
    if (has("num_comp_vectors") || (has("max_qp") && has("max_mtu"))) {
      for (const char* key : {"max_dm_size", "max_cq_count", "max_cq_period"}) state(key, uint64_t{0}, Mark::kSeen);
    }
  }

  // The paste has only the lower of the send and receive limits.
  void keep_finer_limits() {
    for (const Key& key : keys()) {
      if (key.follows.empty() || has(key.name) || !result_.description.statements().contains(key.name)) continue;
      const auto coarse = number(key.follows);
      if (coarse && in_base(key.follows)->value == Value{*coarse})
        state(std::string{key.name}, in_base(key.name)->value, Mark::kAssumed);
    }
    if (has("max_sge") && number("max_sge_rd") > number("max_send_sge").value_or(*number("max_sge"))) {
      device_.values.erase("max_send_sge");
      state("max_send_sge", *number("max_sge_rd"), Mark::kAssumed);
    }
    if (has("max_pkeys") && number("pkey_tbl_len") > number("max_pkeys")) device_.values.erase("max_pkeys");
    if (has("pkey_tbl_len")) state("max_pkeys", *number("pkey_tbl_len"), Mark::kAssumed);
  }

  void follow_xrc_flag() {
    if (!has("device_cap_flags")) return;
    const auto& before = std::get<Words>(in_base("qp_types")->value);
    Words types = before;
    std::erase(types, "XRC");
    if ((*number("device_cap_flags") & kXrcFlag) != 0) types.emplace_back("XRC");
    if (types != before) state("qp_types", types, Mark::kAssumed);
  }

  // A blanked address is taken to be of the kind that is usual there.
  std::string kind_of_gid(size_t index, const std::string& text) const {
    const auto says = [&](const char* key, const char* word) {
      return has(key) && device_.values.at(key).value == Value{std::string{word}};
    };
    if (says("transport", "iWARP")) return "mac";
    if (says("link_layer", "InfiniBand")) return "link-local";
    const auto contains = [&](const char* part) { return text.find(part) != std::string::npos; };
    const auto& usual = std::get<Words>(in_base("gid_table")->value);
    std::string kind = index < usual.size() ? usual[index] : "ipv4";
    if (text.starts_with(" fe80")) {
      kind = "link-local";
    } else if (contains("::ffff:") || contains("0000:ffff:")) {
      kind = "ipv4";
    } else if (text.size() > 5 && parse_unsigned("0x" + text.substr(1, 4)).value_or(0) != 0) {
      kind = "ipv6";
    } else if (kind.ends_with("-v1")) {
      if (!contains("RoCE v")) return kind;
      kind.resize(kind.rfind('-'));
    }
    return contains("RoCE v1") ? kind + "-v1" : kind;
  }

  void lay_out_gids() {
    if (has("gid_tbl_len")) device_.gids.erase(device_.gids.lower_bound(*number("gid_tbl_len")), device_.gids.end());
    if (device_.gids.empty()) return;
    Words table(device_.gids.rbegin()->first + 1, "empty");
    for (const auto& [index, text] : device_.gids) table[index] = kind_of_gid(index, text);
    state("gid_table", table, Mark::kSeen);
    state("gid_tbl_len", std::max<uint64_t>(table.size(), std::get<uint64_t>(in_base("gid_tbl_len")->value)),
          Mark::kAssumed);
  }

  // Written out, so that nothing seen on another card passes for having been seen on this one.
  void assume_the_rest() {
    Words missing;
    Words inherited = concatenated(devinfo_keys(), {"gid_table", "max_dm_size", "max_cq_count", "max_cq_period"});
    std::ranges::replace(inherited, std::string{"atomic_cap"}, std::string{"atomics"});
    for (const std::string& key : inherited) {
      if (has(key == "atomics" ? "atomic_cap" : key)) continue;
      const auto found = result_.description.statements().find(key);
      if (found == result_.description.statements().end()) {
        missing.push_back(fmt::format("{} (derived)", key));
        continue;
      }
      Value value = found->second.value;
      if (key == "max_sge_rd") value = std::min(std::get<uint64_t>(value), *number("max_sge"));
      if (auto* gids = std::get_if<Words>(&value); key == "gid_table")
        gids->resize(std::min<size_t>(gids->size(), *number("gid_tbl_len")));
      missing.push_back(fmt::format("{} = {}", key, text_of(key, value)));
      if (find_key(key)->follows.empty()) state(key, value, Mark::kAssumed);
    }
    if (!missing.empty())
      result_.notes.push_back(fmt::format("missing, and assumed from {}: {}", result_.base, fmt::join(missing, "; ")));
  }

  PastedDevice device_;
  Import& result_;
};

}  // namespace

Import import_devinfo(std::string_view text, std::string_view origin, std::string_view device) {
  Import result;
  Importer{choose_device(parse_devinfo(text, origin), origin, device, result.notes), result}.run(origin);
  return result;
}

}  // namespace uroce
