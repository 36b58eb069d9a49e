#include "cm/fragments.h"

namespace uroce::cm {
namespace {

// Past this, some are lost as packets would be.
constexpr size_t kMostPartials = 4096;

size_t room_in(const proto::CmMessage& message) { return private_bytes(message.kind) - header_bytes(message.kind); }

size_t count_of_parts(const proto::CmMessage& message) {
  return std::max<size_t>((stated_private_length(message) + room_in(message) - 1) / room_in(message), 1);
}

std::span<std::byte> part_of(proto::CmMessage& message, size_t part) {
  const size_t skipped = part * room_in(message);
  return std::span{message.private_data}.subspan(header_bytes(message.kind) + skipped,
                                                 std::min(room_in(message), stated_private_length(message) - skipped));
}

}  // namespace

size_t header_bytes(proto::CmKind kind) { return proto::CmMessage{kind}.is_request() ? proto::IpHeader::kBytes : 0; }

void state_private_length(proto::CmMessage& message, uint8_t length) { message.ece_options = uint32_t{length} << 8; }
uint8_t stated_private_length(const proto::CmMessage& message) {
  return static_cast<uint8_t>(message.ece_options >> 8);
}

std::vector<proto::CmMessage> fragments_of(const proto::CmMessage& message) {
  std::vector fragments(count_of_parts(message), message);
  for (uint32_t part = 1; part < fragments.size(); ++part) {
    std::ranges::copy(part_of(fragments.front(), part), part_of(fragments[part], 0).begin());
    fragments[part].ece_options |= part;
  }
  return fragments;
}

std::optional<proto::CmMessage> Reassembly::add(const proto::CmMessage& fragment, const CmPath& path) {
  const size_t count = count_of_parts(fragment);
  const uint32_t part = fragment.ece_options & 0xff;
  if (count == 1) return fragment;
  if (part >= count) return std::nullopt;
  if (partials_.size() == kMostPartials) partials_.erase(partials_.begin());
  const std::tuple key{path.route.header.destination.bytes, path.route.user, fragment.sender, fragment.kind};
  Partial& partial = partials_.try_emplace(key, Partial{fragment}).first->second;
  if (stated_private_length(partial.message) != stated_private_length(fragment)) partial = {fragment};
  const std::span place = part_of(partial.message, part);
  std::copy_n(fragment.private_data.begin() + header_bytes(fragment.kind), place.size(), place.begin());
  partial.present |= 1U << part;
  if (partial.present + 1 != 1U << count) return std::nullopt;
  return partials_.extract(key).mapped().message;
}

}  // namespace uroce::cm
