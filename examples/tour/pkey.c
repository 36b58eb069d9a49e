// A P_Key index just past the end of the port's table.
#include "tour.h"

int main(void) {
  open_device();
  struct ibv_port_attr port;
  struct ibv_qp* qp = create_qp(1, NULL);
  require(qp != NULL && ibv_query_port(context, 1, &port) == 0, "setting up");
  printf("the index past the end: %s\n", outcome(move_to_init(qp, port.pkey_tbl_len)));
  printf("the last index: %s\n", outcome(move_to_init(qp, port.pkey_tbl_len - 1)));
  return 0;
}
