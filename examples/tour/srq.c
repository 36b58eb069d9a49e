// A shared receive queue that says when it runs low.
#include <poll.h>

#include "tour.h"

int main(void) {
  open_device();
  struct ibv_srq_init_attr size = {.attr = {.max_wr = 4, .max_sge = 1}};
  struct ibv_srq* srq = ibv_create_srq(pd, &size);
  require(srq != NULL, "creating the SRQ");
  struct ibv_recv_wr receive = {0};
  struct ibv_recv_wr* refused = NULL;
  for (int i = 0; i < 4; ++i) require(ibv_post_srq_recv(srq, &receive, &refused) == 0, "posting a receive");
  require(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT) == 0, "arming the SRQ");

  struct ibv_qp* qp = connected_qp(srq);
  for (int left = 3; left >= 0; --left) {
    require(post(qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND}) == 0, "sending");
    completion();
    completion();
    struct ibv_async_event event;
    const int patience_ms = left == 1 ? 10000 : 50;
    const int raised = poll(&(struct pollfd){context->async_fd, POLLIN}, 1, patience_ms) == 1 &&
                       ibv_get_async_event(context, &event) == 0;
    printf("%d left, with a limit of 2: %s\n", left, raised ? ibv_event_type_str(event.event_type) : "no event");
    if (raised) ibv_ack_async_event(&event);
  }
  return 0;
}
