#include "transport/srd/address_book.h"

#include "diag/explain.h"
#include "engine/loopback.h"

namespace uroce::srd {

// Numbers are used again in turn, so one in a completion outlasts thousands of other strangers.
AhNumber AddressBook::number_of_remote(const proto::Gid& gid) {
  if (const auto known = numbers_.find(gid.bytes); known != numbers_.end()) return known->second;
  size_t index = remotes_.size();
  if (index < kMostRemote) {
    remotes_.push_back({gid, 0});
  } else {
    size_t tried = 0;
    for (; tried < kMostRemote && remotes_[index = next_to_reuse_++ % kMostRemote].handles != 0; ++tried) {
    }
    if (tried == kMostRemote) return AhNumber::kUnknown;
    numbers_.erase(std::exchange(remotes_[index].gid, gid).bytes);
  }
  return numbers_[gid.bytes] = static_cast<AhNumber>(kMaxDevices + index);
}

AhNumber AddressBook::add(PdId pd, const engine::Route& route, ibv_ah* ah) {
  const ScopedLock lock{lock_};
  const proto::Gid& gid = route.header.destination;
  const AhNumber number = route.is_local() ? static_cast<AhNumber>(route.to.device) : number_of_remote(gid);
  if (number == AhNumber::kUnknown)
    refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is AHs for {} other hosts", kMostRemote);
  handles_.emplace(std::pair{pd, number}, ah);
  if (route.is_local()) {
    numbers_[gid.bytes] = number;
  } else {
    ++remote(number).handles;
  }
  return number;
}

bool AddressBook::remove(PdId pd, AhNumber number, const ibv_ah* ah) {
  const ScopedLock lock{lock_};
  const auto [first, last] = handles_.equal_range({pd, number});
  handles_.erase(std::find_if(first, last, [ah](const auto& entry) { return entry.second == ah; }));
  if (!is_of_this_host(number)) --remote(number).handles;
  return !handles_.contains({pd, number});
}

ibv_ah* AddressBook::find(PdId pd, AhNumber number) const {
  const ScopedLock lock{lock_};
  const auto found = handles_.find({pd, number});
  return found == handles_.end() ? nullptr : found->second;
}

uint16_t AddressBook::devices_with_ah(PdId pd) const {
  const ScopedLock lock{lock_};
  uint16_t devices = 0;
  for (size_t device = 0; device < kMaxDevices; ++device)
    devices |= handles_.contains({pd, static_cast<AhNumber>(device)}) ? 1U << device : 0;
  return devices;
}

AddressBook::Peer AddressBook::identify(PdId pd, const proto::NetworkHeader& header) {
  const auto port = header.source == header.destination && !engine::loopback_port_with(header.source)
                        ? engine::kNetdevPort
                        : engine::loopback_port_with(header.source);
  const ScopedLock lock{lock_};
  const AhNumber number = port ? static_cast<AhNumber>(port->device) : number_of_remote(header.source);
  return {number, handles_.contains({pd, number})};
}

proto::Gid AddressBook::gid_of(AhNumber number) const {
  const ScopedLock lock{lock_};
  const size_t index = static_cast<size_t>(number) - kMaxDevices;
  return index < remotes_.size() ? remotes_[index].gid : proto::Gid{};
}

}  // namespace uroce::srd
