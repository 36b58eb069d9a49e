// Two processes that connect through librdmacm. The child reads the parent's memory and writes it back inverted.
#include "endpoints.h"

enum { kBytes = 1 << 20 };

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
  run_both(serve, invert);
  puts("the data came back inverted");
  return 0;
}
