#include "engine/key_table.h"

#include "base/clock.h"
#include "diag/explain.h"

namespace uroce::engine {
namespace {

constexpr uint32_t kGenerationStep = kKeyTableSize << 8;
constexpr uint32_t kWindowRights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

}  // namespace

// Every bit of a process's first key is random, so a stranger on the wire cannot guess it.
KeyTable::KeyTable(shm::Header& header, shm::Heap& heap, bool repeats_top_byte)
    : table_(header.keys, heap),
      indexes_(1, kKeyTableSize - 1, random_bits()),
      salt_(random_bits() | 1),
      repeats_top_byte_(repeats_top_byte) {}

KeyTable::Record* KeyTable::find(uint32_t key) {
  const auto found = records_.find(key_index(key));
  return found == records_.end() ? nullptr : &found->second;
}

void KeyTable::write(Record& record, bool in_force) {
  record.key.generation = ++generation_;
  const shm::Seal seal = record.entry->write(record.key, in_force);
  record.seal = in_force ? seal : shm::Seal::kNone;
}

uint32_t KeyTable::reserve(KeyKind kind, PdId pd) {
  const auto index = indexes_.take();
  if (!index)
    refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is {} regions and windows in a process",
           kKeyTableSize - 1);
  shm::Sealed<Mkey>& entry = table_.entry(*index);
  const ScopedLock lock{lock_};
  Record& record = records_[*index];
  const uint32_t last = record.key.key;
  // Processes differ in their keys, so using one's own rkey for the peer's memory fails as it would on hardware.
  const auto variant = last == 0 ? static_cast<uint32_t>(*index * salt_ >> 32) : last + kGenerationStep;
  const uint32_t high_bytes = (variant & ~(kGenerationStep - 1)) | *index << 8;
  const uint32_t low_byte =
      repeats_top_byte_ ? high_bytes >> 24 : (variant + (variant < kGenerationStep ? 1 : 0)) & 0xff;
  record = {{.key = high_bytes | low_byte, .pd = pd, .kind = kind}, &entry};
  if (is_window(record.key)) {
    windows_.insert(&record);
    write(record, false);
  }
  return record.key.key;
}

void KeyTable::grant(const Mkey& key) {
  const ScopedLock lock{lock_};
  Record& record = *find(key.key);
  record.key = key;
  write(record, true);
}

uint32_t KeyTable::withdraw(uint32_t key) {
  const ScopedLock lock{lock_};
  Record& record = *find(key);
  const auto is_bound_to_it = [&](const Record* window) { return window->region == &record && window->is_in_force(); };
  if (const auto bound = record.had_windows ? std::ranges::count_if(windows_, is_bound_to_it) : 0; bound != 0)
    return static_cast<uint32_t>(bound);
  windows_.erase(&record);
  mark_free(record);
  return 0;
}

void KeyTable::mark_free(Record& record) {
  record.key.kind = KeyKind::kFree;
  record.key.address = Clock::now().time_since_epoch().count();
  write(record, false);
}

void KeyTable::release(uint32_t key) { indexes_.give_back(key_index(key)); }

void KeyTable::unbind_windows_of(QpId qp) {
  const ScopedLock lock{lock_};
  for (Record* window : windows_) {
    if (window->key.only_qp == qp) write(*window, false);
  }
}

uint32_t KeyTable::region_of(uint32_t key) {
  const ScopedLock lock{lock_};
  const Record* record = find(key);
  return record != nullptr && record->region != nullptr ? record->region->key.key : key;
}

void KeyTable::redirect(uint32_t key, uint64_t address) {
  const ScopedLock lock{lock_};
  Record& record = *find(key);
  if (!record.is_in_force()) return;
  record.key.address = address;
  write(record, true);
}

Status KeyTable::check(const Binding& binding, const QpContext& qp) {
  const Record* record = find(binding.window);
  if (record == nullptr || !is_window(record->key) || record->key.key >> 8 != binding.window >> 8)
    return reject(rule::kWindowBind, "key {:#x} is no window's", binding.window);
  const Mkey& window = record->key;
  const bool type_2 = window.kind == KeyKind::kWindow2;
  if (window.kind != binding.kind)
    return reject(rule::kWindowBind, "a type 1 window is bound with ibv_bind_mw, not by a posted request");
  if (window.pd != qp.pd) return reject(rule::kWindowBind, "the window is of another PD than the QP");
  if (type_2 && record->is_in_force())
    return reject(rule::kWindowBind, "type 2 window {:#x} is still bound", window.key);
  if (type_2 && binding.length == 0) return reject(rule::kWindowBind, "a type 2 window cannot be empty");
  if (!type_2 && (binding.access & IBV_ACCESS_ZERO_BASED) != 0)
    return reject(rule::kWindowBind, "a type 1 window cannot be zero-based");
  if (binding.length == 0) return {};

  const Record* found = find(binding.region);
  if (found == nullptr || !found->is_in_force() || found->key.key != binding.region ||
      found->key.kind != KeyKind::kRegion)
    return reject(rule::kWindowBind, "key {:#x} is no region's", binding.region);
  const Mkey& region = found->key;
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
  const ScopedLock lock{lock_};
  const Status status = check(binding, qp);
  if (status.ok()) write(*find(binding.window), false);
  return status;
}

Status KeyTable::finish_bind(const Binding& binding, const QpContext& qp) noexcept {
  const ScopedLock lock{lock_};
  if (const Status status = check(binding, qp); !status.ok()) return status;
  Record& record = *find(binding.window);
  Mkey& window = record.key;
  window.key = (window.key & ~0xffU) | (binding.new_key & 0xff);
  if (binding.length != 0) {
    record.region = find(binding.region);
    record.region->had_windows = true;
    const Mkey& region = record.region->key;
    window.access = (binding.access & kWindowRights) | (region.access & IBV_ACCESS_ON_DEMAND);
    window.only_qp = window.kind == KeyKind::kWindow2 ? qp.id : QpId::kNone;
    window.iova = (binding.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : binding.iova;
    window.length = binding.length;
    window.address = address_at(region, binding.iova);
    window.spans = region.spans;
    window.span_count = region.span_count;
    window.device = region.device;
    window.needs_cpu_atomics = region.needs_cpu_atomics;
  }
  write(record, binding.length != 0);
  return {};
}

void KeyTable::give_room(uint32_t key, const shm::Heap::Block& room, uint32_t parts, uint32_t access) {
  const ScopedLock lock{lock_};
  Record& record = *find(key);
  record.parts = {room.as<shm::Sealed<shm::KeyPart>>(), parts};
  record.key.spans = room.offset();
  record.key.access = access | kAccessLocalRead;
  record.key.only_qp = kNoQp;
  write(record, false);
}

Status KeyTable::check(const KeyChange& change, const QpContext& qp) {
  const Record* record = find(change.key);
  if (record == nullptr || record->key.kind != KeyKind::kIndirect || record->key.key != change.key)
    return reject(rule::kIndirectKey, "key {:#x} is not from mlx5dv_create_mkey, or has been destroyed", change.key);
  if (record->key.pd != qp.pd) return reject(rule::kIndirectKey, "key {:#x} is of another PD than the QP", change.key);
  if (change.part_count > record->parts.size())
    return reject(rule::kIndirectKey, "the layout has {} entries, and max_entries is {}", change.part_count,
                  record->parts.size());
  return {};
}

Status KeyTable::begin_change(const KeyChange& change, const QpContext& qp) noexcept {
  const ScopedLock lock{lock_};
  const Status status = check(change, qp);
  if (status.ok()) write(*find(change.key), false);
  return status;
}

Status KeyTable::finish_change(const KeyChange& change, const shm::KeyPart* parts, const QpContext& qp) noexcept {
  const ScopedLock lock{lock_};
  if (const Status status = check(change, qp); !status.ok()) return status;
  Record& record = *find(change.key);
  Mkey& key = record.key;
  if (change.sets_access) key.access = (key.access & (kAccessLocalRead | kAccessRemoteInvalidate)) | change.access;
  if (change.sets_layout) {
    key.length = 0;
    key.span_count = change.part_count;
    for (uint32_t index = 0; index < change.part_count; ++index) {
      record.parts[index].write(parts[index]);
      key.length += uint64_t{parts[index].bytes} * change.repetitions;
    }
  }
  write(record, true);
  return {};
}

}  // namespace uroce::engine
