// Completion queues and channels.
#include "abi/ibverbs/boundary.h"
#include "abi/ibverbs/watched.h"
#include "verbs/cq.h"

using namespace uroce;
using namespace uroce::abi;
using verbs::Cq;

namespace {

// A CQ of a failed device can still be polled and armed: its flushes have to come out.
int objection_to_cq(const char* call, ibv_cq* cq) {
  if (const int error = fault::hooks_enabled() ? objection_to(call, cq, nullptr) : 0) return error;
  return Cq::of(cq).inherited() ? failed(call, inherited()) : 0;
}

int poll_cq(ibv_cq* pointer, int count, ibv_wc* completions) noexcept {
  Cq& cq = Cq::of(pointer);
  const std::span room{completions, static_cast<size_t>(std::max(count, 0))};
  if (!fault::hooks_enabled() && !cq.inherited()) [[likely]]
    return cq.poll(room);
  if (const int error = objection_to_cq("ibv_poll_cq", pointer); error != 0) return -std::abs(error);
  const int found = cq.poll(room);
  note_completions(cq, room.first(found));
  return found;
}

int request_notification(ibv_cq* cq, int solicited_only) noexcept {
  int error = objection_to_cq("ibv_req_notify_cq", cq);
  if (error == 0) error = error_number("ibv_req_notify_cq", Cq::of(cq).check_arming(solicited_only != 0));
  if (error == 0) Cq::of(cq).arm(solicited_only != 0, __builtin_return_address(0));
  return error;
}

Cq::Cursor& cursor(ibv_cq_ex* cq) { return static_cast<Cq*>(cq)->cursor(); }

int next_poll(ibv_cq_ex* cq) noexcept {
  Cq::Cursor& found = cursor(cq);
  const size_t count = static_cast<Cq*>(cq)->poll({&found.wc, 1}, &found.timestamp);
  if (fault::hooks_enabled()) [[unlikely]]
    note_completions(*static_cast<Cq*>(cq), {&found.wc, count});
  if (count == 0) return ENOENT;  // An answer.
  cq->wr_id = found.wc.wr_id;
  cq->status = found.wc.status;
  return 0;
}

// The program holds the cursor's lock until ibv_end_poll, which the analysis cannot follow.
UROCE_LOCK_RULE(no_thread_safety_analysis) void end_poll(ibv_cq_ex* cq) noexcept { cursor(cq).lock.unlock(); }

UROCE_LOCK_RULE(no_thread_safety_analysis) int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attr) noexcept {
  if (const int error = objection_to_cq("ibv_start_poll", ibv_cq_ex_to_cq(cq)); error != 0) return error;
  if (attr != nullptr && attr->comp_mask != 0)
    return failed("ibv_start_poll", reject(rule::kUnknownFlag, "comp_mask is {:#x}", attr->comp_mask));
  cursor(cq).lock.lock();
  const int result = next_poll(cq);
  if (result != 0) cursor(cq).lock.unlock();
  return result;
}

constexpr ibv_cq_ex kPolling = [] {
  ibv_cq_ex table{};
  table.start_poll = start_poll;
  table.next_poll = next_poll;
  table.end_poll = end_poll;
  table.read_opcode = [](ibv_cq_ex* cq) { return cursor(cq).wc.opcode; };
  table.read_vendor_err = [](ibv_cq_ex* cq) { return cursor(cq).wc.vendor_err; };
  table.read_byte_len = [](ibv_cq_ex* cq) { return cursor(cq).wc.byte_len; };
  table.read_imm_data = [](ibv_cq_ex* cq) { return cursor(cq).wc.imm_data; };
  table.read_qp_num = [](ibv_cq_ex* cq) { return cursor(cq).wc.qp_num; };
  table.read_src_qp = [](ibv_cq_ex* cq) { return cursor(cq).wc.src_qp; };
  table.read_wc_flags = [](ibv_cq_ex* cq) { return cursor(cq).wc.wc_flags; };
  table.read_slid = [](ibv_cq_ex* cq) -> uint32_t { return cursor(cq).wc.slid; };
  table.read_sl = [](ibv_cq_ex* cq) { return cursor(cq).wc.sl; };
  table.read_dlid_path_bits = [](ibv_cq_ex* cq) { return cursor(cq).wc.dlid_path_bits; };
  table.read_completion_ts = [](ibv_cq_ex* cq) {
    return static_cast<Cq*>(cq)->owner().device().ticks_at(cursor(cq).timestamp);
  };
  table.read_completion_wallclock_ns = [](ibv_cq_ex* cq) { return cursor(cq).timestamp; };
  return table;
}();

}  // namespace

void uroce::abi::add_cq_operations(verbs_context& table) {
  table.context.ops.poll_cq = poll_cq;
  table.context.ops.req_notify_cq = request_notification;
  table.create_cq_ex = [](ibv_context* context, ibv_cq_init_attr_ex* attr) {
    return reinterpret_cast<ibv_cq_ex*>(pointer_or_null("ibv_create_cq_ex", [&] {
      verbs::Context& open = verbs::Context::find(context);
      verbs::check_offered(open.profile(), OptionalVerb::kCreateCqEx);
      return open.objects().create<Cq>(open, *attr, kPolling);
    }));
  };
  table.modify_cq = [](ibv_cq* cq, ibv_modify_cq_attr* attr) {
    return zero_or_errno("ibv_modify_cq", [&] { find<Cq>(cq).moderate(*attr); });
  };
}

UROCE_EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return create<verbs::CompChannel>(__func__, context);
}
UROCE_EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  return destroy<verbs::CompChannel>(__func__, channel);
}

UROCE_EXPORT ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                                   int comp_vector) {
  const ibv_cq_init_attr_ex attr{
      static_cast<uint32_t>(cqe), cq_context, channel, static_cast<uint32_t>(comp_vector), 0, 0, 0, nullptr};
  return create<Cq>(__func__, context, attr, kPolling);
}

UROCE_EXPORT int ibv_resize_cq(ibv_cq* cq, int cqe) {
  return zero_or_errno(__func__, [&] { find<Cq>(cq).resize(cqe); });
}

UROCE_EXPORT int ibv_destroy_cq(ibv_cq* cq) { return destroy_queue<Cq>(__func__, cq); }
