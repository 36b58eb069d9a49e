// One process's view of librdmacm, through its public API alone. TEST_ADDRESS is the first process's address.
#pragma once

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include "support/side.h"

namespace uroce::test {

class Address {
 public:
  Address(const std::string& text, uint16_t port);
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage_); }

 private:
  sockaddr_storage storage_{};
};

std::string server_address();
std::string text_of(const sockaddr* address);
// errno if the call gave -1, else 0.
inline int failure(int result) { return result == -1 ? errno : result; }

// A copy that outlives its acknowledgement.
struct CmEvent : rdma_cm_event {
  Bytes private_data;
};

class Peer : public Lines {
 public:
  explicit Peer(const Lines& lines) : Lines(lines), channel(MUST(rdma_create_event_channel())) {}

  rdma_event_channel* channel;

  rdma_cm_id* new_id(rdma_port_space space = RDMA_PS_TCP) const;
  // On the wildcard. Tells the other process the port.
  rdma_cm_id* listener(rdma_port_space space = RDMA_PS_TCP, int backlog = 8) const;
  rdma_cm_id* resolved(uint16_t port, rdma_port_space space = RDMA_PS_TCP,
                       const std::string& to = server_address()) const;
  CmEvent expect(rdma_cm_event_type type, int status = 0, std::chrono::milliseconds within = kPatience) const;
  void expect_quiet() const { EXPECT_FALSE(is_readable(channel->fd, kQuietTime)); }

  // Each gives an id with a QP that is connected.
  rdma_cm_id* accept_one() const;
  rdma_cm_id* connect_to(uint16_t port) const;
};

void add_qp(rdma_cm_id* id);
// As Side::expect_explained.
void expect_cm_explained(const std::string& rule, const std::string& words = "");

using PeerBody = std::function<void(Peer&)>;
void run_peers(const std::vector<PeerBody>& bodies);

}  // namespace uroce::test
