#include "engine/names.h"

#include <array>
#include <bit>
#include <span>

#include "diag/statuses.h"
#include "engine/opcodes.h"

namespace uroce::engine {
namespace {

std::string_view pick(std::initializer_list<std::string_view> names, unsigned index) {
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace

std::string_view name_of(ibv_qp_state state) {
  return pick({"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, state);
}

std::string_view name_of(ibv_qp_type type) {
  if (type == kSrd) return "SRD";
  if (is_dc_type(type)) return type == kDci ? "DCI" : "DCT";
  return pick(
      {"SMI", "GSI", "RC", "UC", "UD", "RAW_IPV6", "RAW_ETHERTYPE", "unknown", "RAW_PACKET", "XRC_SEND", "XRC_RECV"},
      type);
}

std::string_view name_of(ibv_wc_status status) {
  return status < diag::kStatusNames.size() ? diag::kStatusNames.at(status) : "unknown";
}

std::string_view name_of_right(uint32_t access_flag) {
  return pick({"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND", "ZERO_BASED", "ON_DEMAND",
               "HUGETLB", "FLUSH_GLOBAL"},
              std::countr_zero(access_flag));
}

}  // namespace uroce::engine
