// Fills the buffer again before the completion has come. A card says nothing, and usually sends the right bytes.
// Run it with --strict.
#include "loopback.h"

int main() {
  Loopback link;
  link.buffer[0] = 'A';
  ibv_post_send(link.qp, link.write(1, 64), &link.bad);
  link.buffer[0] = 'B';
  link.completion();
  std::printf("%c arrived\n", link.buffer[64]);
}
