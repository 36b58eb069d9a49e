#include "inspect/hooks/buffers.h"

#include "base/memory_checkers.h"
#include "diag/explain.h"
#include "diag/stored_text.h"
#include "proto/icrc.h"

namespace uroce::inspect {

std::optional<Buffer> buffer_of(const engine::Process& self, PdId pd, const ibv_sge& sge, uint32_t right) {
  engine::KeyView key{};
  if (sge.length == 0 || !key.read(self, sge.lkey) || key.kind != engine::KeyKind::kRegion ||
      !engine::allows(key, {sge.lkey, right, pd, QpId::kNone, sge.addr, sge.length}))
    return std::nullopt;
  const uint64_t address = engine::address_at(key, sge.addr);
  return Buffer{{address, address + sge.length}, sge.lkey, engine::is_pinned_region(key)};
}

std::optional<uint32_t> digest_of(std::span<const Buffer> buffers) {
  uint32_t crc = 0;
  for (const Buffer& buffer : buffers) {
    if (!mem::guarded(buffer, buffer, [&] { crc = proto::extend_checksum(crc, {buffer.data(), buffer.size()}); }))
      return std::nullopt;
  }
  checkers::mark_defined(&crc, sizeof crc);  // Messages often have padding.
  return crc;
}

bool fill_with_junk(mem::Range range) {
  return mem::guarded(range, range, [=] { std::fill_n(pointer_to(range.begin), range.size(), kJunk); });
}

bool is_all_junk(mem::Range range) {
  const std::byte* bytes = pointer_to(range.begin);
  bool is_junk = range.empty();
  if (is_junk || checkers::first_invalid(bytes, range.size())) return is_junk;
  mem::guarded(range, range,
               [&] { is_junk = bytes[0] == kJunk && std::memcmp(bytes, bytes + 1, range.size() - 1) == 0; });
  return is_junk;
}

bool is_unmapped(const Buffer& buffer) {
  const uint64_t first_page = round_down(buffer.begin, page_size());
  return buffer.is_pinned && syscall(SYS_msync, first_page, buffer.end - first_page, MS_ASYNC) != 0;
}

void check_owned(mem::Range range, bool is_write, const void* posted_from, std::string_view request) {
  const auto invalid = checkers::first_invalid(pointer_to(range.begin), range.size());
  if (!invalid) return;
  explain(diag::Origin::posted_from(posted_from),
          reject(rule::kInvalidMemory,
                 "of its {} bytes at {:#x}, the memory checker finds byte {} freed or outside any allocation",
                 range.size(), range.begin, *invalid - range.begin),
          "{} {} memory that the program does not own", request, is_write ? "writes" : "reads");
  checkers::report_invalid(*invalid, is_write);
}

// Naming a site is slow, and a race may strike a million times.
std::string line_about(std::string_view verb, const void* site) {
  static thread_local std::pair<const void*, diag::StoredText<200>> last{};
  if (site == nullptr) return {};
  if (std::exchange(last.first, site) != site) last.second.assign(diag::CallSite::of(site).name().description);
  return last.second.view().empty() ? "" : fmt::format("\n  {} {}", verb, last.second.view());
}

}  // namespace uroce::inspect
