// Small programs, right and wrong, for the launcher's tests. `scenes NAME [COUNT]` plays one.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MUST(call) ((call) ? (void)0 : (perror(#call), exit(1)))

struct End {
  struct ibv_context* context;
  struct ibv_comp_channel* channel;
  struct ibv_pd* pd;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_mr* mr;
  char buffer[4096];
};

static struct End a;
static struct End b;
static int count = 1;

static void furnish(struct End* end, struct ibv_context* context) {
  end->context = context;
  MUST(end->pd = ibv_alloc_pd(context));
  MUST(end->channel = ibv_create_comp_channel(context));
  MUST(end->cq = ibv_create_cq(context, 64, NULL, end->channel, 0));
  MUST(end->mr =
           ibv_reg_mr(end->pd, end->buffer, sizeof end->buffer, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
}

static struct ibv_qp_init_attr qp_for(const struct End* end) {
  return (struct ibv_qp_init_attr){
      .send_cq = end->cq, .recv_cq = end->cq, .cap = {16, 16, 1, 1, 0}, .qp_type = IBV_QPT_RC};
}

// The first device, or the last.
static void open_end(struct End* end, int last) {
  int devices = 0;
  struct ibv_device** list = ibv_get_device_list(&devices);
  furnish(end, ibv_open_device(list[last ? devices - 1 : 0]));
  ibv_free_device_list(list);
  struct ibv_qp_init_attr attr = qp_for(end);
  MUST(end->qp = ibv_create_qp(end->pd, &attr));
}

static void close_end(const struct End* end) {
  ibv_destroy_qp(end->qp);
  ibv_dereg_mr(end->mr);
  ibv_destroy_cq(end->cq);
  ibv_destroy_comp_channel(end->channel);
  ibv_dealloc_pd(end->pd);
  ibv_close_device(end->context);
}

static void connect_end(const struct End* end, const struct End* peer) {
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                             .path_mtu = IBV_MTU_1024,
                             .dest_qp_num = peer->qp->qp_num,
                             .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                             .ah_attr = {.grh.sgid_index = 1, .is_global = 1, .port_num = 1},
                             .min_rnr_timer = 1,
                             .port_num = 1,
                             .timeout = 12,
                             .retry_cnt = 3,
                             .rnr_retry = 7};
  MUST(ibv_query_gid(peer->context, 1, 1, &attr.ah_attr.grh.dgid) == 0);
  MUST(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
  attr.qp_state = IBV_QPS_RTR;
  MUST(ibv_modify_qp(end->qp, &attr,
                     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
  attr.qp_state = IBV_QPS_RTS;
  MUST(ibv_modify_qp(end->qp, &attr,
                     IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

static void connect_both(void) {
  open_end(&a, 0);
  open_end(&b, 1);
  connect_end(&a, &b);
  connect_end(&b, &a);
}

static void close_both(void) {
  close_end(&a);
  close_end(&b);
}

// 100 bytes from a, to that offset at b.
static int post(enum ibv_wr_opcode opcode, uint64_t id, unsigned flags, size_t offset) {
  struct ibv_sge sge = {(uintptr_t)a.buffer, 100, a.mr->lkey};
  struct ibv_send_wr wr = {.wr_id = id,
                           .sg_list = &sge,
                           .num_sge = 1,
                           .opcode = opcode,
                           .send_flags = flags,
                           .wr.rdma = {(uintptr_t)b.buffer + offset, b.mr->rkey}};
  struct ibv_send_wr* bad = NULL;
  return ibv_post_send(a.qp, &wr, &bad);  // The post.
}

static void post_receive(uint64_t id) {
  struct ibv_sge sge = {(uintptr_t)b.buffer + id % 16 * 100, 100, b.mr->lkey};
  struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
  struct ibv_recv_wr* bad = NULL;
  MUST(ibv_post_recv(b.qp, &wr, &bad) == 0);
}

static enum ibv_wc_status completion(const struct End* end) {
  struct ibv_wc wc = {0};
  while (ibv_poll_cq(end->cq, 1, &wc) == 0) {
  }
  return wc.status;
}

static void traffic(void) {
  connect_both();
  for (int message = 0; message < count; ++message) {
    post_receive(message);
    post(IBV_WR_SEND, message, IBV_SEND_SIGNALED, 0);
    MUST(completion(&a) == IBV_WC_SUCCESS && completion(&b) == IBV_WC_SUCCESS);
  }
  close_both();
}

// Requests that overlap, a receive that comes late, a wait, an error, and then a crash.
static void eventful(void) {
  struct ibv_cq* cq = NULL;
  void* context = NULL;
  connect_both();
  post(IBV_WR_RDMA_WRITE, 1, 0, 2000);
  for (int id = 2; id <= 4; ++id) post(IBV_WR_SEND, id, IBV_SEND_SIGNALED, 0);
  usleep(20000);
  ibv_req_notify_cq(b.cq, 0);
  for (int id = 12; id <= 14; ++id) post_receive(id);
  MUST(ibv_get_cq_event(b.channel, &cq, &context) == 0);
  for (int id = 2; id <= 4; ++id) MUST(completion(&a) == IBV_WC_SUCCESS && completion(&b) == IBV_WC_SUCCESS);
  post(IBV_WR_RDMA_WRITE, 5, IBV_SEND_SIGNALED, 4000);
  completion(&a);
  raise(SIGKILL);
}

static void overrun(void) {
  connect_both();
  post(IBV_WR_RDMA_WRITE, 1, IBV_SEND_SIGNALED, 4000);
  completion(&a);
  close_both();
}

// It fails long after the post, and on another thread.
static void lost_peer(void) {
  connect_both();
  post(IBV_WR_RDMA_WRITE, 1, IBV_SEND_SIGNALED, 0);
  completion(&a);
  ibv_destroy_qp(b.qp);
  post(IBV_WR_RDMA_WRITE, 2, IBV_SEND_SIGNALED, 0);
  usleep(200000);
  puts(ibv_wc_status_str(completion(&a)));
}

static void reuse(void) {
  connect_both();
  post(IBV_WR_RDMA_WRITE, 1, IBV_SEND_SIGNALED, 0);
  ++a.buffer[0];
  completion(&a);
  close_both();
}

static void first_probe(void) { ibv_query_port(a.context, 9, &(struct ibv_port_attr){0}); }
static void second_probe(void) { ibv_query_port(a.context, 8, &(struct ibv_port_attr){0}); }
static void two_places(void) {
  open_end(&a, 0);
  first_probe();
  second_probe();
  close_end(&a);
}

// As rustc names <transfer::Pair<T> as core::ops::Drop>::drop, in its two schemes.
void older_rust(void) __asm__(
    "_ZN59_$LT$transfer..Pair$LT$T$GT$$u20$as$u20$core..ops..Drop$GT$4drop17h0123456789abcdefE");
void newer_rust(void) __asm__("_RNvXs_Cs1234_8transferINtB4_4PairhENtNtCs5678_4core3ops4Drop4dropB4_");
void older_rust(void) { first_probe(); }
void newer_rust(void) { older_rust(); }
static void rust(void) {
  open_end(&a, 0);
  newer_rust();
}

static void on_trap(int signal) {
  (void)signal;
  // NOLINTNEXTLINE(bugprone-signal-handler): the signal is raised by this very thread, inside a verb.
  dprintf(STDOUT_FILENO, "trapped in the %s thread\n", getpid() == (pid_t)syscall(SYS_gettid) ? "main" : "other");
}
static void* lose_peer_in_thread(void* unused) { return lost_peer(), unused; }
static void trapping(void) {
  pthread_t thread = 0;
  signal(SIGTRAP, on_trap);
  pthread_create(&thread, NULL, lose_peer_in_thread, NULL);
  pthread_join(thread, NULL);
}

static void misuses(void) {
  struct ibv_sge sge = {0};
  connect_both();
  ibv_destroy_cq(b.cq);
  printf("QP %#x\n", b.qp->qp_num);
  MUST(ibv_reg_mr(a.pd, mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096,
                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE) == NULL);
  sge = (struct ibv_sge){(uintptr_t)a.buffer, sizeof a.buffer, a.mr->lkey};
  ibv_advise_mr(a.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &sge, 1);
  ibv_create_ah(a.pd, &(struct ibv_ah_attr){
                          .grh = {.dgid.raw = {0xfe, 0x80, 1}, .sgid_index = 1}, .is_global = 1, .port_num = 1});
  struct ibv_qp_init_attr attr = qp_for(&b);
  ibv_create_qp(a.pd, &attr);
  ibv_destroy_qp(a.qp);
  post(IBV_WR_SEND, 1, 0, 0);
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3});
  ibv_create_comp_channel(a.context);
}

static struct rdma_cm_event* next_event(struct rdma_event_channel* channel, enum rdma_cm_event_type type) {
  struct rdma_cm_event* event = NULL;
  MUST(rdma_get_cm_event(channel, &event) == 0 && event->event == type);
  return event;
}

static void give_qp(struct End* end, struct rdma_cm_id* id) {
  furnish(end, id->verbs);
  struct ibv_qp_init_attr attr = qp_for(end);
  MUST(rdma_create_qp(id, end->pd, &attr) == 0);
  end->qp = id->qp;
}

// On port 7471, which it keeps for COUNT tenths of a second. The server leaves rnr_retry_count at 0.
static struct rdma_cm_id* connect_by_cm(void) {
  struct sockaddr_in address = {AF_INET, htons(7471), {htonl(INADDR_LOOPBACK)}, {0}};
  struct rdma_event_channel* server = rdma_create_event_channel();
  struct rdma_event_channel* client = rdma_create_event_channel();
  struct rdma_cm_id* listener = NULL;
  struct rdma_cm_id* id = NULL;
  MUST(rdma_create_id(server, &listener, NULL, RDMA_PS_TCP) == 0 &&
       rdma_create_id(client, &id, NULL, RDMA_PS_TCP) == 0);
  MUST(rdma_bind_addr(listener, (struct sockaddr*)&address) == 0 && rdma_listen(listener, 1) == 0);
  usleep(100000 * count);
  MUST(rdma_resolve_addr(id, NULL, (struct sockaddr*)&address, 1000) == 0);
  rdma_ack_cm_event(next_event(client, RDMA_CM_EVENT_ADDR_RESOLVED));
  MUST(rdma_resolve_route(id, 1000) == 0);
  rdma_ack_cm_event(next_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED));
  give_qp(&a, id);
  MUST(rdma_connect(id, &(struct rdma_conn_param){.retry_count = 7, .rnr_retry_count = 7}) == 0);
  struct rdma_cm_id* accepted = next_event(server, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
  give_qp(&b, accepted);
  MUST(rdma_accept(accepted, &(struct rdma_conn_param){0}) == 0);
  next_event(client, RDMA_CM_EVENT_ESTABLISHED);
  return id;
}

static void cm_traffic(void) {
  connect_by_cm();
  post_receive(1);
  post(IBV_WR_SEND, 1, IBV_SEND_SIGNALED, 0);
  MUST(completion(&a) == IBV_WC_SUCCESS && completion(&b) == IBV_WC_SUCCESS);
}

static void cm_misuses(void) {
  struct rdma_cm_id* id = connect_by_cm();
  post(IBV_WR_SEND, 1, IBV_SEND_SIGNALED, 0);
  completion(&a);
  rdma_destroy_qp(id);
  alarm(2);
  rdma_destroy_id(id);
}

static void leaked_id(void) {
  struct rdma_cm_id* id = NULL;
  MUST(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) == 0);
}

static void port_state(void) {
  struct ibv_port_attr port = {0};
  ibv_query_port(ibv_open_device(ibv_get_device_list(NULL)[0]), 1, &port);
  puts(ibv_port_state_str(port.state));
}

// The failure of either CQ crashes in one place, and that of the PD in another.
static void careless(void) {
  struct ibv_context* context = ibv_open_device(ibv_get_device_list(NULL)[0]);
  MUST(context);
  struct ibv_cq* cqs[2];
  cqs[0] = ibv_create_cq(context, 1, NULL, NULL, 0);
  cqs[1] = ibv_create_cq(context, 1, NULL, NULL, 0);
  for (int index = 0; index < 2; ++index) count += cqs[index]->cqe;
  count += (int)ibv_alloc_pd(context)->handle;
}

static void on_term(int signal) { count += signal == SIGTERM; }
static void counting_signals(void) {
  count = 0;
  signal(SIGTERM, on_term);
  puts("ready");
  fflush(stdout);
  pause();
  for (int naps = 0; naps < 30; ++naps) usleep(10000);
  printf("%d\n", count);
}

int main(int argc, char** argv) {
#define SCENE(name) \
  { #name, name }
  const struct {
    const char* name;
    void (*play)(void);
  } scenes[] = {SCENE(traffic),     SCENE(eventful),  SCENE(overrun),    SCENE(lost_peer), SCENE(reuse),
                SCENE(two_places),  SCENE(rust),      SCENE(trapping),   SCENE(misuses),   SCENE(cm_traffic),
                SCENE(cm_misuses),  SCENE(leaked_id), SCENE(port_state), SCENE(careless),  SCENE(counting_signals),
                SCENE(connect_both)};
  if (argc > 2) count = atoi(argv[2]);
  for (size_t index = 0; argc > 1 && index < sizeof scenes / sizeof *scenes; ++index) {
    if (strcmp(argv[1], scenes[index].name) == 0) return scenes[index].play(), 0;
  }
  return 2;
}
