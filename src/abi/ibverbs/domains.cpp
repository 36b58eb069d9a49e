// Domains and address handles.
#include "verbs/domains.h"

#include "abi/ibverbs/boundary.h"
#include "verbs/ah.h"

using namespace uroce;
using namespace uroce::abi;
using verbs::Ah;
using verbs::Context;
using verbs::Pd;

void uroce::abi::add_domain_operations(verbs_context& table) {
  table.alloc_td = [](ibv_context* context, ibv_td_init_attr* attr) {
    return create<verbs::ThreadDomain>("ibv_alloc_td", context, *attr);
  };
  table.dealloc_td = [](ibv_td* td) { return destroy<verbs::ThreadDomain>("ibv_dealloc_td", td); };
  table.alloc_parent_domain = [](ibv_context* context, ibv_parent_domain_init_attr* attr) {
    return create<Pd>("ibv_alloc_parent_domain", context, *attr);
  };
  table.open_xrcd = [](ibv_context* context, ibv_xrcd_init_attr* attr) {
    return create<verbs::Xrcd>("ibv_open_xrcd", context, *attr);
  };
  table.close_xrcd = [](ibv_xrcd* xrcd) { return destroy<verbs::Xrcd>("ibv_close_xrcd", xrcd); };
}

UROCE_EXPORT ibv_pd* ibv_alloc_pd(ibv_context* context) { return create<Pd>(__func__, context); }
UROCE_EXPORT int ibv_dealloc_pd(ibv_pd* pd) { return destroy<Pd>(__func__, pd); }

UROCE_EXPORT ibv_pd* ibv_import_pd(ibv_context* context, uint32_t pd_handle) {
  return pointer_or_null(__func__, [&] {
    Context& importer = Context::find(context);
    importer.objects().find_by_handle<Pd>(pd_handle, importer);
    return importer.objects().create<verbs::Alias<ibv_pd>>(importer, pd_handle, ibv_pd{context, pd_handle});
  });
}

UROCE_EXPORT void ibv_unimport_pd(ibv_pd* pd) { unimport(__func__, pd); }

UROCE_EXPORT ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) { return create_on_pd<Ah>(__func__, pd, *attr); }
UROCE_EXPORT int ibv_destroy_ah(ibv_ah* ah) { return destroy<Ah>(__func__, ah); }

UROCE_EXPORT int ibv_init_ah_from_wc(ibv_context* context, uint8_t port_num, ibv_wc* wc, ibv_grh* grh,
                                     ibv_ah_attr* ah_attr) {
  note_result(ah_attr);
  return zero_or_minus_one(__func__,
                           [&] { *ah_attr = Context::find(context).device().reply_address(port_num, *wc, grh); });
}

UROCE_EXPORT ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, uint8_t port_num) {
  return pointer_or_null(__func__, [&] {
    Context& context = context_of(pd);
    return context.objects().create<Ah>(context, pd, context.device().reply_address(port_num, *wc, grh));
  });
}
