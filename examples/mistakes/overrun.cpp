// Writes past the end of the remote region. A card says "remote access error".
#include "loopback.h"

int main() {
  Loopback link;
  ibv_post_send(link.qp, link.write(100, 4000), &link.bad);
  std::puts(ibv_wc_status_str(link.completion()));
}
