// For programs of two processes that connect through librdmacm.
#pragma once

#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

struct region {
  uint64_t address;
  uint64_t key;
};

static void require(int holds, const char* what) {
  if (holds) return;
  perror(what);
  exit(1);
}

static struct rdma_cm_id* endpoint(int flags) {
  const struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct ibv_qp_init_attr queues = {.cap = {4, 4, 1, 1}, .sq_sig_all = 1};
  struct rdma_addrinfo* address;
  struct rdma_cm_id* id;
  require(rdma_getaddrinfo("127.0.0.1", "7471", &hints, &address) == 0, "rdma_getaddrinfo");
  require(rdma_create_ep(&id, address, NULL, &queues) == 0, "rdma_create_ep");
  rdma_freeaddrinfo(address);
  return id;
}

static void await_send(struct rdma_cm_id* id, int posted, const char* what) {
  struct ibv_wc wc;
  require(posted == 0 && rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS, what);
}

// The client runs in a child, once the server has closed the descriptor that it is given.
static void run_both(void (*server)(int listening), void (*client)(void)) {
  int listening[2];
  require(pipe(listening) == 0, "pipe");
  const pid_t child = fork();
  if (child == 0) {
    char none = 0;
    require(close(listening[1]) == 0 && read(listening[0], &none, 1) == 0, "waiting for the parent");
    client();
    exit(0);
  }
  server(listening[1]);
  int status = 0;
  require(waitpid(child, &status, 0) == child && status == 0, "the child");
}
