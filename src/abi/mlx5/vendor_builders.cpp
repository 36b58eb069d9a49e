// The mlx5dv_wr_ calls. Like the ibv_wr_ ones they add to the QP's batch, and a mistake shows in ibv_wr_complete.
#include "abi/mlx5/indirect_key.h"
#include "abi/mlx5/send_entry.h"
#include "verbs/ah.h"

namespace uroce::abi::mlx5 {
namespace {

using mlx5dv::QpCalls;

verbs::Qp& qp_of(QpCalls* calls) { return *static_cast<verbs::Qp*>(calls); }
verbs::Batch& batch_of(QpCalls* calls) { return *qp_of(calls).batch(); }

void set_dc_address(QpCalls* calls, ibv_ah* ah, uint32_t dctn, uint64_t dc_key, uint16_t stream) {
  verbs::Batch& batch = batch_of(calls);
  if (qp_of(calls).qp_context().type != engine::kDci)
    return batch.spoil(reject(rule::kSendBuilder, "mlx5dv_wr_set_dc_addr was called, and the QP is no DCI"));
  const Status alive = verbs::quarantine() != nullptr ? verbs::quarantine()->check_alive(ah) : Status{};
  if (ah == nullptr || !alive.ok()) return batch.spoil(alive.ok() ? reject(rule::kSendAh, "ah is NULL") : alive);
  batch.vendor_fields().address = {static_cast<verbs::Ah*>(ah)->route(), QueueNumber{dctn}, 0, {}, stream, dc_key};
}

void configure_key(QpCalls* calls, mlx5dv_mkey* mkey, const mlx5dv::MkeyConfAttr& attr) {
  constexpr uint32_t kResetSignature = 1;
  verbs::Batch& batch = batch_of(calls);
  batch.add(qp_of(calls), engine::kWrConfigureKey);
  batch.vendor_fields().most_key_parts = static_cast<IndirectKey*>(mkey)->max_entries();
  batch.vendor_fields().key_change = {.key = mkey->lkey};
  if ((qp_of(calls).wr_flags & IBV_SEND_INLINE) == 0)
    batch.spoil(reject(rule::kUnsupported, "wr_flags lacks IBV_SEND_INLINE\n  fix: set it to configure a key"));
  if ((attr.conf_flags & ~kResetSignature) != 0 || attr.comp_mask != 0)
    batch.spoil(reject(rule::kUnsupported, "conf_flags is {:#x} and comp_mask {:#x}", attr.conf_flags, attr.comp_mask));
}

// Null after noting the mistake.
verbs::VendorFields* key_to_set(verbs::Batch& batch, bool engine::KeyChange::*is_set) {
  const bool follows = static_cast<unsigned>(batch.last().opcode) == engine::kWrConfigureKey;
  if (follows && !std::exchange(batch.vendor_fields().key_change.*is_set, true)) return &batch.vendor_fields();
  batch.spoil(
      reject(rule::kSendBuilder, "a key's setter came {}", follows ? "twice" : "without mlx5dv_wr_mkey_configure"));
  return nullptr;
}

void set_access(QpCalls* calls, uint32_t access) {
  constexpr uint32_t kRights =
      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
  if ((access & ~kRights) != 0)
    return batch_of(calls).spoil(
        reject(rule::kUnknownFlag, "access_flags is {:#x}, and a key has only {:#x}", access, kRights));
  if (verbs::VendorFields* fields = key_to_set(batch_of(calls), &engine::KeyChange::sets_access))
    fields->key_change.access = access;
}

// The layout travels inline, 16 bytes for each entry and for the count of repetitions.
void set_layout(QpCalls* calls, std::vector<shm::KeyPart> parts, std::optional<uint32_t> repetitions) {
  verbs::Batch& batch = batch_of(calls);
  verbs::VendorFields* fields = key_to_set(batch, &engine::KeyChange::sets_layout);
  if (fields == nullptr) return;
  const uint32_t of_key = fields->most_key_parts;
  const uint32_t of_qp =
      std::max((qp_of(calls).capacity().max_inline_data + 4) / kSgeBytes, 1U) - (repetitions ? 1 : 0);
  if (parts.size() > std::min(of_key, of_qp))
    return batch.spoil(
        reject(rule::kSendSgeLimit,
               "the layout has {} entries; the key's max_entries is {}, and the QP's max_inline_data has room "
               "for {}\n  fix: raise the lower of the two",
               parts.size(), of_key, of_qp));
  fields->key_change.repetitions = repetitions.value_or(1);
  fields->key_change.part_count = parts.size();
  fields->key_parts = std::move(parts);
}

void set_list(QpCalls* calls, uint16_t count, const ibv_sge* sges) {
  std::vector<shm::KeyPart> parts;
  for (const ibv_sge& sge : std::span{sges, count}) parts.push_back({sge.addr, 0, sge.lkey, sge.length});
  set_layout(calls, std::move(parts), std::nullopt);
}

// libmlx5 cuts the count and the stride to their fields without a word, and the data then goes astray.
void set_interleaved(QpCalls* calls, uint32_t repetitions, uint16_t count, const mlx5dv_mr_interleaved* data) {
  std::vector<shm::KeyPart> parts;
  for (const mlx5dv_mr_interleaved& entry : std::span{data, count}) {
    parts.push_back({entry.addr, uint64_t{entry.bytes_count} + entry.bytes_skip, entry.lkey, entry.bytes_count});
    if (parts.back().stride > UINT16_MAX)
      batch_of(calls).spoil(reject(
          rule::kBadArgument, "bytes_count and bytes_skip of entry {} add up to {}, and the card has 16 bits for that",
          parts.size() - 1, parts.back().stride));
  }
  set_layout(calls, std::move(parts), repetitions);
}

void copy_memory(QpCalls* calls, uint32_t to_key, uint64_t to, uint32_t from_key, uint64_t from, size_t length) {
  verbs::Batch& batch = batch_of(calls);
  batch.add(qp_of(calls), engine::kWrMemcpy).wr.rdma = {to, to_key};
  batch.set_sges(std::array{ibv_sge{from, static_cast<uint32_t>(length), from_key}});
  batch.vendor_fields();
  if (length == 0 || length > kLongestMemcpy)
    batch.spoil(reject(rule::kSendLength, "the copy is {} bytes; it must be from 1 to max_wr_memcpy_length, {}", length,
                       kLongestMemcpy));
}

void add_raw_wqe(QpCalls* calls, const void* wqe) {
  verbs::Qp& qp = qp_of(calls);
  ibv_send_wr& wr = qp.batch()->add(qp, engine::kWrDecided);
  verbs::VendorFields& fields = qp.batch()->vendor_fields();
  const auto* bytes = static_cast<const std::byte*>(wqe);
  fields.bytes.assign(bytes, bytes + bytes_of_entry(bytes));
  fields.flags = engine::kRawWqe;
  std::optional<verbs::ControlLock> for_routes;
  if (engine::has_many_peers(qp.qp_context().type)) for_routes.emplace();
  Routes routes;
  decode_send(qp, routes, std::nullopt, wr, fields);
}

void refuse_offload(QpCalls* calls, const void* /*attr*/) {
  batch_of(calls).spoil(reject(rule::kUnsupported, "uroce offers neither signatures nor encryption"));
}

}  // namespace

constinit const QpCalls kVendorBuilders{
    .wr_set_dc_addr = [](QpCalls* qp, ibv_ah* ah, uint32_t dctn,
                         uint64_t key) { set_dc_address(qp, ah, dctn, key, 0); },
    .wr_mr_interleaved =
        [](QpCalls* qp, mlx5dv_mkey* mkey, uint32_t access, uint32_t repetitions, uint16_t count,
           const mlx5dv_mr_interleaved* data) {
          configure_key(qp, mkey, {});
          set_access(qp, access);
          set_interleaved(qp, repetitions, count, data);
        },
    .wr_mr_list =
        [](QpCalls* qp, mlx5dv_mkey* mkey, uint32_t access, uint16_t count, const ibv_sge* sges) {
          configure_key(qp, mkey, {});
          set_access(qp, access);
          set_list(qp, count, sges);
        },
    .wr_mkey_configure = [](QpCalls* qp, mlx5dv_mkey* mkey, uint8_t /*setters*/,
                            const mlx5dv::MkeyConfAttr* attr) { configure_key(qp, mkey, *attr); },
    .wr_set_mkey_access_flags = set_access,
    .wr_set_mkey_layout_list = set_list,
    .wr_set_mkey_layout_interleaved = set_interleaved,
    .wr_set_mkey_sig_block = refuse_offload,
    .wr_raw_wqe = add_raw_wqe,
    .wr_set_dc_addr_stream = set_dc_address,
    .wr_memcpy = copy_memory,
    .wr_set_mkey_crypto = refuse_offload};

}  // namespace uroce::abi::mlx5
