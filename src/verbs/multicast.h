// Which of this process's UD QPs are in which multicast groups. Senders read the table; changes need the control lock.
#pragma once

#include <vector>

#include "nic/nic.h"

namespace uroce::verbs {

class Context;

class MulticastGroups : Immovable {
 public:
  explicit MulticastGroups(nic::Nic& nic) : nic_(nic) {}

  void attach(const Context& context, QueueNumber qp, const wire::Gid& gid);
  void detach(QueueNumber qp, const wire::Gid& gid);
  void detach_all(memory::FileId file);
  bool is_attached(QueueNumber qp) const;

 private:
  struct Attachment {
    QueueNumber qp;
    wire::Gid gid;
    memory::FileId file;
    uint8_t device;
    size_t group;
    size_t member;
  };

  void remove(const Attachment& attachment);

  nic::Nic& nic_;
  std::vector<Attachment> attachments_;
};

}  // namespace uroce::verbs
