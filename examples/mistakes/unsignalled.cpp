// Never asks for a completion, so no slot of the send queue is ever freed. A card says ENOMEM.
#include "loopback.h"

int main() {
  Loopback link;
  int posted = 0;
  while (ibv_post_send(link.qp, link.write(8, 64, 0), &link.bad) == 0) ++posted;
  std::printf("refused after %d\n", posted);
}
