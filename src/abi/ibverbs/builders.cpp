#include "abi/ibverbs/builders.h"

#include "abi/ibverbs/boundary.h"
#include "abi/ibverbs/watched.h"
#include "verbs/qp.h"

namespace uroce::abi {
namespace {

using verbs::Qp;

constexpr uint8_t kFlushGlobal = 1;
constexpr uint8_t kFlushPersistent = 2;
constexpr uint8_t kFlushWholeRegion = 1;

verbs::Batch& batch(ibv_qp_ex* qp) { return *static_cast<Qp*>(qp)->batch(); }
ibv_send_wr& add(ibv_qp_ex* qp, uint8_t opcode) { return batch(qp).add(*qp, opcode); }

ibv_send_wr& add_rdma(ibv_qp_ex* qp, uint8_t opcode, uint32_t rkey, uint64_t address) {
  ibv_send_wr& wr = add(qp, opcode);
  static_cast<Qp*>(qp)->qp_context().type == engine::kSrd ? verbs::set_srd_remote(wr, rkey, address)
                                                          : void(wr.wr.rdma = {address, rkey});
  return wr;
}

int complete(ibv_qp_ex* pointer) {
  Qp& qp = *static_cast<Qp*>(pointer);
  int error = qp.inherited() ? failed("ibv_wr_complete", inherited()) : 0;
  if (error == 0 && fault::hooks_enabled()) error = objection_to("ibv_wr_complete", pointer, qp.qp_base.context);
  if (error == 0)
    return error_number("ibv_wr_complete", qp.batch()->complete(qp.sender(), __builtin_return_address(0)));
  qp.batch()->abort();
  return error;
}

// The length and the type travel where an atomic has its operands. A length of 0 means the whole region.
void flush(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level) {
  add(qp, kWrFlush).wr.atomic = {address, level == kFlushWholeRegion ? 0 : length, type, rkey};
  if (type == 0 || type > (kFlushGlobal | kFlushPersistent))
    batch(qp).spoil(reject(rule::kUnsupported, "the placement type is {}", type));
  if (level > kFlushWholeRegion || length > UINT32_MAX)
    batch(qp).spoil(reject(rule::kBadArgument, "the level is {} and the length {}", level, length));
}

}  // namespace

constexpr ExtendedQp kBuilders = [] {
  ExtendedQp table{};
  table.wr_start = [](ibv_qp_ex* qp) { batch(qp).start(); };
  table.wr_complete = complete;
  table.wr_abort = [](ibv_qp_ex* qp) { batch(qp).abort(); };

  table.wr_send = [](ibv_qp_ex* qp) { add(qp, IBV_WR_SEND); };
  table.wr_send_imm = [](ibv_qp_ex* qp, __be32 immediate) { add(qp, IBV_WR_SEND_WITH_IMM).imm_data = immediate; };
  table.wr_send_inv = [](ibv_qp_ex* qp, uint32_t rkey) { add(qp, IBV_WR_SEND_WITH_INV).invalidate_rkey = rkey; };
  table.wr_send_tso = [](ibv_qp_ex* qp, void*, uint16_t, uint16_t) { add(qp, IBV_WR_TSO); };
  table.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    add_rdma(qp, IBV_WR_RDMA_READ, rkey, address);
  };
  table.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    add_rdma(qp, IBV_WR_RDMA_WRITE, rkey, address);
  };
  table.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 immediate) {
    add_rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address).imm_data = immediate;
  };
  table.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap) {
    add(qp, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {address, compare, swap, rkey};
  };
  table.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t amount) {
    add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {address, amount, 0, rkey};
  };
  table.wr_atomic_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, const void* bytes) {
    uint64_t value = 0;
    std::memcpy(&value, bytes, sizeof value);
    add(qp, kWrAtomicWrite).wr.atomic = {address, value, 0, rkey};
  };
  table.wr_flush = flush;
  table.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* mw, uint32_t rkey, const ibv_mw_bind_info* info) {
    add(qp, IBV_WR_BIND_MW).bind_mw = {mw, rkey, *info};
  };
  table.wr_local_inv = [](ibv_qp_ex* qp, uint32_t rkey) { add(qp, IBV_WR_LOCAL_INV).invalidate_rkey = rkey; };

  table.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* ah, uint32_t qpn, uint32_t qkey) {
    batch(qp).last().wr.ud = {ah, qpn, qkey};
  };
  table.wr_set_xrc_srqn = [](ibv_qp_ex* qp, uint32_t number) { batch(qp).last().qp_type.xrc.remote_srqn = number; };
  table.wr_set_sge = [](ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
    batch(qp).set_sges(std::array{ibv_sge{address, length, lkey}});
  };
  table.wr_set_sge_list = [](ibv_qp_ex* qp, size_t count, const ibv_sge* sges) { batch(qp).set_sges({sges, count}); };
  table.wr_set_inline_data = [](ibv_qp_ex* qp, void* data, size_t length) {
    batch(qp).set_inline(std::array{ibv_data_buf{data, length}});
  };
  table.wr_set_inline_data_list = [](ibv_qp_ex* qp, size_t count, const ibv_data_buf* buffers) {
    batch(qp).set_inline({buffers, count});
  };
  return table;
}();

}  // namespace uroce::abi
