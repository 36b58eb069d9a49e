#include "engine/keys.h"

#include "base/clock.h"
#include "diag/explain.h"
#include "engine/names.h"

namespace uroce::engine {
namespace {

shm::Sealed<Mkey>* entry_of(const Process& process, uint32_t key) {
  return process.header().keys.find(process.shared(), key_index(key));
}

}  // namespace

[[gnu::noinline]] bool KeyView::read(const Process& process, uint32_t wanted) noexcept {
  shm::Sealed<Mkey>* found = entry_of(process, wanted);
  entry = &no_entry;
  if (found == nullptr || found->read(*this, seal) != shm::Reading::kSound || key != wanted) return false;
  entry = found;
  const auto* first = process.shared().at<shm::Sealed<mem::Span>>(spans, span_count * sizeof(shm::Sealed<mem::Span>));
  region = {{first, first == nullptr ? 0 : span_count},
            (access & IBV_ACCESS_ON_DEMAND) != 0 ? mem::Paging::kOnDemand : mem::Paging::kPinned};
  return true;
}

bool has_relaxed_ordering(const Process& process, uint32_t key) noexcept {
  KeyView view{};
  return view.read(process, key) && (view.access & IBV_ACCESS_RELAXED_ORDERING) != 0;
}

Status check_paging(uint32_t key, uint32_t odp_caps, uint32_t needed) noexcept {
  constexpr auto kNames = std::to_array<std::string_view>({"SEND", "RECV", "WRITE", "READ", "ATOMIC", "SRQ_RECV"});
  if ((odp_caps & needed) != 0) return {};
  return reject(rule::kOnDemandUse, "key {:#x} is on demand, and the odp_caps of this QP type lack IBV_ODP_SUPPORT_{}",
                key, kNames.at(std::countr_zero(needed)));
}

Status memory_gone(uint32_t key, uint64_t iova) noexcept {
  return reject(rule::kMemoryGone, "key {:#x} is valid, but nothing usable is mapped at {:#x}", key, iova);
}

Status local_memory_gone() noexcept {
  return reject(rule::kMemoryGone, "its lkey is valid, but its memory is no longer mapped");
}

Status key_refusal(const Process& process, KeyUse use) noexcept {
  using enum shm::Reading;
  const pid_t pid = process.identity().pid;
  const bool local = (use.right & (kAccessLocalRead | IBV_ACCESS_LOCAL_WRITE)) != 0;
  const char* role = local ? "lkey" : "rkey";
  Mkey entry{};
  const shm::Sealed<Mkey>* sealed = entry_of(process, use.key);
  const shm::Reading reading = sealed == nullptr ? kEmpty : sealed->read(entry);
  if (reading == kGarbage || (sealed == nullptr && process.shared().mapping_error() != 0))
    return process.garbled("a key");
  const bool window = is_window(entry);
  if (entry.kind == KeyKind::kIndirect) entry.only_qp = QpId::kNone;
  const std::string_view device = diag::name_of_device(entry.device);
  if (use.key == 0 || entry.key != use.key || (reading == kSound && allows(entry, use)))
    return reject(rule::kKeyUnknown, "{} {:#x} names no region or window of process {}", role, use.key, pid);
  if (reading == kWithdrawn) {
    if (entry.kind == KeyKind::kIndirect)
      return reject(rule::kKeyUnknown,
                    "{} {:#x} is an indirect key that is not configured\n  fix: wait for the completion of the request "
                    "that configures it",
                    role, use.key);
    if (window)
      return reject(rule::kKeyUnknown,
                    "{} {:#x} is a window that is not bound\n  fix: wait for the bind's completion, and give the peer "
                    "the rkey of the latest bind",
                    role, use.key);
    const std::chrono::duration<double> ago =
        entry.kind == KeyKind::kFree ? Clock::now() - Instant{Duration{entry.address}} : Duration{};
    return reject(rule::kKeyUnknown,
                  "{} {:#x} was deregistered {:.3f} s ago by process {}\n  fix: keep a region registered until every "
                  "request that names it has completed",
                  role, use.key, ago.count(), pid);
  }
  if (local && window) return reject(rule::kKeyUnknown, "lkey {:#x} is a window's rkey", use.key);
  if (entry.pd != use.pd)
    return reject(rule::kKeyDomain, "{} {:#x} is of the PD with handle {}{}{}, and QP {:#x} uses the PD with handle {}",
                  role, use.key, static_cast<uint32_t>(entry.pd), device.empty() ? "" : " on ", device,
                  qpn_of(use.qp).raw(), static_cast<uint32_t>(use.pd));
  if (entry.only_qp != QpId::kNone && entry.only_qp != use.qp) {
    return reject(rule::kKeyDomain,
                  "rkey {:#x} is a window bound to QP {:#x}, not {:#x}\n  fix: reach a type 2 window through the QP "
                  "that bound it",
                  use.key, qpn_of(entry.only_qp).raw(), qpn_of(use.qp).raw());
  }
  if ((entry.access & use.right) != use.right) {
    const uint32_t lacking = use.right & ~entry.access;
    return reject(
        rule::kKeyRight, "{} {:#x} of process {} lacks IBV_ACCESS_{}{}", role, use.key, pid, name_of_right(lacking),
        local && lacking == IBV_ACCESS_REMOTE_WRITE ? ", which on iWARP the place for a READ's data needs" : "");
  }
  const bool early = use.iova < entry.iova;
  return reject(
      rule::kKeyRange,
      "{} bytes at {:#x} are not inside {} {:#x}, which is {} bytes at {:#x} in process {}; they {} {} bytes {}",
      use.length, use.iova, role, use.key, entry.length, entry.iova, pid, early ? "begin" : "end",
      early ? entry.iova - use.iova : use.iova - entry.iova + use.length - entry.length,
      early ? "before it" : "past it");
}

Status invalidate_key(const Process& process, uint32_t key, PdId pd, QpId qp, Invalidator by) noexcept {
  Mkey indirect{};
  shm::Seal seal{};
  shm::Sealed<Mkey>* sealed = entry_of(process, key);
  const shm::Reading reading = sealed != nullptr ? sealed->read(indirect, seal) : shm::Reading::kEmpty;
  if (indirect.key == key && indirect.kind == KeyKind::kIndirect) {
    if (indirect.pd != pd) return reject(rule::kInvalidateKey, "indirect key {:#x} is of another PD than the QP", key);
    if (by == Invalidator::kPeer && (indirect.access & kAccessRemoteInvalidate) == 0)
      return reject(
          rule::kInvalidateKey,
          "indirect key {:#x} lacks MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE\n  fix: create it with that flag",
          key);
    if (reading == shm::Reading::kSound) sealed->withdraw(seal);
    return {};
  }
  KeyView window{};
  if (!window.read(process, key)) return reject(rule::kInvalidateKey, "key {:#x} is not valid", key);
  if (window.kind != KeyKind::kWindow2) return reject(rule::kInvalidateKey, "key {:#x} is not a type 2 window's", key);
  if (window.pd != pd || window.only_qp != qp) {
    return reject(rule::kInvalidateKey, "key {:#x} was bound by QP {:#x}, not {:#x}", key, qpn_of(window.only_qp).raw(),
                  qpn_of(qp).raw());
  }
  window.entry->withdraw(window.seal);
  return {};
}

}  // namespace uroce::engine
