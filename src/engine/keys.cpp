#include "engine/keys.h"

#include "base/clock.h"
#include "diag/explain.h"
#include "engine/names.h"

namespace uroce::engine {

Status key_refusal(const SharedMemory& shared, KeyUse use) noexcept {
  const Mkey& entry = shared.keys[key_index(use.key)];
  const bool local = use.right == kAccessLocalRead || use.right == IBV_ACCESS_LOCAL_WRITE;
  const char* role = local ? "lkey" : "rkey";
  const bool window = is_window(entry);
  if (use.key == 0 || entry.key != use.key) {
    if (use.key == 0 || entry.issued != use.key)
      return reject(rule::kKeyUnknown, "{} {:#x} names no region or window of process {}", role, use.key, shared.pid);
    if (window) return reject(rule::kKeyUnknown, "{} {:#x} is a window that is not bound", role, use.key);
    const std::chrono::duration<double> ago =
        entry.kind == KeyKind::kFree ? Clock::now() - Instant{Duration{entry.address}} : Duration{};
    return reject(rule::kKeyUnknown, "{} {:#x} was deregistered {:.3f} s ago by process {}", role, use.key, ago.count(),
                  shared.pid);
  }
  if (local && window) return reject(rule::kKeyUnknown, "lkey {:#x} is a window's rkey", use.key);
  if (entry.pd != use.pd)
    return reject(rule::kKeyDomain, "{} {:#x} is of another PD than QP {:#x} uses", role, use.key, use.qpn.raw());
  if (entry.only_qp.raw() != 0 && entry.only_qp != use.qpn) {
    return reject(rule::kKeyDomain, "rkey {:#x} is a window bound to QP {:#x}, not {:#x}", use.key, entry.only_qp.raw(),
                  use.qpn.raw());
  }
  if ((entry.access & use.right) != use.right) {
    return reject(rule::kKeyRight, "{} {:#x} of process {} lacks IBV_ACCESS_{}", role, use.key, shared.pid,
                  name_of_right(use.right));
  }
  const bool early = use.iova < entry.iova;
  return reject(
      rule::kKeyRange,
      "{} bytes at {:#x} are not inside {} {:#x}, which is {} bytes at {:#x} in process {}; they {} {} bytes {}",
      use.length, use.iova, role, use.key, entry.length, entry.iova, shared.pid, early ? "begin" : "end",
      early ? entry.iova - use.iova : use.iova - entry.iova + use.length - entry.length,
      early ? "before it" : "past it");
}

Status invalidate_window(SharedMemory& shared, uint32_t key, PdId pd, QueueNumber qp) noexcept {
  Mkey& window = shared.keys[key_index(key)];
  uint32_t expected = key;
  if (key == 0 || window.key != key) return reject(rule::kInvalidateKey, "key {:#x} is not valid", key);
  if (window.kind != KeyKind::kWindow2) return reject(rule::kInvalidateKey, "key {:#x} is not a type 2 window's", key);
  if (window.pd != pd || window.only_qp != qp) {
    return reject(rule::kInvalidateKey, "key {:#x} was bound by QP {:#x}, not {:#x}", key, window.only_qp.raw(),
                  qp.raw());
  }
  const uint32_t region = window.region;
  if (window.key.compare_exchange_strong(expected, 0)) --shared.keys[region].windows;
  return {};
}

}  // namespace uroce::engine
