// Two processes that connect through librdmacm. The child reads the parent's memory and writes it back inverted.
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kBytes = 1 << 20 };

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
  struct rdma_addrinfo* address = NULL;
  struct rdma_cm_id* id = NULL;
  require(rdma_getaddrinfo("127.0.0.1", "7471", &hints, &address) == 0, "rdma_getaddrinfo");
  require(rdma_create_ep(&id, address, NULL, &queues) == 0, "rdma_create_ep");
  rdma_freeaddrinfo(address);
  return id;
}

static struct ibv_mr* new_buffer(struct rdma_cm_id* id) {
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  struct ibv_mr* buffer = ibv_reg_mr(id->pd, calloc(kBytes, 1), kBytes, access);
  require(buffer != NULL, "ibv_reg_mr");
  return buffer;
}

static void finish(struct rdma_cm_id* id, struct ibv_mr* buffer) {
  void* memory = buffer->addr;
  rdma_disconnect(id);
  require(ibv_dereg_mr(buffer) == 0, "ibv_dereg_mr");
  free(memory);
  rdma_destroy_ep(id);
}

static void await_send(struct rdma_cm_id* id, int posted, const char* what) {
  struct ibv_wc wc;
  require(posted == 0 && rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS, what);
}

static void serve(int listening) {
  struct rdma_cm_id* listener = endpoint(RAI_PASSIVE);
  struct rdma_cm_id* id = NULL;
  require(rdma_listen(listener, 1) == 0 && close(listening) == 0 && rdma_get_request(listener, &id) == 0, "listening");
  struct ibv_mr* buffer = new_buffer(id);
  uint8_t* bytes = buffer->addr;
  for (size_t i = 0; i < kBytes; ++i) bytes[i] = i % 251;

  const struct region region = {(uintptr_t)bytes, buffer->rkey};
  struct rdma_conn_param answer = {&region, sizeof region, .responder_resources = 1};
  struct ibv_wc wc;
  require(rdma_post_recvv(id, NULL, NULL, 0) == 0 && rdma_accept(id, &answer) == 0, "accepting");
  require(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS, "receiving");
  for (size_t i = 0; i < kBytes; ++i) require(bytes[i] == 255 - i % 251, "checking the data");
  finish(id, buffer);
  rdma_destroy_ep(listener);
}

static void invert(void) {
  struct rdma_cm_id* id = endpoint(0);
  struct ibv_mr* buffer = new_buffer(id);
  uint8_t* bytes = buffer->addr;
  require(rdma_connect(id, NULL) == 0, "rdma_connect");
  const struct region peer = *(const struct region*)id->event->param.conn.private_data;
  await_send(id, rdma_post_read(id, NULL, bytes, kBytes, buffer, 0, peer.address, peer.key), "reading");
  for (size_t i = 0; i < kBytes; ++i) bytes[i] = 255 - bytes[i];
  await_send(id, rdma_post_write(id, NULL, bytes, kBytes, buffer, 0, peer.address, peer.key), "writing");
  await_send(id, rdma_post_sendv(id, NULL, NULL, 0, 0), "sending");
  finish(id, buffer);
}

int main(void) {
  int listening[2];
  require(pipe(listening) == 0, "pipe");
  const pid_t child = fork();
  if (child == 0) {
    char none = 0;
    require(close(listening[1]) == 0 && read(listening[0], &none, 1) == 0, "waiting for the parent");
    invert();
    return 0;
  }
  serve(listening[1]);
  int status = 0;
  require(waitpid(child, &status, 0) == child && status == 0, "the child");
  puts("the data came back inverted");
  return 0;
}
