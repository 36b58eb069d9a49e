// Which of this process's UD QPs are in which multicast groups. Senders read the table; changes need the control lock.
#pragma once

#include <vector>

#include "transport/roce/wire.h"

namespace uroce::verbs {

class Context;

class MulticastGroups : Immovable {
 public:
  MulticastGroups(engine::Engine& engine, roce::Wire& wire) : engine_(engine), wire_(wire) {}

  void attach(const Context& context, QueueNumber qp, const proto::Gid& gid);
  void detach(QueueNumber qp, const proto::Gid& gid);
  void detach_all(mem::FileId file);
  bool is_attached(QueueNumber qp) const;

 private:
  struct Attachment {
    QueueNumber qp;
    proto::Gid gid;
    mem::FileId file;
    uint8_t device;
    size_t group;
    size_t member;
  };

  void remove(const Attachment& attachment);

  engine::Engine& engine_;
  roce::Wire& wire_;
  std::vector<Attachment> attachments_;
};

}  // namespace uroce::verbs
