// Fetches a value, and then overwrites it with no fence between. A card nearly always keeps that order.
// --strict names the race, and --chaos makes it strike.
#include "loopback.h"

int main() {
  Loopback link;
  link.buffer[0] = 'N';
  link.buffer[64] = 'O';
  ibv_post_send(link.qp, link.read(8, 64, 128), &link.bad);
  ibv_post_send(link.qp, link.write(8, 64), &link.bad);
  link.completion();
  link.completion();
  std::printf("the READ fetched the %s value\n", link.buffer[128] == 'O' ? "old" : "new");
  return link.buffer[128] == 'O' ? 0 : 1;
}
