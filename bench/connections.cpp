// connections cm|tcp ROUNDS: prints connections a second, one after another, through librdmacm or TCP.
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>

namespace {

void check(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::exit(1);
}

sockaddr* generic(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

rdma_cm_id* expect(rdma_event_channel* channel, rdma_cm_event_type type) {
  rdma_cm_event* event = nullptr;
  check(rdma_get_cm_event(channel, &event) == 0 && event->event == type, rdma_event_str(type));
  rdma_cm_id* id = event->id;
  rdma_ack_cm_event(event);
  return id;
}

void add_qp(rdma_cm_id* id) {
  static ibv_cq* const cq = ibv_create_cq(id->verbs, 64, nullptr, nullptr, 0);
  ibv_qp_init_attr attr{nullptr, cq, cq, nullptr, {16, 16, 1, 1, 0}, IBV_QPT_RC, 0};
  check(rdma_create_qp(id, nullptr, &attr) == 0, "rdma_create_qp");
}

void destroy(rdma_cm_id* id) {
  rdma_destroy_qp(id);
  rdma_destroy_id(id);
}

// Each side is set up in its own process, and gives what it does in one round.
using Round = std::function<void()>;

Round cm_server(sockaddr_in& address) {
  rdma_event_channel* channel = rdma_create_event_channel();
  rdma_cm_id* listener = nullptr;
  check(rdma_create_id(channel, &listener, nullptr, RDMA_PS_TCP) == 0 &&
            rdma_bind_addr(listener, generic(address)) == 0 && rdma_listen(listener, 8) == 0,
        "listening");
  address.sin_port = rdma_get_src_port(listener);
  return [channel] {
    rdma_cm_id* id = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    add_qp(id);
    check(rdma_accept(id, nullptr) == 0, "rdma_accept");
    expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    expect(channel, RDMA_CM_EVENT_DISCONNECTED);
    rdma_disconnect(id);
    destroy(id);
  };
}

Round cm_client(sockaddr_in& address) {
  return [&address, channel = rdma_create_event_channel()] {
    rdma_cm_id* id = nullptr;
    check(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) == 0 &&
              rdma_resolve_addr(id, nullptr, generic(address), 2000) == 0,
          "rdma_resolve_addr");
    expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    check(rdma_resolve_route(id, 2000) == 0, "rdma_resolve_route");
    expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    add_qp(id);
    check(rdma_connect(id, nullptr) == 0, "rdma_connect");
    expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    rdma_disconnect(id);
    expect(channel, RDMA_CM_EVENT_DISCONNECTED);
    destroy(id);
  };
}

Round tcp_server(sockaddr_in& address) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  socklen_t size = sizeof address;
  check(bind(listener, generic(address), size) == 0 && listen(listener, 8) == 0 &&
            getsockname(listener, generic(address), &size) == 0,
        "listening");
  return [listener] { close(accept(listener, nullptr, nullptr)); };
}

Round tcp_client(sockaddr_in& address) {
  return [&address] {
    const int line = socket(AF_INET, SOCK_STREAM, 0);
    char byte = 0;
    check(connect(line, generic(address), sizeof address) == 0 && read(line, &byte, 1) == 0, "connect");
    close(line);
  };
}

double rate(int rounds, Round (*server)(sockaddr_in&), Round (*client)(sockaddr_in&)) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  std::array<int, 2> news{};
  check(pipe(news.data()) == 0, "pipe");
  const bool serving = fork() == 0;
  close(news[serving ? 0 : 1]);
  alarm(60);
  const Round round = (serving ? server : client)(address);
  check((serving ? write(news[1], &address, sizeof address) : read(news[0], &address, sizeof address)) > 0, "the port");
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; done < rounds; ++done) round();
  if (serving) _exit(0);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  wait(nullptr);
  return rounds / time.count();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string kind = argc == 3 ? argv[1] : "";
  check(kind == "cm" || kind == "tcp", "usage: connections cm|tcp ROUNDS");
  const int rounds = std::stoi(argv[2]);
  std::printf("%.0f\n", kind == "cm" ? rate(rounds, cm_server, cm_client) : rate(rounds, tcp_server, tcp_client));
}
