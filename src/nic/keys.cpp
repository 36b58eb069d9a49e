#include "nic/keys.h"

#include "diag/explain.h"
#include "nic/names.h"

namespace uroce::nic {

Status key_refusal(const Segment& segment, KeyUse use) noexcept {
  const KeyEntry& entry = segment.keys[key_index(use.key)];
  const bool local = use.right == kAccessLocalRead || use.right == IBV_ACCESS_LOCAL_WRITE;
  const char* role = local ? "lkey" : "rkey";
  const bool window = entry.kind == KeyKind::kWindow1 || entry.kind == KeyKind::kWindow2;
  if (use.key == 0 || entry.key != use.key) {
    const char* fate = "names no region or window of that process";
    if (use.key != 0 && entry.issued == use.key) fate = window ? "is a window that is not bound" : "was deregistered";
    return reject(rule::kKeyUnknown, "{} {:#x} {}", role, use.key, fate);
  }
  if (local && window) return reject(rule::kKeyUnknown, "lkey {:#x} is a window's rkey", use.key);
  if (entry.pd != use.pd)
    return reject(rule::kKeyDomain, "{} {:#x} is of another PD than QP {:#x} uses", role, use.key, use.qpn.raw());
  if (entry.only_qp.raw() != 0 && entry.only_qp != use.qpn) {
    return reject(rule::kKeyDomain, "rkey {:#x} is a window bound to QP {:#x}, not {:#x}", use.key, entry.only_qp.raw(),
                  use.qpn.raw());
  }
  if ((entry.access & use.right) != use.right) {
    return reject(rule::kKeyRight, "{} {:#x} lacks IBV_ACCESS_{}", role, use.key, name_of_right(use.right));
  }
  return reject(rule::kKeyRange, "{} bytes at {:#x} are not inside {} {:#x}, which is {} bytes at {:#x}", use.length,
                use.iova, role, use.key, entry.length, entry.iova);
}

Status invalidate_window(Segment& segment, uint32_t key, PdId pd, QueueNumber qp) noexcept {
  KeyEntry& window = segment.keys[key_index(key)];
  uint32_t expected = key;
  if (key == 0 || window.key != key) return reject(rule::kInvalidateKey, "key {:#x} is not valid", key);
  if (window.kind != KeyKind::kWindow2) return reject(rule::kInvalidateKey, "key {:#x} is not a type 2 window's", key);
  if (window.pd != pd || window.only_qp != qp) {
    return reject(rule::kInvalidateKey, "key {:#x} was bound by QP {:#x}, not {:#x}", key, window.only_qp.raw(),
                  qp.raw());
  }
  const uint32_t region = window.region;
  if (window.key.compare_exchange_strong(expected, 0)) --segment.keys[region].windows;
  return {};
}

}  // namespace uroce::nic
