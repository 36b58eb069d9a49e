// Names and rates. Programs match on these texts, so they are rdma-core's to the letter.
#include <algorithm>

#include "abi/ibverbs/boundary.h"

namespace {

const char* pick(std::initializer_list<const char*> names, int index) {
  return index >= 0 && index < std::ssize(names) ? names.begin()[index] : "unknown";
}

struct Rate {
  int code;
  int megabits;
  int multiple;  // Of 2.5 Gbit/s; -1 where none is defined.
};
constexpr auto kRates = std::to_array<Rate>({
    {2, 2500, 1},     {5, 5000, 2},      {3, 10000, 4},     {6, 20000, 8},     {4, 30000, 12},     {7, 40000, 16},
    {8, 60000, 24},   {9, 80000, 32},    {10, 120000, 48},  {11, 14062, -1},   {12, 56250, -1},    {13, 112500, -1},
    {14, 168750, -1}, {15, 25781, -1},   {16, 103125, -1},  {17, 206250, -1},  {18, 309375, -1},   {19, 28125, 11},
    {20, 53125, 20},  {21, 425000, 160}, {22, 637500, 240}, {23, 850000, 320}, {24, 1275000, 480},
});

int convert(int value, int Rate::*from, int Rate::*to, int otherwise) {
  const auto* rate = std::ranges::find(kRates, value, from);
  return rate == kRates.end() || value < 0 ? otherwise : rate->*to;
}

}  // namespace

UROCE_EXPORT int ibv_rate_to_mult(ibv_rate rate) { return convert(rate, &Rate::code, &Rate::multiple, -1); }
UROCE_EXPORT int ibv_rate_to_mbps(ibv_rate rate) { return convert(rate, &Rate::code, &Rate::megabits, -1); }
UROCE_EXPORT ibv_rate mult_to_ibv_rate(int mult) {
  return static_cast<ibv_rate>(convert(mult, &Rate::multiple, &Rate::code, IBV_RATE_MAX));
}
UROCE_EXPORT ibv_rate mbps_to_ibv_rate(int mbps) {
  return static_cast<ibv_rate>(convert(mbps, &Rate::megabits, &Rate::code, IBV_RATE_MAX));
}

UROCE_EXPORT const char* ibv_node_type_str(ibv_node_type node_type) {
  return pick({"InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router", "iWARP NIC", "usNIC",
               "usNIC UDP", "unspecified"},
              node_type - IBV_NODE_CA);
}

UROCE_EXPORT const char* ibv_port_state_str(ibv_port_state port_state) {
  return pick({"no state change (NOP)", "down", "init", "armed", "active", "active defer"}, port_state);
}

UROCE_EXPORT const char* ibv_event_type_str(ibv_event_type event) {
  return pick({"CQ error",
               "local work queue catastrophic error",
               "invalid request local work queue error",
               "local access violation work queue error",
               "communication established",
               "send queue drained",
               "path migrated",
               "path migration request error",
               "local catastrophic error",
               "port active",
               "port error",
               "LID change",
               "P_Key change",
               "SM change",
               "SRQ catastrophic error",
               "SRQ limit reached",
               "last WQE reached",
               "client reregistration",
               "GID table change",
               "WQ fatal",
               "Device link speed change"},
              event);
}

UROCE_EXPORT const char* ibv_wc_status_str(ibv_wc_status status) {
  return pick({"success",
               "local length error",
               "local QP operation error",
               "local EE context operation error",
               "local protection error",
               "Work Request Flushed Error",
               "memory management operation error",
               "bad response error",
               "local access error",
               "remote invalid request error",
               "remote access error",
               "remote operation error",
               "transport retry counter exceeded",
               "RNR retry counter exceeded",
               "local RDD violation error",
               "remote invalid RD request",
               "aborted error",
               "invalid EE context number",
               "invalid EE context state",
               "fatal error",
               "response timeout error",
               "general error",
               "TM error",
               "TM software rendezvous"},
              status);
}

UROCE_EXPORT const char* ibv_wr_opcode_str(ibv_wr_opcode opcode) {
  return pick({"rdma-write", "rdma-write-with-imm", "send", "send-with-imm", "rdma-read", "atomic-cmp-and-swp",
               "atomic-fetch-and-add", "local-inv", "bind-mw", "send-with-inv", "tso", "driver1", "unknown", "unknown",
               "flush", "atomic-write"},
              opcode);
}
