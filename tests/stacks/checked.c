// Two processes, of which the child sends, writes and reads its parent's heap. argv[1] chooses the parent's mistake.
// Nothing is initialised that a card would fill in.
#include <string.h>

#include "endpoints.h"

enum { kBytes = 20000 };

static const char* mistake;

static int makes(const char* name) { return strcmp(mistake, name) == 0; }

static struct ibv_mr* registered(struct rdma_cm_id* id, size_t allocated) {
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  struct ibv_mr* buffer = ibv_reg_mr(id->pd, malloc(allocated), kBytes, access);
  require(buffer != NULL, "ibv_reg_mr");
  return buffer;
}

static void check(const struct ibv_mr* buffer, const char* what) {
  for (size_t i = 0; i < kBytes; ++i) require(((const uint8_t*)buffer->addr)[i] == i % 251, what);
}

static void serve(int listening) {
  struct rdma_cm_id* listener = endpoint(RAI_PASSIVE);
  struct rdma_cm_id* id;
  require(rdma_listen(listener, 1) == 0 && close(listening) == 0, "listening");
  require(rdma_get_request(listener, &id) == 0, "rdma_get_request");
  struct ibv_device_attr device;
  struct ibv_port_attr port;
  require(ibv_query_device(id->verbs, &device) == 0 && device.max_qp > 0, "ibv_query_device");
  require(ibv_query_port(id->verbs, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE, "ibv_query_port");

  struct ibv_mr* written = registered(id, makes("write-past-end") ? kBytes - 8 : kBytes);
  struct ibv_mr* received = registered(id, kBytes);
  require(rdma_post_recv(id, (void*)9, received->addr, kBytes, received) == 0, "posting the receive");
  if (makes("write-to-freed")) free(written->addr);
  if (makes("receive-to-freed")) free(received->addr);
  const struct region region = {(uintptr_t)written->addr, written->rkey};
  struct rdma_conn_param answer = {&region, sizeof region, .responder_resources = 1};
  struct ibv_wc wc;
  require(rdma_accept(id, &answer) == 0 && rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS,
          "receiving");
  if (!makes("none")) return;
  check(written, "what was written");
  check(received, "what was received");
}

static void visit(void) {
  struct rdma_cm_id* id = endpoint(0);
  struct ibv_mr* sent = registered(id, kBytes);
  struct ibv_mr* fetched = registered(id, kBytes);
  for (size_t i = 0; i < kBytes && !makes("send-uninitialised"); ++i) ((uint8_t*)sent->addr)[i] = i % 251;
  require(rdma_connect(id, NULL) == 0, "rdma_connect");
  const struct region peer = *(const struct region*)id->event->param.conn.private_data;
  await_send(id, rdma_post_write(id, NULL, sent->addr, kBytes, sent, 0, peer.address, peer.key), "writing");
  if (makes("none")) {
    await_send(id, rdma_post_read(id, NULL, fetched->addr, kBytes, fetched, 0, peer.address, peer.key), "reading");
    check(fetched, "what was read");
  }
  await_send(id, rdma_post_send(id, NULL, sent->addr, kBytes, sent, 0), "sending");
}

int main(int argc, char** argv) {
  require(argc == 2, "the name of a mistake");
  mistake = argv[1];
  run_both(serve, visit);
  puts("done");
  return 0;
}
