#include "engine/key_table.h"

#include <mutex>

#include "base/clock.h"
#include "diag/explain.h"

namespace uroce::engine {
namespace {

constexpr uint32_t kGenerationStep = kKeyTableSize << 8;
constexpr uint32_t kWindowRights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

}  // namespace

// Every bit of a process's first key is random, so a stranger on the wire cannot guess it.
KeyTable::KeyTable(SharedMemory& shared)
    : shared_(shared), indexes_(1, kKeyTableSize - 1, random_bits()), salt_(random_bits() | 1) {}

uint32_t KeyTable::reserve(KeyKind kind, PdId pd) {
  const auto index = indexes_.take();
  if (!index)
    refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is {} regions and windows in a process",
           kKeyTableSize - 1);
  if (kind == KeyKind::kWindow2) type_2_windows_.insert(*index);
  Mkey& entry = shared_.keys[*index];
  // Processes differ in their keys, so using one's own rkey for the peer's memory fails as it would on hardware.
  const auto variant = entry.issued == 0 ? static_cast<uint32_t>(*index * salt_ >> 32) : entry.issued + kGenerationStep;
  const uint32_t low_byte = (variant + (variant < kGenerationStep ? 1 : 0)) & 0xff;
  const std::lock_guard lock{lock_};
  entry.issued = (variant & ~(kGenerationStep - 1)) | *index << 8 | low_byte;
  entry.kind = kind;
  entry.pd = pd;
  return entry.issued;
}

void KeyTable::grant(uint32_t key, const Grant& grant) {
  Mkey& entry = shared_.keys[key_index(key)];
  entry.kind = grant.kind;
  entry.pd = grant.pd;
  entry.access = grant.access;
  entry.only_qp = QueueNumber{0};
  entry.iova = grant.iova;
  entry.length = grant.length;
  entry.address = grant.address;
  entry.spans = grant.spans.empty() ? Offset::kNone : shared_.offset_of(grant.spans.data());
  entry.span_count = static_cast<uint32_t>(grant.spans.size());
  entry.key.store(key, std::memory_order_release);
}

uint32_t KeyTable::withdraw(uint32_t key) {
  Mkey& entry = shared_.keys[key_index(key)];
  const std::lock_guard lock{lock_};
  if (is_window(entry)) {
    unbind(entry);
    entry.kind = KeyKind::kFree;
  } else if (entry.windows == 0) {
    entry.key = 0;
  }
  return entry.windows;
}

void KeyTable::release(uint32_t key) {
  shared_.keys[key_index(key)].address = Clock::now().time_since_epoch().count();
  shared_.keys[key_index(key)].kind = KeyKind::kFree;
  type_2_windows_.erase(key_index(key));
  indexes_.give_back(key_index(key));
}

void KeyTable::unbind(Mkey& window) {
  if (window.key.exchange(0) != 0) --shared_.keys[window.region].windows;
}

void KeyTable::unbind_windows_of(QueueNumber qp) {
  const std::lock_guard lock{lock_};
  for (const uint32_t index : type_2_windows_) {
    if (Mkey& window = shared_.keys[index]; window.only_qp == qp) unbind(window);
  }
}

Status KeyTable::check(const Binding& binding, const QpContext& qp) const {
  const Mkey& window = shared_.keys[key_index(binding.window)];
  const bool type_2 = window.kind == KeyKind::kWindow2;
  if (!is_window(window) || window.issued >> 8 != binding.window >> 8) {
    return reject(rule::kWindowBind, "key {:#x} is no window's", binding.window);
  }
  if (window.kind != binding.kind)
    return reject(rule::kWindowBind, "a type 1 window is bound with ibv_bind_mw, not by a posted request");
  if (window.pd != qp.pd) return reject(rule::kWindowBind, "the window is of another PD than the QP");
  if (type_2 && window.key != 0) return reject(rule::kWindowBind, "type 2 window {:#x} is still bound", window.issued);
  if (type_2 && binding.length == 0) return reject(rule::kWindowBind, "a type 2 window cannot be empty");
  if (!type_2 && (binding.access & IBV_ACCESS_ZERO_BASED) != 0)
    return reject(rule::kWindowBind, "a type 1 window cannot be zero-based");
  if (binding.length == 0) return {};

  const Mkey& region = shared_.keys[key_index(binding.region)];
  if (binding.region == 0 || region.key != binding.region || region.kind != KeyKind::kRegion) {
    return reject(rule::kWindowBind, "key {:#x} is no region's", binding.region);
  }
  if (region.pd != qp.pd) return reject(rule::kWindowBind, "the region is of another PD than the QP");
  if ((region.access & IBV_ACCESS_MW_BIND) == 0)
    return reject(rule::kWindowBind, "the region lacks IBV_ACCESS_MW_BIND");
  if ((region.access & IBV_ACCESS_ZERO_BASED) != 0) return reject(rule::kWindowBind, "the region is zero-based");
  if ((binding.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0 &&
      (region.access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    return reject(rule::kWindowBind, "a writable window needs IBV_ACCESS_LOCAL_WRITE on its region");
  }
  if (!covers(region, binding.iova, binding.length)) {
    return reject(rule::kWindowBind, "{} bytes at {:#x} are not inside the region, which is {} bytes at {:#x}",
                  binding.length, binding.iova, region.length, region.iova);
  }
  return {};
}

Status KeyTable::begin_bind(const Binding& binding, const QpContext& qp) noexcept {
  const std::lock_guard lock{lock_};
  const Status status = check(binding, qp);
  if (status.ok()) unbind(shared_.keys[key_index(binding.window)]);
  return status;
}

Status KeyTable::finish_bind(const Binding& binding, const QpContext& qp) noexcept {
  const std::lock_guard lock{lock_};
  if (const Status status = check(binding, qp); !status.ok()) return status;
  Mkey& window = shared_.keys[key_index(binding.window)];
  unbind(window);
  window.issued = (window.issued & ~0xffU) | (binding.new_key & 0xff);
  if (binding.length == 0) return {};

  window.region = key_index(binding.region);
  Mkey& region = shared_.keys[window.region];
  ++region.windows;
  window.access = binding.access & kWindowRights;
  window.only_qp = window.kind == KeyKind::kWindow2 ? qp.qpn : QueueNumber{0};
  window.iova = (binding.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : binding.iova;
  window.length = binding.length;
  window.address = region.address + (binding.iova - region.iova);
  window.spans = region.spans;
  window.span_count = region.span_count;
  window.key.store(window.issued, std::memory_order_release);
  return {};
}

}  // namespace uroce::engine
