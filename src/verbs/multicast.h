// Which of this process's UD QPs are in which multicast groups. Senders read the table; changes need the control lock.
#pragma once

#include <map>
#include <vector>

#include "transport/roce/wire.h"

namespace uroce::verbs {

class Context;

class MulticastGroups : Immovable {
 public:
  MulticastGroups(engine::Engine& engine, roce::Wire& wire) : engine_(engine), wire_(wire) {}

  // These two may let go of the control lock.
  void attach(const Context& context, QpId qp, const proto::Gid& gid);
  void detach(QpId qp, const proto::Gid& gid);
  void detach_all(mem::FileId file);
  bool is_attached(QpId qp) const;

 private:
  using Group = std::array<uint8_t, 16>;
  struct Attachment {
    mem::FileId file;
    uint32_t member;  // Its place in the shared table.
  };
  using Attachments = std::map<std::pair<QpId, Group>, Attachment>;
  struct DeviceGroups {
    Attachments attachments;
    std::map<Group, size_t> sizes;
  };

  void remove(Attachments::iterator attachment);

  engine::Engine& engine_;
  roce::Wire& wire_;
  std::array<DeviceGroups, kMaxDevices> devices_;
  uint32_t members_ = 0;
  std::vector<uint32_t> free_members_;
};

}  // namespace uroce::verbs
