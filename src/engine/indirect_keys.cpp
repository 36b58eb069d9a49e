#include "engine/indirect_keys.h"

#include <vector>

#include "diag/explain.h"

namespace uroce::engine {
namespace {

constexpr int kDeepestIndirection = 4;  // As on ConnectX.

struct PartView : shm::KeyPart {
  bool is_indirect;
};

// Empty if they are not whole, or the key has changed meanwhile.
std::vector<PartView> read_parts(const Process& process, const KeyView& key) {
  using SealedPart = shm::Sealed<shm::KeyPart>;
  const auto* sealed = process.shared().at<SealedPart>(key.spans, key.span_count * sizeof(SealedPart));
  std::vector<PartView> parts(sealed != nullptr ? key.span_count : 0);
  for (PartView& part : parts) {
    if (sealed++->read(part) != shm::Reading::kSound) return {};
    KeyView inner{};
    part.is_indirect = inner.read(process, part.key) && inner.kind == KeyKind::kIndirect;
  }
  if (!key.entry->has(key.seal)) parts.clear();
  return parts;
}

Status follow(const Process& process, const KeyUse& use, uint64_t length,
              const std::function<Status(const KeyUse&)>& visit, int depth) {
  KeyView key{};
  if (!key.read(process, use.key) || key.kind != KeyKind::kIndirect) return key_refusal(process, use);
  key.only_qp = QpId::kNone;
  if (!allows(key, use)) return key_refusal(process, use);
  if (length == 0) return {};
  if (depth == kDeepestIndirection)
    return reject(rule::kIndirectKey, "key {:#x} is reached through {} others, which is too many", use.key, depth);

  const std::vector<PartView> parts = read_parts(process, key);
  uint64_t period = 0;
  for (const PartView& part : parts) period += part.bytes;
  if (period == 0) return key.entry->has(key.seal) ? process.garbled("an indirect key") : key_refusal(process, use);
  // The indirect key says what peers may do. Those under it need only allow the same locally.
  const bool writes = (use.right & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  const uint32_t right = writes ? uint32_t{IBV_ACCESS_LOCAL_WRITE} : kAccessLocalRead;
  for (uint64_t repetition = use.iova / period, skip = use.iova % period;; ++repetition) {
    for (const PartView& part : parts) {
      const uint64_t skipped = std::min<uint64_t>(skip, part.bytes);
      skip -= skipped;
      const uint64_t bytes = std::min(part.bytes - skipped, length);
      if (bytes == 0) continue;
      const KeyUse inner{part.key, right, use.pd, use.qp, part.iova + repetition * part.stride + skipped, bytes};
      const Status status = part.is_indirect ? follow(process, inner, bytes, visit, depth + 1) : visit(inner);
      length -= bytes;
      if (!status.ok() || length == 0) return status;
    }
  }
}

}  // namespace

Status for_each_part(const Process& process, KeyUse use, uint64_t length,
                     const std::function<Status(const KeyUse&)>& visit) noexcept {
  return follow(process, use, length, visit, 0);
}

}  // namespace uroce::engine
