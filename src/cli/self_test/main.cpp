// uroce-self-test, for `uroce doctor`: two processes connect, and one writes to the other and reads it back.
#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace {

constexpr size_t kWords = 1 << 15;

struct Invitation {
  uint64_t address;
  uint32_t rkey;
  in_port_t port;
};

void check(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::exit(1);
}

rdma_cm_id* endpoint(in_port_t port) {
  sockaddr_in address{AF_INET, port, {htonl(INADDR_LOOPBACK)}, {}};
  rdma_addrinfo where{port == 0 ? RAI_PASSIVE : 0, AF_INET, IBV_QPT_RC, RDMA_PS_TCP};
  (port == 0 ? where.ai_src_addr : where.ai_dst_addr) = reinterpret_cast<sockaddr*>(&address);
  ibv_qp_init_attr attr{.cap = {2, 2, 1, 1, 0}, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  check(rdma_create_ep(&id, &where, nullptr, &attr) == 0, "rdma_create_ep");
  return id;
}

ibv_mr* registered(rdma_cm_id* id, std::vector<uint64_t>& words) {
  ibv_mr* mr = ibv_reg_mr(id->pd, words.data(), words.size() * sizeof(uint64_t),
                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
  check(mr != nullptr, "ibv_reg_mr");
  return mr;
}

void serve(int to_client) {
  std::vector<uint64_t> words(kWords);
  rdma_cm_id* listener = endpoint(0);
  const Invitation invitation{reinterpret_cast<uintptr_t>(words.data()), registered(listener, words)->rkey,
                              rdma_get_src_port(listener)};
  check(rdma_listen(listener, 1) == 0 && write(to_client, &invitation, sizeof invitation) > 0, "rdma_listen");
  rdma_cm_id* id = nullptr;
  rdma_cm_event* ending = nullptr;
  check(rdma_get_request(listener, &id) == 0 && rdma_accept(id, nullptr) == 0 &&
            rdma_get_cm_event(id->channel, &ending) == 0,
        "rdma_accept");
}

void visit(int from_server) {
  Invitation invitation{};
  if (read(from_server, &invitation, sizeof invitation) <= 0) std::exit(1);  // It has said why.
  rdma_cm_id* id = endpoint(invitation.port);
  std::vector<uint64_t> words(kWords);
  ibv_mr* mr = registered(id, words);
  check(rdma_connect(id, nullptr) == 0, "rdma_connect");
  std::iota(words.begin(), words.end(), 1);
  const std::vector<uint64_t> written = words;
  for (auto* post : {rdma_post_write, rdma_post_read}) {
    ibv_wc wc{};
    check(post(id, nullptr, mr->addr, mr->length, mr, 0, invitation.address, invitation.rkey) == 0 &&
              rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS,
          "a request");
    if (post == rdma_post_write) std::ranges::fill(words, 0);
  }
  errno = EBADMSG;
  check(words == written, "what was read back");
}

}  // namespace

int main() {
  std::array<int, 2> ends{};
  check(pipe(ends.data()) == 0, "pipe");
  const bool serving = fork() == 0;
  close(ends[serving ? 0 : 1]);
  serving ? serve(ends[1]) : visit(ends[0]);
}
