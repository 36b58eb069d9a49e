// A fetch-and-add by a program that never looks at atomic_cap.
#include "tour.h"

int main(void) {
  open_device();
  buffer[1] = 40;
  struct ibv_sge result = word(0);
  const int error = post(connected_qp(NULL), (struct ibv_send_wr){.sg_list = &result,
                                                                  .num_sge = 1,
                                                                  .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                                                  .wr.atomic = {word(1).addr, 2, 0, region->rkey}});
  printf("adding 2 to 40: %s\n", error != 0 ? outcome(error) : completion());
  printf("the counter is %d\n", (int)buffer[1]);
  return 0;
}
