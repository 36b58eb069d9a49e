// Finding a multicast group's members in one process.
#pragma once

#include "engine/process.h"
#include "proto/gid.h"

namespace uroce::engine {

inline uint64_t group_hash(const proto::Gid& group) { return Checksum{}.add_all(group.bytes).wide() | 1; }

struct Attachment {
  proto::Gid group;
  QpId qp;
  const shm::MulticastMember& entry;
  shm::Seal seal;

  // Ask during an epoch with that QP.
  bool is_current() const { return entry.attachment.has(seal); }
};

// Calls `visit` with each Attachment. Given a group, it passes over most others quickly.
template <class Callback>
void for_each_attachment(const Process& process, const proto::Gid* group, Callback visit) {
  const uint64_t hash = group != nullptr ? group_hash(*group) : 0;
  for (uint32_t index = 0, count = process.header().multicast_members; index < count; ++index) {
    const shm::MulticastMember* member = process.header().multicast.find(process.shared(), index);
    if (member == nullptr) return;
    shm::MulticastMember::Attachment attachment{};
    shm::Seal seal{};
    if ((group == nullptr || member->group_hash == hash) &&
        member->attachment.read(attachment, seal) == shm::Reading::kSound)
      visit(Attachment{proto::Gid{attachment.group}, attachment.qp, *member, seal});
  }
}

}  // namespace uroce::engine
