// One mistake that the post refuses, and one that only the completion shows.
#include "tour.h"

int main(void) {
  open_device();
  struct ibv_qp* qp = connected_qp(NULL);
  struct ibv_sge sges[] = {word(0), word(1)};
  struct ibv_send_wr write = {.sg_list = sges, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {word(2).addr, region->rkey}};

  write.num_sge = 2;
  printf("two SGEs where one is allowed: %s\n", outcome(post(qp, write)));

  write.num_sge = 1;
  sges[0].addr += sizeof buffer - 4;
  require(post(qp, write) == 0, "posting");
  printf("an SGE that runs past its region: %s\n", completion());

  sges[0] = word(0);
  require(post(qp, write) == 0, "posting");
  printf("a good request after that: %s\n", completion());
  return 0;
}
