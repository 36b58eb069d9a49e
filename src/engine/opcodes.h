// What each kind of work request is, as data.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "base/specialise.h"
#include "base/verbs_abi.h"

namespace uroce::engine {

// Ours: takes the place of a request whose status was decided at the post.
inline constexpr uint8_t kWrDecided = 13;
// Of libmlx5, with the opcodes of their completions. Its send_ops_flags are kept above those of verbs.
inline constexpr uint8_t kWrConfigureKey = 11;
inline constexpr uint8_t kWrMemcpy = 12;
inline constexpr auto kWcConfigureKey = static_cast<ibv_wc_opcode>(135);
inline constexpr auto kWcRawWqe = static_cast<ibv_wc_opcode>(136);
inline constexpr auto kWcMemcpy = static_cast<ibv_wc_opcode>(137);
inline constexpr int kVendorOpsShift = 32;
inline constexpr uint64_t kWithKeyConfiguration = uint64_t{0b111} << kVendorOpsShift;
inline constexpr uint64_t kWithRawWqe = uint64_t{1 << 3} << kVendorOpsShift;
inline constexpr uint64_t kWithMemcpy = uint64_t{1 << 4} << kVendorOpsShift;

// A vendor's opcodes have the bit IBV_WC_RECV too.
constexpr bool is_receive(const ibv_wc& wc) {
  return wc.opcode == IBV_WC_RECV || wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
}

enum class Operation : uint8_t {
  kSend,
  kWrite,
  kRead,
  kCompareSwap,
  kFetchAdd,
  kAtomicWrite,
  kFlush,
  kBind,
  kInvalidate,
  kConfigureKey,
  kMemcpy,
  kDecided
};

// The program sees all three as IBV_QPT_DRIVER.
inline constexpr ibv_qp_type kSrd = IBV_QPT_DRIVER;
inline constexpr auto kDci = static_cast<ibv_qp_type>(20);
inline constexpr auto kDct = static_cast<ibv_qp_type>(21);
constexpr bool is_datagram_type(ibv_qp_type type) { return type == IBV_QPT_UD || type == kSrd; }
constexpr bool is_dc_type(ibv_qp_type type) { return type == kDci || type == kDct; }
// Each of its requests has an address.
constexpr bool has_many_peers(ibv_qp_type type) { return is_datagram_type(type) || is_dc_type(type); }
// What one peer does wrong must not cut the others off.
constexpr bool outlives_bad_requests(ibv_qp_type type) { return type == kSrd || type == kDct; }

constexpr uint32_t type_bit(ibv_qp_type type) { return type < 31 ? 1U << type : (type == kSrd ? 1U << 31 : 0); }
inline constexpr uint32_t kReliableTypes = type_bit(IBV_QPT_RC) | type_bit(IBV_QPT_XRC_SEND) | type_bit(kDci);
inline constexpr uint32_t kConnectedTypes = kReliableTypes | type_bit(IBV_QPT_UC);
inline constexpr uint32_t kWritingTypes = kConnectedTypes | type_bit(kSrd);
inline constexpr uint32_t kSendingTypes = kWritingTypes | type_bit(IBV_QPT_UD);

struct alignas(64) OpcodeInfo {
  std::string_view name;  // Empty for an opcode that we do not offer.
  Operation operation{};
  ibv_wc_opcode completes_as{};
  uint32_t qp_types = 0;
  uint64_t send_op_flag = 0;
  uint32_t remote_right = 0;
  bool immediate = false;
  bool invalidates = false;

  constexpr bool is_atomic() const { return operation == Operation::kCompareSwap || operation == Operation::kFetchAdd; }
  constexpr bool fetches() const { return operation == Operation::kRead || is_atomic(); }
  constexpr bool carries_data() const { return operation == Operation::kSend || operation == Operation::kWrite; }
  constexpr bool is_local() const { return operation >= Operation::kBind; }
  constexpr uint32_t odp_cap() const {
    if (carries_data()) return operation == Operation::kSend ? IBV_ODP_SUPPORT_SEND : IBV_ODP_SUPPORT_WRITE;
    return is_atomic() ? IBV_ODP_SUPPORT_ATOMIC : IBV_ODP_SUPPORT_READ;
  }
  constexpr bool needs_read_depth() const { return !carries_data() && !is_local(); }
};

inline constexpr auto kOpcodes = [] {
  using enum Operation;
  constexpr uint32_t kWriting = IBV_ACCESS_REMOTE_WRITE;
  constexpr uint32_t kAtomic = IBV_ACCESS_REMOTE_ATOMIC;
  std::array<OpcodeInfo, 16> table{};
  // clang-format off
  table[IBV_WR_SEND] =                 {"SEND", kSend, IBV_WC_SEND, kSendingTypes, IBV_QP_EX_WITH_SEND};
  table[IBV_WR_SEND_WITH_IMM] =        {"SEND_WITH_IMM", kSend, IBV_WC_SEND, kSendingTypes, IBV_QP_EX_WITH_SEND_WITH_IMM, 0, true};
  table[IBV_WR_SEND_WITH_INV] =        {"SEND_WITH_INV", kSend, IBV_WC_SEND, kReliableTypes, IBV_QP_EX_WITH_SEND_WITH_INV, 0, false, true};
  table[IBV_WR_RDMA_WRITE] =           {"RDMA_WRITE", kWrite, IBV_WC_RDMA_WRITE, kWritingTypes, IBV_QP_EX_WITH_RDMA_WRITE, kWriting};
  table[IBV_WR_RDMA_WRITE_WITH_IMM] =  {"RDMA_WRITE_WITH_IMM", kWrite, IBV_WC_RDMA_WRITE, kWritingTypes, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, kWriting, true};
  table[IBV_WR_RDMA_READ] =            {"RDMA_READ", kRead, IBV_WC_RDMA_READ, kReliableTypes | type_bit(kSrd), IBV_QP_EX_WITH_RDMA_READ, IBV_ACCESS_REMOTE_READ};
  table[IBV_WR_ATOMIC_CMP_AND_SWP] =   {"ATOMIC_CMP_AND_SWP", kCompareSwap, IBV_WC_COMP_SWAP, kReliableTypes, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, kAtomic};
  table[IBV_WR_ATOMIC_FETCH_AND_ADD] = {"ATOMIC_FETCH_AND_ADD", kFetchAdd, IBV_WC_FETCH_ADD, kReliableTypes, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, kAtomic};
  table[kWrAtomicWrite] =         {"ATOMIC_WRITE", kAtomicWrite, kWcAtomicWrite, kReliableTypes, kQpExWithAtomicWrite, kWriting};
  table[kWrFlush] =                    {"FLUSH", kFlush, kWcFlush, kReliableTypes, kQpExWithFlush, kAccessFlushGlobal};
  table[IBV_WR_BIND_MW] =              {"BIND_MW", kBind, IBV_WC_BIND_MW, kConnectedTypes, IBV_QP_EX_WITH_BIND_MW};
  table[IBV_WR_LOCAL_INV] =            {"LOCAL_INV", kInvalidate, IBV_WC_LOCAL_INV, kConnectedTypes, IBV_QP_EX_WITH_LOCAL_INV};
  table[kWrConfigureKey] =             {"MKEY_CONFIGURE", kConfigureKey, kWcConfigureKey, 0, kWithKeyConfiguration};
  table[kWrMemcpy] =                   {"MEMCPY", kMemcpy, kWcMemcpy, 0, kWithMemcpy};
  table[kWrDecided] =                  {"", kDecided, IBV_WC_SEND};
  // clang-format on
  return table;
}();

template <class Code>
auto specialised_by_opcode(uint8_t opcode, Code code) {
  return specialised<IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ>(opcode, code);
}

}  // namespace uroce::engine
