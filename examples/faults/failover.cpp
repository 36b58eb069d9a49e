// Makes 100 WRITEs. After an error it connects afresh, on the next device if there is one.
#include <memory>

#include "../mistakes/loopback.h"

int main() {
  int devices = 0;
  ibv_free_device_list(checked(ibv_get_device_list(&devices), "ibv_get_device_list"));
  auto link = std::make_unique<Loopback>(0);
  for (int written = 0, failures = 0; written < 100;) {
    const bool posted = ibv_post_send(link->qp, link->write(8, 64), &link->bad) == 0;
    const ibv_wc_status status = posted ? link->completion() : IBV_WC_GENERAL_ERR;
    if (status == IBV_WC_SUCCESS) {
      ++written;
      continue;
    }
    std::printf("write %d on %s: %s\n", written + 1, link->context->device->name, ibv_wc_status_str(status));
    if (++failures == 5) return 1;
    link = std::make_unique<Loopback>(failures % devices);
  }
  std::printf("finished on %s\n", link->context->device->name);
}
