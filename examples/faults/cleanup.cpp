// One WRITE, with an error path for each step. Built with -DPLANTED, two of those are wrong: `uroce sweep` finds them.
#include "../mistakes/loopback.h"

#ifdef PLANTED
constexpr bool kPlanted = true;
#else
constexpr bool kPlanted = false;
#endif

struct Resources {
  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
  ibv_cq* cq = nullptr;
  ibv_qp* qp = nullptr;
};

static bool write_once(Resources& have) {
  ibv_device** devices = ibv_get_device_list(nullptr);
  if (devices == nullptr) return false;
  have.context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  if (have.context == nullptr || (have.pd = ibv_alloc_pd(have.context)) == nullptr) return false;
  if ((have.cq = ibv_create_cq(have.context, 4, nullptr, nullptr, 0)) == nullptr) return false;
  ibv_qp_init_attr attr{nullptr, have.cq, have.cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC, 1};
  have.qp = ibv_create_qp(have.pd, &attr);
  if (!kPlanted && have.qp == nullptr) return false;  // The crash.
  if (!connect_to_itself(have.qp)) return false;

  ibv_send_wr wr{0, nullptr, nullptr, 0, IBV_WR_RDMA_WRITE};
  ibv_send_wr* bad = nullptr;
  if (ibv_post_send(have.qp, &wr, &bad) != 0 && !kPlanted) return false;  // The hang.
  ibv_wc wc{};
  int found = 0;
  while (found == 0) found = ibv_poll_cq(have.cq, 1, &wc);
  return found == 1 && wc.status == IBV_WC_SUCCESS;
}

int main() {
  Resources have;
  const bool written = write_once(have);
  if (have.qp != nullptr) ibv_destroy_qp(have.qp);
  if (have.cq != nullptr) ibv_destroy_cq(have.cq);
  if (have.pd != nullptr) ibv_dealloc_pd(have.pd);
  if (have.context != nullptr) ibv_close_device(have.context);
  return written ? 0 : 1;
}
