#include "inspect/fault/spec.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "base/error_names.h"
#include "base/words.h"
#include "diag/report_memory.h"
#include "diag/statuses.h"

namespace uroce::fault {
namespace {

struct KindInfo {
  std::string_view name;
  std::string_view keys;
  std::string_view needs = {};
};

#define UROCE_WHEN "rate nth count after for "
#define UROCE_ON_QP "device qp opcode "
constexpr auto kKinds = std::to_array<KindInfo>({
    {"drop", UROCE_WHEN UROCE_ON_QP},
    {"corrupt", UROCE_WHEN UROCE_ON_QP},
    {"duplicate", UROCE_WHEN UROCE_ON_QP},
    {"reorder", UROCE_WHEN UROCE_ON_QP "time"},
    {"delay", UROCE_WHEN UROCE_ON_QP "time", "time"},
    {"call", UROCE_WHEN "name errno site", "name"},
    {"completion", UROCE_WHEN UROCE_ON_QP "status", "status"},
    {"rnr", UROCE_WHEN UROCE_ON_QP "time"},
    {"cm-reject", UROCE_WHEN "device reason"},
    {"cm-timeout", UROCE_WHEN "device"},
    {"cq-overflow", UROCE_ON_QP "nth after"},
    {"srq-error", UROCE_ON_QP "nth after"},
    {"port-down", UROCE_ON_QP "nth after for port"},
    {"port-up", "device after port"},
    {"device-fatal", UROCE_ON_QP "nth after"},
    {"caps-query", ""},
});
#undef UROCE_WHEN
#undef UROCE_ON_QP

constexpr std::string_view kOpcodes =
    "SEND SEND_WITH_IMM SEND_WITH_INV RDMA_WRITE RDMA_WRITE_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP ATOMIC_FETCH_AND_ADD "
    "ATOMIC_WRITE FLUSH";

constexpr std::string_view kFunctions =
    "ibv_get_device_list ibv_open_device ibv_import_device ibv_close_device ibv_query_device ibv_query_device_ex "
    "ibv_query_port ibv_query_port_speed ibv_query_gid ibv_query_gid_ex ibv_query_gid_table ibv_query_gid_type "
    "ibv_query_pkey ibv_get_pkey_index ibv_query_rt_values_ex ibv_get_async_event "
    "ibv_alloc_pd ibv_dealloc_pd ibv_import_pd ibv_alloc_td ibv_dealloc_td ibv_alloc_parent_domain ibv_open_xrcd "
    "ibv_close_xrcd ibv_create_ah ibv_destroy_ah ibv_init_ah_from_wc ibv_create_ah_from_wc "
    "ibv_reg_mr ibv_reg_mr_iova ibv_reg_mr_ex ibv_reg_dmabuf_mr ibv_reg_buf_mr ibv_reg_dm_mr ibv_rereg_mr ibv_dereg_mr "
    "ibv_import_mr ibv_alloc_null_mr ibv_advise_mr ibv_alloc_buf ibv_alloc_mw ibv_dealloc_mw ibv_bind_mw "
    "ibv_alloc_dm ibv_free_dm ibv_import_dm ibv_memcpy_to_dm ibv_memcpy_from_dm "
    "ibv_create_comp_channel ibv_destroy_comp_channel ibv_create_cq ibv_create_cq_ex ibv_resize_cq ibv_modify_cq "
    "ibv_destroy_cq ibv_poll_cq ibv_start_poll ibv_req_notify_cq ibv_get_cq_event "
    "ibv_create_srq ibv_create_srq_ex ibv_modify_srq ibv_query_srq ibv_get_srq_num ibv_destroy_srq ibv_post_srq_recv "
    "ibv_create_qp ibv_create_qp_ex ibv_open_qp ibv_modify_qp ibv_query_qp ibv_destroy_qp ibv_attach_mcast "
    "ibv_detach_mcast ibv_post_send ibv_post_recv ibv_wr_complete "
    "rdma_create_event_channel rdma_get_cm_event rdma_write_cm_event rdma_migrate_id rdma_get_devices rdma_create_id "
    "rdma_destroy_id rdma_set_option rdma_bind_addr rdma_listen rdma_resolve_addr rdma_resolve_route rdma_connect "
    "rdma_accept rdma_establish rdma_reject rdma_reject_ece rdma_notify rdma_disconnect rdma_set_local_ece "
    "rdma_get_remote_ece rdma_join_multicast rdma_join_multicast_ex rdma_leave_multicast rdma_init_qp_attr "
    "rdma_create_qp rdma_create_qp_ex rdma_create_srq rdma_create_srq_ex rdma_create_ep rdma_get_request "
    "rdma_getaddrinfo rdma_resolve_addrinfo rdma_query_addrinfo "
    "efadv_query_device efadv_query_ah efadv_query_mr efadv_create_driver_qp efadv_create_qp_ex efadv_query_qp_wqs "
    "efadv_get_max_sq_depth efadv_get_max_rq_depth efadv_create_cq efadv_query_cq "
    "mlx5dv_open_device mlx5dv_query_device mlx5dv_create_cq mlx5dv_create_qp mlx5dv_init_obj mlx5dv_create_mkey "
    "mlx5dv_destroy_mkey mlx5dv_dci_stream_id_reset mlx5dv_get_clock_info mlx5dv_query_port "
    "mlx5dv_reserved_qpn_alloc mlx5dv_reserved_qpn_dealloc";

constexpr size_t kLongestFaults = 4000;

size_t position_among(const Words& known, std::string_view word, std::string_view what) {
  const auto found = std::ranges::find(known, word);
  if (found == known.end())
    throw SettingError(fmt::format("there is no {} '{}'; the nearest is '{}'", what, word, nearest(word, known)));
  return found - known.begin();
}

std::string_view without(std::string_view prefix, std::string_view word) {
  return word.starts_with(prefix) ? word.substr(prefix.size()) : word;
}

std::string in_capitals(std::string word) {
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::toupper(c); });
  return word;
}

uint64_t number_of(std::string_view key, std::string_view value, uint64_t most) {
  const auto number = parse_unsigned(value);
  if (!number || *number < 1 || *number > most)
    throw SettingError(fmt::format("{} must be a whole number from 1 to {}, not '{}'", key, most, value));
  return *number;
}

// The number, and what follows it.
std::pair<double, std::string_view> split_unit(std::string_view key, std::string_view value) {
  double number = 0;
  const auto [rest, error] = std::from_chars(value.begin(), value.end(), number);
  if (error != std::errc{} || !std::isfinite(number) || number < 0)
    throw SettingError(fmt::format("{} must begin with a number that is not negative, not '{}'", key, value));
  return {number, trimmed({rest, value.end()})};
}

Duration duration_of(std::string_view key, std::string_view value) {
  constexpr std::array kNanoseconds{1.0, 1e3, 1e3, 1e6, 1e9, 60e9};
  const auto [number, unit] = split_unit(key, value);
  if (unit.empty() && number != 0)
    throw SettingError(fmt::format("{} needs a unit, as in {}ms or {}s", key, value, value));
  const double nanoseconds =
      unit.empty() ? 0 : number * kNanoseconds.at(position_among(split_words("ns us µs ms s min"), unit, "unit"));
  if (nanoseconds > 86'400e9) throw SettingError(fmt::format("{} must be at most a day, not '{}'", key, value));
  return Duration{static_cast<Duration::rep>(nanoseconds)};
}

double rate_of(std::string_view value) {
  const auto [number, unit] = split_unit("rate", value);
  const double rate = unit == "%" ? number / 100 : number;
  if ((!unit.empty() && unit != "%") || rate > 1)
    throw SettingError(fmt::format("rate must be from 0% to 100%, or from 0 to 1, not '{}'", value));
  return rate;
}

int errno_of(const std::string& value) {
  constexpr int kLastErrno = 133;
  if (parse_unsigned(value)) return static_cast<int>(number_of("errno", value, kLastErrno));
  if (in_capitals(value) == "ENOTSUP") return ENOTSUP;
  Words names;
  for (int error = 1; error <= kLastErrno; ++error)
    names.emplace_back(errno_name(error) != nullptr ? errno_name(error) : "-");
  return 1 + static_cast<int>(position_among(names, in_capitals(value), "errno"));
}

std::string opcode_of(Kind kind, const std::string& value) {
  Words known = split_words(kOpcodes);
  if (is_about_packets(kind)) known.emplace_back("ACK");
  if (kind == Kind::kCompletion) known.insert(known.end(), {"RECV", "BIND_MW", "LOCAL_INV"});
  std::string word{without("IBV_WR_", in_capitals(value))};
  if (word.starts_with("WRITE") || word == "READ") word.insert(0, "RDMA_");
  return known[position_among(known, word, "opcode")];
}

void assign(Spec& spec, std::string_view key, const std::string& value) {
  if (key == "rate") spec.rate = rate_of(value);
  if (key == "nth") spec.nth = number_of(key, value, INT64_MAX);
  if (key == "count") spec.count = number_of(key, value, INT64_MAX);
  if (key == "after") spec.after = duration_of(key, value);
  if (key == "for") spec.lasting = duration_of(key, value);
  if (key == "time") spec.time = duration_of(key, value);
  if (key == "device") spec.device = value;
  if (key == "port") spec.port = number_of(key, value, 254);
  if (key == "qp") (value.starts_with("0x") ? spec.qpn : spec.qp_order) = number_of(key, value, 0xff'ffff);
  if (key == "opcode") spec.opcode = opcode_of(spec.kind, value);
  if (key == "site") spec.site = value;
  if (key == "errno") spec.error = errno_of(value);
  if (key == "reason") spec.reason = number_of(key, value, UINT16_MAX);
  if (key == "name") {
    position_among(split_words(kFunctions), value, "function that can fail named");
    spec.name = value;
  }
  if (key == "status") {
    const Words errors{diag::kStatusNames.begin() + 1, diag::kStatusNames.end()};
    spec.status = 1 + position_among(errors, without("IBV_WC_", in_capitals(value)), "error status");
  }
}

Spec parse_fault(std::string_view text) {
  Words kinds;
  for (const KindInfo& info : kKinds) kinds.emplace_back(info.name);
  const size_t colon = std::min(text.find(':'), text.size());
  Spec spec{static_cast<Kind>(position_among(kinds, trimmed(text.substr(0, colon)), "fault")), std::string{text}};
  const KindInfo& info = kKinds.at(static_cast<size_t>(spec.kind));
  const Words keys = split_words(info.keys);

  Words given;
  for (const std::string& assignment : split_at(',', text.substr(std::min(colon + 1, text.size())))) {
    const size_t equals = std::min(assignment.find('='), assignment.size());
    const std::string key{trimmed(std::string_view{assignment}.substr(0, equals))};
    if (keys.empty()) throw SettingError(fmt::format("{} takes no keys", info.name));
    if (std::ranges::find(keys, key) == keys.end()) {
      throw SettingError(fmt::format("{} has no key '{}'; the nearest is '{}', of {}", info.name, key,
                                     nearest(key, keys), fmt::join(keys, ", ")));
    }
    if (equals + 1 >= assignment.size()) throw SettingError(fmt::format("{} has no value", key));
    if (std::ranges::find(given, key) != given.end()) throw SettingError(fmt::format("{} is given twice", key));
    assign(spec, given.emplace_back(key), std::string{trimmed(std::string_view{assignment}.substr(equals + 1))});
  }
  const auto has = [&](std::string_view key) { return std::ranges::find(given, key) != given.end(); };
  if (!info.needs.empty() && !has(info.needs)) throw SettingError(fmt::format("{} needs {}=", info.name, info.needs));
  if (has("rate") && has("nth")) throw SettingError("it can have a rate or an nth, not both");
  if (is_incident(spec.kind) && has("opcode") && !has("nth"))
    throw SettingError("opcode chooses requests, so it needs nth");
  if ((has("nth") && !has("count")) || is_incident(spec.kind)) spec.count = 1;
  return spec;
}

}  // namespace

std::vector<Spec> parse_faults(std::string_view text) {
  if (text.size() > kLongestFaults) throw SettingError(fmt::format("the faults must fit in {} bytes", kLongestFaults));
  std::vector<Spec> specs;
  for (const std::string& one : split_at(';', text)) {
    try {
      specs.push_back(parse_fault(one));
    } catch (const SettingError& error) {
      throw SettingError(fmt::format("fault '{}': {}", one, error.what()));
    }
  }
  if (specs.size() > diag::kMostFaults)
    throw SettingError(fmt::format("there can be at most {} faults", diag::kMostFaults));
  return specs;
}

void check_targets(const std::vector<Spec>& specs, const Words& devices, uint32_t ports) {
  for (const Spec& spec : specs) {
    if (!spec.device.empty()) position_among(devices, spec.device, "device");
    if (spec.port > ports) throw SettingError(fmt::format("fault '{}': phys_port_cnt is {}", spec.text, ports));
  }
}

bool depends_on_seed(const std::vector<Spec>& specs) {
  return std::ranges::any_of(specs, [](const Spec& spec) { return spec.rate < 1; });
}

bool can_fail(std::string_view function) {
  static const Words* const functions = new Words{split_words(kFunctions)};
  return std::ranges::find(*functions, function) != functions->end();
}

}  // namespace uroce::fault
