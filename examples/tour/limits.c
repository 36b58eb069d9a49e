// A QP that one NIC grants and another refuses.
#include "tour.h"

int main(void) {
  open_device();
  printf("max_sge is %d\n", limits.max_sge);
  const int error = create_qp(8, NULL) != NULL ? 0 : errno;
  printf("a QP with 8 SGEs: %s\n", outcome(error));
  return 0;
}
