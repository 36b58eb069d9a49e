#include "peer.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <cstring>

namespace uroce::test {

Address::Address(const std::string& text, uint16_t port) {
  const addrinfo hints{AI_NUMERICHOST};
  addrinfo* found = nullptr;
  MUST(getaddrinfo(text.c_str(), std::to_string(port).c_str(), &hints, &found));
  std::memcpy(&storage_, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
}

std::string server_address() {
  if (const char* chosen = std::getenv("TEST_ADDRESS")) return chosen;
  return is_on_two_hosts() ? "192.0.2.1" : "127.0.0.1";
}

std::string text_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  MUST(getnameinfo(address, sizeof(sockaddr_in6), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST));
  return host.data();
}

rdma_cm_id* Peer::new_id(rdma_port_space space) const {
  rdma_cm_id* id = nullptr;
  MUST(rdma_create_id(channel, &id, nullptr, space));
  return id;
}

rdma_cm_id* Peer::listener(rdma_port_space space, int backlog) const {
  rdma_cm_id* id = new_id(space);
  MUST(rdma_bind_addr(id, Address{"::", 0}.get()));
  MUST(rdma_listen(id, backlog));
  tell(ntohs(rdma_get_src_port(id)));
  return id;
}

rdma_cm_id* Peer::resolved(uint16_t port, rdma_port_space space, const std::string& to) const {
  rdma_cm_id* id = new_id(space);
  MUST(rdma_resolve_addr(id, nullptr, Address{to, port}.get(), 2000));
  expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  MUST(rdma_resolve_route(id, 2000));
  expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  return id;
}

CmEvent Peer::expect(rdma_cm_event_type type, int status, std::chrono::milliseconds within) const {
  if (!is_readable(channel->fd, within))
    throw std::runtime_error(std::string{"no event came: "} + rdma_event_str(type));
  rdma_cm_event* event = nullptr;
  MUST(rdma_get_cm_event(channel, &event));
  const auto* bytes = static_cast<const uint8_t*>(event->param.conn.private_data);
  CmEvent copy{*event, {bytes, bytes + event->param.conn.private_data_len}};
  MUST(rdma_ack_cm_event(event));
  if (copy.event == RDMA_CM_EVENT_TIMEWAIT_EXIT && type != copy.event) return expect(type, status, within);
  if (copy.event != type)
    throw std::runtime_error(std::string{rdma_event_str(copy.event)} + " came in place of " + rdma_event_str(type));
  EXPECT_EQ(copy.status, status);
  return copy;
}

rdma_cm_id* Peer::accept_one() const {
  rdma_cm_id* id = expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
  add_qp(id);
  MUST(rdma_accept(id, nullptr));
  expect(RDMA_CM_EVENT_ESTABLISHED);
  return id;
}

rdma_cm_id* Peer::connect_to(uint16_t port) const {
  rdma_cm_id* id = resolved(port);
  add_qp(id);
  MUST(rdma_connect(id, nullptr));
  expect(RDMA_CM_EVENT_ESTABLISHED);
  return id;
}

void add_qp(rdma_cm_id* id) {
  ibv_qp_init_attr attr{.cap = {8, 8, 1, 1, 0}, .qp_type = id->qp_type, .sq_sig_all = 1};
  MUST(rdma_create_qp(id, nullptr, &attr));
}

void expect_cm_explained(const std::string& rule, const std::string& words) {
  if (!std::string_view{MUST(ibv_get_device_list(nullptr))[0]->name}.starts_with("uroce")) return;
  EXPECT_THAT(explanations(), testing::AllOf(testing::HasSubstr("[" + rule + "]"), testing::HasSubstr(words)));
}

void run_peers(const std::vector<PeerBody>& bodies) {
  std::vector<std::function<void(const Lines&)>> processes;
  processes.reserve(bodies.size());
  for (const PeerBody& body : bodies) {
    processes.emplace_back([&body](const Lines& lines) {
      Peer peer{lines};
      body(peer);
      lines.part();
    });
  }
  run_processes(processes);
}

}  // namespace uroce::test
