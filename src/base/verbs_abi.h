// The parts of rdma-core 65's ABI that older headers lack. uroce has the same ABI whichever it is built against, from
// version 33 on, and the assertions here fail if a header disagrees.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstring>
#include <type_traits>

namespace uroce {

inline constexpr uint8_t kWrFlush = 14;
inline constexpr uint8_t kWrAtomicWrite = 15;
inline constexpr auto kWcFlush = static_cast<ibv_wc_opcode>(8);
inline constexpr auto kWcAtomicWrite = static_cast<ibv_wc_opcode>(9);
inline constexpr uint64_t kQpExWithFlush = 1 << 11;
inline constexpr uint64_t kQpExWithAtomicWrite = 1 << 12;
inline constexpr uint32_t kAccessFlushGlobal = 1 << 8;
inline constexpr uint64_t kDeviceFlushGlobal = uint64_t{1} << 38;
inline constexpr uint64_t kDeviceAtomicWrite = uint64_t{1} << 40;
inline constexpr int kForkUnneeded = 2;

namespace verbs_abi {

template <class Base>
struct WithAtomicWrite : Base {
  void (*wr_atomic_write)(ibv_qp_ex* qp, uint32_t rkey, uint64_t remote_addr, const void* atomic_wr);
};
template <class Base>
struct WithFlush : Base {
  void (*wr_flush)(ibv_qp_ex* qp, uint32_t rkey, uint64_t remote_addr, size_t length, uint8_t type, uint8_t level);
};
template <class Qp>
concept HasAtomicWrite = requires {
  &Qp::wr_atomic_write;
};
template <class Qp>
concept HasFlush = requires {
  &Qp::wr_flush;
};
using UpToAtomicWrite = std::conditional_t<HasAtomicWrite<ibv_qp_ex>, ibv_qp_ex, WithAtomicWrite<ibv_qp_ex>>;

// Each lies in what an older header has as padding, after the field that is named here.
inline constexpr size_t kDmHandleAt = offsetof(ibv_dm, comp_mask) + sizeof(uint32_t);
inline constexpr size_t kPortCountAt = offsetof(ibv_device_attr_ex, xrc_odp_caps) + sizeof(uint32_t);

}  // namespace verbs_abi

using ExtendedQp =
    std::conditional_t<verbs_abi::HasFlush<ibv_qp_ex>, ibv_qp_ex, verbs_abi::WithFlush<verbs_abi::UpToAtomicWrite>>;

// A copy of the structure may lose it.
inline void set_handle(ibv_dm& dm, uint32_t handle) {
  constexpr uint32_t kHasHandle = 1;
  dm.comp_mask = kHasHandle;
  std::memcpy(reinterpret_cast<std::byte*>(&dm) + verbs_abi::kDmHandleAt, &handle, sizeof handle);
}

// `size` is that of the program's structure.
inline void set_port_count(ibv_device_attr_ex* attr, size_t size, uint32_t count) {
  if (size >= verbs_abi::kPortCountAt + sizeof count)
    std::memcpy(reinterpret_cast<std::byte*>(attr) + verbs_abi::kPortCountAt, &count, sizeof count);
}

// A later header may add to the end of these, but for the first: a program would call through what we leave empty.
static_assert(sizeof(void*) == 8, "uroce is for 64-bit systems");
static_assert(sizeof(ExtendedQp) == offsetof(ibv_qp_ex, wr_abort) + 3 * sizeof(void*));
static_assert(offsetof(ibv_qp_ex, wr_abort) - offsetof(ibv_qp_ex, comp_mask) == 176);
static_assert(verbs_abi::kDmHandleAt == 28 && sizeof(ibv_dm) >= 32);
static_assert(verbs_abi::kPortCountAt == 396 && sizeof(ibv_device_attr_ex) >= 400);
static_assert(sizeof(ibv_wc) == 48 && sizeof(ibv_sge) == 16 && sizeof(ibv_send_wr) == 128 && sizeof(ibv_recv_wr) == 32);
static_assert(sizeof(ibv_qp_attr) == 144 && sizeof(ibv_ah_attr) == 32 && sizeof(ibv_device_attr) == 232);
static_assert(offsetof(ibv_port_attr, port_cap_flags2) == 48);
// It grows at its front.
static_assert(offsetof(verbs_context, context) - offsetof(verbs_context, query_port) == 320);

}  // namespace uroce
