// Conversions from and to the kernel's structures, which the stock librdmacm imports.
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

#include "abi/ibverbs/boundary.h"

namespace {

template <class To, class From>
void assign(To& to, const From& from) {
  if constexpr (std::is_scalar_v<To>) {
    to = static_cast<To>(from);
  } else {
    static_assert(sizeof to == sizeof from);
    std::memcpy(&to, &from, sizeof to);
  }
}

#define COPY(field) assign(to->field, from->field)

template <class To, class From>
void copy_path(To* to, const From* from) {
  COPY(dgid), COPY(sgid), COPY(dlid), COPY(slid), COPY(raw_traffic), COPY(flow_label), COPY(hop_limit),
      COPY(traffic_class);
  COPY(reversible), COPY(numb_path), COPY(pkey), COPY(sl), COPY(mtu_selector), COPY(mtu), COPY(rate_selector),
      COPY(rate);
  COPY(packet_life_time_selector), COPY(packet_life_time), COPY(preference);
}

}  // namespace

UROCE_EXPORT void ibv_copy_path_rec_from_kern(ibv_sa_path_rec* to, ib_user_path_rec* from) { copy_path(to, from); }
UROCE_EXPORT void ibv_copy_path_rec_to_kern(ib_user_path_rec* to, ibv_sa_path_rec* from) { copy_path(to, from); }

UROCE_EXPORT void ibv_copy_ah_attr_from_kern(ibv_ah_attr* to, ib_uverbs_ah_attr* from) {
  COPY(grh.dgid), COPY(grh.flow_label), COPY(grh.sgid_index), COPY(grh.hop_limit), COPY(grh.traffic_class);
  COPY(dlid), COPY(sl), COPY(src_path_bits), COPY(static_rate), COPY(is_global), COPY(port_num);
}

UROCE_EXPORT void ibv_copy_qp_attr_from_kern(ibv_qp_attr* to, ib_uverbs_qp_attr* from) {
  COPY(cur_qp_state), COPY(path_mtu), COPY(path_mig_state), COPY(qkey), COPY(rq_psn), COPY(sq_psn), COPY(dest_qp_num);
  COPY(qp_access_flags), COPY(pkey_index), COPY(alt_pkey_index), COPY(en_sqd_async_notify), COPY(sq_draining),
      COPY(max_rd_atomic);
  COPY(max_dest_rd_atomic), COPY(min_rnr_timer), COPY(port_num), COPY(timeout), COPY(retry_cnt), COPY(rnr_retry),
      COPY(alt_port_num);
  COPY(alt_timeout);
  to->cap = {from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge, from->max_inline_data};
  ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
  ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
}
