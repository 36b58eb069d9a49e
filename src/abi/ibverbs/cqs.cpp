// Completion queues and channels.
#include "abi/ibverbs/boundary.h"
#include "abi/ibverbs/watched.h"
#include "verbs/cq.h"
#include "verbs/efa.h"

using namespace uroce;
using namespace uroce::abi;
using verbs::Cq;

namespace {

// A CQ of a failed device can still be polled and armed: its flushes have to come out.
int objection_to_cq(const char* call, ibv_cq* cq) {
  if (const int error = fault::hooks_enabled() ? objection_to(call, cq, nullptr) : 0) return error;
  return Cq::of(cq).inherited() ? failed(call, inherited()) : 0;
}

int poll_watched(Cq& cq, std::span<ibv_wc> room, engine::CqeDetail* detail = nullptr) {
  if (cq.ring()) [[unlikely]]
    return cq.ring()->poll(room, detail);
  const int found = cq.poll(room, detail);
  if (fault::hooks_enabled()) [[unlikely]]
    note_completions(cq, room.first(found));
  return found;
}

template <bool kIsEfa>
int poll_cq(ibv_cq* pointer, int count, ibv_wc* completions) noexcept {
  Cq& cq = Cq::of(pointer);
  const std::span room{completions, static_cast<size_t>(std::max(count, 0))};
  const bool is_plain = !fault::hooks_enabled() && !cq.inherited() && !cq.ring();
  if (const int error = is_plain ? 0 : objection_to_cq("ibv_poll_cq", pointer); error != 0) return -std::abs(error);
  const int found = is_plain ? cq.poll(room) : poll_watched(cq, room);
  if (kIsEfa) std::ranges::for_each(room.first(found), verbs::report_as_efa);
  return found;
}

int request_notification(ibv_cq* pointer, int solicited_only) noexcept {
  int error = objection_to_cq("ibv_req_notify_cq", pointer);
  if (error != 0) return error;
  Cq& cq = Cq::of(pointer);
  error = error_number("ibv_req_notify_cq", cq.check_arming(solicited_only != 0));
  if (error == 0)
    cq.ring() ? cq.ring()->arm(solicited_only != 0) : cq.arm(solicited_only != 0, __builtin_return_address(0));
  return error;
}

Cq::Cursor& cursor(ibv_cq_ex* cq) { return static_cast<Cq*>(cq)->cursor(); }

template <bool kIsEfa>
int next_poll(ibv_cq_ex* pointer) noexcept {
  Cq& cq = *static_cast<Cq*>(pointer);
  Cq::Cursor& found = cq.cursor();
  if (poll_watched(cq, {kIsEfa ? &found.of_engine : &found.wc, 1}, &found.detail) == 0) return ENOENT;  // An answer.
  if (kIsEfa) verbs::report_as_efa(found.wc = found.of_engine);
  cq.wr_id = found.wc.wr_id;
  cq.status = found.wc.status;
  return 0;
}

// The program holds the cursor's lock until ibv_end_poll, which the analysis cannot follow.
UROCE_LOCK_RULE(no_thread_safety_analysis) void end_poll(ibv_cq_ex* cq) noexcept { cursor(cq).lock.unlock(); }

template <bool kIsEfa>
UROCE_LOCK_RULE(no_thread_safety_analysis)
int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attr) noexcept {
  if (const int error = objection_to_cq("ibv_start_poll", ibv_cq_ex_to_cq(cq)); error != 0) return error;
  if (attr != nullptr && attr->comp_mask != 0)
    return failed("ibv_start_poll", reject(rule::kUnknownFlag, "comp_mask is {:#x}", attr->comp_mask));
  cursor(cq).lock.lock();
  const int result = next_poll<kIsEfa>(cq);
  if (result != 0) cursor(cq).lock.unlock();
  return result;
}

template <bool kIsEfa>
constexpr ibv_cq_ex kPolling = [] {
  ibv_cq_ex table{};
  table.start_poll = start_poll<kIsEfa>;
  table.next_poll = next_poll<kIsEfa>;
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
    return static_cast<Cq*>(cq)->owner().device().ticks_at(cursor(cq).detail.timestamp);
  };
  table.read_completion_wallclock_ns = [](ibv_cq_ex* cq) { return cursor(cq).detail.timestamp; };
  return table;
}();

}  // namespace

Cq& uroce::abi::create_cq(verbs::Context& context, const ibv_cq_init_attr_ex& attr,
                          std::optional<uint16_t> entry_bytes) {
  return Cq::of(context.objects().create<Cq>(
      context, attr, context.device().is_efa() ? kPolling<true> : kPolling<false>, entry_bytes));
}

void uroce::abi::add_cq_operations(verbs_context& table) {
  table.context.ops.poll_cq = verbs::devices().front().is_efa() ? poll_cq<true> : poll_cq<false>;
  table.context.ops.req_notify_cq = request_notification;
  table.create_cq_ex = [](ibv_context* context, ibv_cq_init_attr_ex* attr) {
    return reinterpret_cast<ibv_cq_ex*>(pointer_or_null("ibv_create_cq_ex", [&] {
      verbs::Context& open = verbs::Context::find(context);
      verbs::check_offered(open.profile(), OptionalVerb::kCreateCqEx);
      return create_cq(open, *attr).as_public();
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
  return pointer_or_null(__func__, [&] { return create_cq(verbs::Context::find(context), attr).as_public(); });
}

UROCE_EXPORT int ibv_resize_cq(ibv_cq* cq, int cqe) {
  return zero_or_errno(__func__, [&] { find<Cq>(cq).resize(cqe); });
}

UROCE_EXPORT int ibv_destroy_cq(ibv_cq* cq) { return destroy_queue<Cq>(__func__, cq); }
