// Many processes share UDP port 4791. A helper process holds a group of sockets on each address, steers packets among
// them by the top bits of the QP number, and lends each wire shard its own. Closing a socket would reshuffle the group.
#pragma once

#include "base/ids.h"
#include "base/system.h"
#include "proto/gid.h"

namespace uroce::link {

// A change to these needs a new name, since one holder serves all builds.
inline constexpr const char* kHolderName = "port-4791-v4";
struct LeaseRequest {
  proto::Gid address;
  uint32_t interface;
  uint32_t block;
};
struct LeaseReply {
  int32_t error;
  uint32_t is_relayed;
};

class PortLease {
 public:
  // Starts the holder if there is none.
  PortLease();
  struct Loan {
    Fd socket;
    bool is_relayed;  // The kernel cannot steer, so it is a Unix socket at which the holder passes on trains.
  };
  // Refuses with an explanation. The socket is ours until this object is gone.
  Loan borrow(const LeaseRequest& request) const;

  // Hangs up if the holder dies.
  const Fd& connection() const { return holder_; }

 private:
  Fd holder_;
};

}  // namespace uroce::link
