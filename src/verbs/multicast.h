// Which of this process's UD QPs are in which multicast groups. Senders read the table; changes need the control lock.
#pragma once

#include <vector>

#include "net/wire.h"

namespace uroce::verbs {

class Context;

class MulticastGroups : Immovable {
 public:
  MulticastGroups(nic::Nic& nic, net::Wire& wire) : nic_(nic), wire_(wire) {}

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
  net::Wire& wire_;
  std::vector<Attachment> attachments_;
};

}  // namespace uroce::verbs
