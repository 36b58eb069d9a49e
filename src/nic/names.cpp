#include "nic/names.h"

#include <array>
#include <bit>
#include <span>

namespace uroce::nic {
namespace {

std::string_view pick(std::initializer_list<std::string_view> names, unsigned index) {
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace

std::string_view name_of(ibv_qp_state state) {
  return pick({"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, state);
}

std::string_view name_of(ibv_qp_type type) {
  return pick(
      {"SMI", "GSI", "RC", "UC", "UD", "RAW_IPV6", "RAW_ETHERTYPE", "unknown", "RAW_PACKET", "XRC_SEND", "XRC_RECV"},
      type);
}

std::string_view name_of(ibv_wc_status status) {
  return pick({"SUCCESS",          "LOC_LEN_ERR",       "LOC_QP_OP_ERR",     "LOC_EEC_OP_ERR",
               "LOC_PROT_ERR",     "WR_FLUSH_ERR",      "MW_BIND_ERR",       "BAD_RESP_ERR",
               "LOC_ACCESS_ERR",   "REM_INV_REQ_ERR",   "REM_ACCESS_ERR",    "REM_OP_ERR",
               "RETRY_EXC_ERR",    "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR",  "REM_INV_RD_REQ_ERR",
               "REM_ABORT_ERR",    "INV_EECN_ERR",      "INV_EEC_STATE_ERR", "FATAL_ERR",
               "RESP_TIMEOUT_ERR", "GENERAL_ERR"},
              status);
}

std::string_view name_of_right(uint32_t access_flag) {
  return pick({"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND", "ZERO_BASED", "ON_DEMAND",
               "HUGETLB", "FLUSH_GLOBAL"},
              std::countr_zero(access_flag));
}

}  // namespace uroce::nic
