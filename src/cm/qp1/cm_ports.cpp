#include "cm/qp1/cm_ports.h"

#include <fcntl.h>

#include <algorithm>
#include <thread>

#include "shm/isolation.h"
#include "shm/users.h"

namespace uroce::cm {
namespace {

// Linux's default net.ipv4.ip_local_port_range.
constexpr uint32_t kFirstEphemeralPort = 32768;
constexpr uint32_t kEphemeralPorts = 61000 - kFirstEphemeralPort;
constexpr uint32_t kPortsPerBlock = 64;

// From the top, an offset is: user (12 bits), space (2), port (16), use (2), family (1), address (21), peer id (8), and
// a spare bit so that the kernel never merges two locks. Address 0 is the wildcard, and the others are digests.
static_assert(shm::kUserSlots < shm::kRangeOfMarks);
constexpr int kAddressShift = 9;
constexpr int kFamilyShift = 30;
constexpr int kUseShift = 31;
constexpr uint64_t kOneAddress = uint64_t{1} << kAddressShift;
constexpr uint64_t kOneFamily = uint64_t{1} << kFamilyShift;

uint64_t own_user() {
  return shm::isolation().number != 0 ? shm::isolation().number : shm::slot_of_user(shm::first_user());
}
// Where listeners make themselves known to other users.
uint64_t any_user() { return shm::isolation().number != 0 ? shm::isolation().number : shm::kUserSlots; }

uint64_t family_offset(uint16_t space, uint16_t port, CmPorts::Use use, bool ipv4, uint64_t user = own_user()) {
  constexpr std::array<uint16_t, 3> kSpaces{0x0106, 0x0111, 0x013f};  // TCP, UDP and IB; IPoIB comes last.
  const uint64_t space_index = std::ranges::find(kSpaces, space) - kSpaces.begin();
  return ((user << 2 | space_index) << 16 | port) << (kUseShift + 2) | static_cast<uint64_t>(use) << kUseShift |
         (ipv4 ? 0 : kOneFamily);
}

// FNV-1a: every build has to agree on it.
uint64_t address_offset(const proto::Gid& address) {
  uint64_t digest = 0xcbf2'9ce4'8422'2325;
  for (const uint8_t byte : address.bytes) digest = (digest ^ byte) * 0x100'0000'01b3;
  return (1 + digest % (kOneFamily / kOneAddress - 1)) * kOneAddress;
}

std::optional<CmBinding> target_of(const proto::CmMessage& request) {
  const auto header = proto::read_ip_header(request);
  if (!header || request.service >> 32 != 0) return std::nullopt;
  return CmBinding{static_cast<uint16_t>(request.service >> 16), static_cast<uint16_t>(request.service),
                   header->destination, false};
}

// Of those who listen on that very address, then of those who listen on all.
std::array<uint64_t, 2> listening_offsets(const CmBinding& target, uint64_t user) {
  const uint64_t family =
      family_offset(target.space, target.port, CmPorts::Use::kListening, target.address.is_ipv4(), user);
  return {family + address_offset(target.address), family};
}

std::vector<bool> families_of(const CmBinding& binding) {
  if (binding.is_wildcard() && binding.also_ipv4) return {true, false};
  return {binding.address.is_ipv4()};
}

}  // namespace

bool CmBinding::is_wildcard() const {
  return address == proto::Gid{} || address == proto::Gid::from_ipv4(std::array<uint8_t, 4>{});
}

bool CmBinding::covers(const proto::Gid& destination) const {
  return is_wildcard() ? also_ipv4 || address.is_ipv4() == destination.is_ipv4() : address == destination;
}

CmPorts::CmPorts(PeerId peer_id) : peer_id_(peer_id), file_(shm::open_namespace_file()) {}

void CmPorts::set_lock(uint64_t offset, short type) const {
  const struct flock lock { type, SEEK_SET, static_cast<off_t>(offset), 1, 0 };
  const int result = fcntl(file_.get(), F_OFD_SETLK, &lock);
  if (type != F_UNLCK) checked(result, "claiming a port");
}

std::optional<uint64_t> CmPorts::others_claim_in(Range range) const {
  struct flock probe {
    F_WRLCK, SEEK_SET, static_cast<off_t>(range.first), static_cast<off_t>(range.size), 0
  };
  checked(fcntl(file_.get(), F_OFD_GETLK, &probe), "looking up a port");
  return probe.l_type == F_UNLCK ? std::nullopt : std::optional<uint64_t>{probe.l_start};
}

std::optional<uint64_t> CmPorts::own_claim_in(Range range) const {
  const auto found = own_.lower_bound(range.first);
  return found != own_.end() && *found - range.first < range.size ? std::optional{*found} : std::nullopt;
}

std::vector<uint64_t> CmPorts::offsets_of(const CmBinding& binding, Use use) const {
  std::vector<uint64_t> offsets;
  for (const bool ipv4 : families_of(binding)) {
    const uint64_t within_family =
        (binding.is_wildcard() ? 0 : address_offset(binding.address)) + 2 * index_of(peer_id_);
    offsets.push_back(family_offset(binding.space, binding.port, use, ipv4) + within_family);
    if (use == Use::kListening)
      offsets.push_back(family_offset(binding.space, binding.port, use, ipv4, any_user()) + within_family);
  }
  return offsets;
}

std::vector<CmPorts::Range> CmPorts::rivals_of(const CmBinding& binding, Use use) {
  std::vector<Range> ranges;
  for (const Use other : {Use::kExclusive, Use::kListening, Use::kReusable}) {
    if (other == Use::kReusable && use == Use::kReusable) continue;
    for (const bool ipv4 : families_of(binding)) {
      const uint64_t family = family_offset(binding.space, binding.port, other, ipv4);
      ranges.push_back({family, binding.is_wildcard() ? kOneFamily : kOneAddress});
      if (!binding.is_wildcard()) ranges.push_back({family + address_offset(binding.address), kOneAddress});
    }
  }
  return ranges;
}

void CmPorts::add(const std::vector<uint64_t>& offsets, bool locked) {
  for (const uint64_t offset : offsets) {
    if (locked) set_lock(offset, F_RDLCK);
    own_.insert(offset);
  }
}

void CmPorts::remove(const std::vector<uint64_t>& offsets, bool locked) {
  for (const uint64_t offset : offsets) {
    own_.erase(own_.find(offset));
    if (locked && !own_.contains(offset)) set_lock(offset, F_UNLCK);
  }
}

PeerId CmPorts::listener_for(const proto::CmMessage& request) const {
  const auto target = target_of(request);
  if (!target) return PeerId::kNone;
  for (const uint64_t first : listening_offsets(*target, own_user())) {
    if (own_claim_in({first, kOneAddress})) return peer_id_;
    if (const auto offset = others_claim_in({first, kOneAddress})) return static_cast<PeerId>(*offset / 2);
  }
  return PeerId::kNone;
}

// The kernel names only one of the locks in a range, so we look on both sides of each.
void CmPorts::list_claimers(Range whole, std::vector<PeerId>& found) const {
  for (std::vector<Range> ranges{whole}; !ranges.empty();) {
    const Range range = ranges.back();
    ranges.pop_back();
    const auto claim = range.size != 0 ? others_claim_in(range) : std::nullopt;
    if (!claim) continue;
    const uint64_t offset = std::max(*claim, range.first);
    found.push_back(static_cast<PeerId>(offset / 2));
    ranges.push_back({range.first, offset - range.first});
    ranges.push_back({offset + 1, range.first + range.size - offset - 1});
  }
}

std::vector<PeerId> CmPorts::listeners_on_host(const proto::CmMessage& request) const {
  std::vector<PeerId> found;
  if (const auto target = target_of(request)) {
    for (const uint64_t first : listening_offsets(*target, any_user())) list_claimers({first, kOneAddress}, found);
  }
  return found;
}

bool CmPorts::is_bound(const proto::CmMessage& request) const {
  const auto target = target_of(request);
  return target && std::ranges::any_of(rivals_of(*target, Use::kExclusive),
                                       [&](Range range) { return others_claim_in(range).has_value(); });
}

bool CmPorts::take_block() {
  constexpr uint32_t kBlocks = kEphemeralPorts / kPortsPerBlock;
  const uint64_t start = random_bits();
  for (uint32_t tried = 0; tried < kBlocks; ++tried) {
    const uint32_t first = kFirstEphemeralPort + (start % kBlocks + tried) % kBlocks * kPortsPerBlock;
    const Range block{family_offset(0, first, Use::kOutgoing, true), 1};
    if (own_claim_in(block)) continue;
    add({block.first}, true);
    if (others_claim_in(block)) {
      remove({block.first}, true);
      continue;
    }
    next_outgoing_ = outgoing_ports_.size();
    for (uint32_t port = first; port < first + kPortsPerBlock; ++port) outgoing_ports_.push_back(port);
    return true;
  }
  return false;
}

// Read locks never exclude each other, so it looks again after locking. Two that collide both step back and retry.
bool CmPorts::Claim::take(const CmBinding& binding, Use use) {
  const std::vector<Range> rivals = rivals_of(binding, use);
  const auto contested = [&] {
    return std::ranges::any_of(rivals, [&](Range range) { return ports_.others_claim_in(range).has_value(); });
  };
  for (const uint64_t offset : offsets_) ports_.own_.erase(ports_.own_.find(offset));
  const bool ours = std::ranges::any_of(rivals, [&](Range range) { return ports_.own_claim_in(range).has_value(); });
  ports_.own_.insert(offsets_.begin(), offsets_.end());

  std::vector<uint64_t> wanted = ports_.offsets_of(binding, use);
  while (!ours && !contested()) {
    ports_.add(wanted, true);
    if (!contested()) {
      release();
      offsets_ = std::move(wanted);
      return locked_ = true;
    }
    ports_.remove(wanted, true);
    std::this_thread::sleep_for(std::chrono::microseconds{random_bits() % 1000});
  }
  return false;
}

std::optional<uint16_t> CmPorts::Claim::take_any(CmBinding binding, Use use) {
  const uint64_t start = random_bits() % kEphemeralPorts;
  for (uint32_t tried = 0; tried < kEphemeralPorts; ++tried) {
    binding.port = kFirstEphemeralPort + (start + tried) % kEphemeralPorts;
    if (take(binding, Use::kExclusive) && take(binding, use)) return binding.port;
  }
  return std::nullopt;
}

std::optional<uint16_t> CmPorts::Claim::take_outgoing(CmBinding binding) {
  // More blocks are taken well before all ports are in use, which keeps the search short.
  constexpr size_t kTriesPerBlock = kPortsPerBlock;
  for (bool more_blocks = true;; more_blocks = ports_.take_block()) {
    const std::vector<uint16_t>& ports = ports_.outgoing_ports_;
    for (size_t left = more_blocks ? std::min(kTriesPerBlock, ports.size()) : ports.size(); left > 0; --left) {
      binding.port = ports[ports_.next_outgoing_++ % ports.size()];
      if (std::ranges::any_of(rivals_of(binding, Use::kExclusive),
                              [&](Range range) { return ports_.own_claim_in(range).has_value(); }))
        continue;
      release();
      ports_.add(offsets_ = ports_.offsets_of(binding, Use::kExclusive), false);
      return binding.port;
    }
    if (!more_blocks) return std::nullopt;
  }
}

void CmPorts::Claim::release() { ports_.remove(std::exchange(offsets_, {}), std::exchange(locked_, false)); }

}  // namespace uroce::cm
