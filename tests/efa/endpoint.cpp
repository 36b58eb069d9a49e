#include "efa/endpoint.h"

#include <dlfcn.h>

namespace uroce::test {
namespace {

using namespace abi::efa;

ibv_cq_ex* new_efa_cq(ibv_context* context, const EndpointOptions& options, ibv_comp_channel* channel) {
  ibv_cq_init_attr_ex attr{.cqe = 2 * options.depth, .channel = channel, .wc_flags = IBV_WC_STANDARD_FLAGS};
  efadv::CqInitAttr efa_attr{.wc_flags = efadv::kWithSgid | efadv::kWithIsUnsolicited};
  return MUST(call_efa<ibv_cq_ex*>("efadv_create_cq", "EFA_1.2", context, &attr, &efa_attr, uint32_t{sizeof efa_attr}));
}

ibv_qp* new_efa_qp(ibv_pd* pd, const EndpointOptions& options, ibv_cq* cq) {
  ibv_qp_init_attr_ex attr{nullptr, cq, cq, nullptr, {options.depth, options.depth, 2, 2, 32}, options.type};
  attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  attr.pd = pd;
  attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  if (options.type == IBV_QPT_UD) return MUST(ibv_create_qp_ex(pd->context, &attr));
  attr.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
  efadv::QpInitAttr efa_attr{.flags = options.flags};
  return MUST(
      call_efa<ibv_qp*>("efadv_create_qp_ex", "EFA_1.1", pd->context, &attr, &efa_attr, uint32_t{sizeof efa_attr}));
}

void make_ready(ibv_qp* qp, uint8_t rnr_retry) {
  ibv_qp_attr attr{.qp_state = IBV_QPS_INIT, .qkey = kQkey, .port_num = 1, .rnr_retry = rnr_retry};
  MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  MUST(move_to(qp, IBV_QPS_RTR));
  attr.qp_state = IBV_QPS_RTS;
  MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | (qp->qp_type == IBV_QPT_UD ? 0 : IBV_QP_RNR_RETRY)));
}

void ring(uint32_t* doorbell, uint32_t value) { std::atomic_ref{*doorbell}.store(value, std::memory_order_release); }

template <class T>
void append(Bytes& bytes, const T& value) {
  std::ranges::copy(std::bit_cast<std::array<uint8_t, sizeof value>>(value), std::back_inserter(bytes));
}

bool has_immediate(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}
uint8_t* bytes_at(const ibv_sge& sge) { return std::bit_cast<uint8_t*>(sge.addr); }

}  // namespace

void* efa_symbol(const char* name, const char* version) {
  return dlvsym(must(dlopen("libefa.so.1", RTLD_NOW), "dlopen"), name, version);
}

Endpoint::Endpoint(Side& side, const EndpointOptions& chosen, uint64_t seed)
    : Side(side),
      options(chosen),
      channel(chosen.has_channel ? MUST(ibv_create_comp_channel(context)) : nullptr),
      completions(new_efa_cq(context, options, channel)),
      qp(new_efa_qp(pd, options, ibv_cq_ex_to_cq(completions))),
      local(buffer(options.bytes, kReadWrite)) {
  gid_index = 0;
  if (options.path == Path::kRings) {
    MUST(query_efa("efadv_query_cq", "EFA_1.4", completions, completion_ring));
    MUST(call_efa<int>("efadv_query_qp_wqs", "EFA_1.4", qp, &send_ring, &receive_ring, uint32_t{sizeof send_ring}));
  }
  make_ready(qp, options.rnr_retry);
  local.put(0, pattern(seed, options.bytes));
  peer = swap(address_of(qp));
  if (options.has_ah) ah = new_ah(peer.gid);
  remote = swap(local.remote());
}

uint16_t Endpoint::ah_number() const {
  efadv::AhAttr attr{};
  MUST(query_efa("efadv_query_ah", "EFA_1.1", ah, attr));
  return attr.ahn;
}

Bytes Endpoint::entry_for(const Operation& operation) const {
  const bool is_send = operation.opcode == IBV_WR_SEND || operation.opcode == IBV_WR_SEND_WITH_IMM;
  const auto opcode =
      is_send ? RingOpcode::kSend : (operation.opcode == IBV_WR_RDMA_READ ? RingOpcode::kRead : RingOpcode::kWrite);
  uint32_t length = 0;
  for (const ibv_sge& sge : operation.sges) length += sge.length;
  SendDescriptor meta{.request_id = operation.id,
                      .ctrl1 = static_cast<uint8_t>(SendDescriptor::kIsMeta | static_cast<uint8_t>(opcode)),
                      .ctrl2 = SendDescriptor::kFirst | SendDescriptor::kLast | SendDescriptor::kCompletionWanted,
                      .dest_qpn = static_cast<uint16_t>(operation.qpn.value_or(peer.qpn)),
                      .length = static_cast<uint16_t>(operation.is_inline ? length : operation.sges.size()),
                      .immediate = operation.immediate,
                      .ah = ah_number(),
                      .qkey = kQkey};
  if (has_immediate(operation.opcode)) meta.ctrl1 |= SendDescriptor::kHasImmediate;
  if (operation.is_inline) meta.ctrl1 |= SendDescriptor::kInline;
  if (sent_ / send_ring.num_entries % 2 != 0) meta.ctrl2 |= SendDescriptor::kPhase;
  Bytes entry;
  append(entry, meta);
  if (!is_send) append(entry, BufferDescriptor{length, operation.remote.rkey, operation.remote.address});
  for (const ibv_sge& sge : operation.sges) {
    if (operation.is_inline) {
      entry.insert(entry.end(), bytes_at(sge), bytes_at(sge) + sge.length);
    } else {
      append(entry, BufferDescriptor{sge.length, sge.lkey & 0xff'ffff, sge.addr});
    }
  }
  entry.resize(send_ring.entry_size);
  return entry;
}

void Endpoint::write_entry(const Bytes& entry) {
  std::ranges::copy(entry, send_ring.buffer + size_t{sent_ % send_ring.num_entries} * send_ring.entry_size);
  ring(send_ring.doorbell, static_cast<uint16_t>(++sent_));
}

int Endpoint::try_post(const Operation& operation) {
  if (options.path == Path::kRings) return write_entry(entry_for(operation)), 0;
  ibv_qp_ex* builder = ibv_qp_to_qp_ex(qp);
  const auto [address, rkey] = operation.remote;
  ibv_wr_start(builder);
  builder->wr_id = operation.id;
  builder->wr_flags = IBV_SEND_SIGNALED;
  switch (operation.opcode) {
    case IBV_WR_SEND: ibv_wr_send(builder); break;
    case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(builder, htobe32(operation.immediate)); break;
    case IBV_WR_RDMA_READ: ibv_wr_rdma_read(builder, rkey, address); break;
    case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(builder, rkey, address); break;
    default: ibv_wr_rdma_write_imm(builder, rkey, address, htobe32(operation.immediate));
  }
  ibv_wr_set_ud_addr(builder, ah, operation.qpn.value_or(peer.qpn), kQkey);
  operation.is_inline ? ibv_wr_set_inline_data(builder, bytes_at(operation.sges.at(0)), operation.sges.at(0).length)
                      : ibv_wr_set_sge_list(builder, operation.sges.size(), operation.sges.data());
  return ibv_wr_complete(builder);
}

void Endpoint::post_receive(std::vector<ibv_sge> sges, uint16_t id) {
  if (options.path == Path::kCalls) return test::receive(qp, std::move(sges), id);
  for (const ibv_sge& sge : sges) {
    const uint32_t ends =
        (&sge == &sges.front() ? ReceiveDescriptor::kFirst : 0) | (&sge == &sges.back() ? ReceiveDescriptor::kLast : 0);
    reinterpret_cast<ReceiveDescriptor*>(receive_ring.buffer)[descriptors_++ % receive_ring.num_entries] = {
        sge.addr, id, static_cast<uint16_t>(sge.length), (sge.lkey & 0xff'ffff) | ends};
  }
  ring(receive_ring.doorbell, static_cast<uint16_t>(descriptors_));
}

std::optional<Completion> Endpoint::poll_by_call() {
  ibv_poll_cq_attr attr{};
  if (ibv_start_poll(completions, &attr) != 0) return std::nullopt;
  auto* calls = call_efa<efadv::CqCalls*>("efadv_cq_from_ibv_cq_ex", "EFA_1.2", completions);
  Completion found{.id = completions->wr_id,
                   .vendor_err = ibv_wc_read_vendor_err(completions),
                   .opcode = ibv_wc_read_opcode(completions),
                   .length = ibv_wc_read_byte_len(completions),
                   .source_qpn = ibv_wc_read_src_qp(completions),
                   .ah = static_cast<uint16_t>(ibv_wc_read_slid(completions)),
                   .is_unsolicited = calls->wc_is_unsolicited(calls),
                   .status = completions->status};
  if ((ibv_wc_read_wc_flags(completions) & IBV_WC_WITH_IMM) != 0)
    found.immediate = be32toh(ibv_wc_read_imm_data(completions));
  if (ibv_gid gid{}; found.opcode == IBV_WC_RECV && calls->wc_read_sgid(calls, &gid) == 0)
    found.source_gid = Bytes{gid.raw, gid.raw + sizeof gid};
  ibv_end_poll(completions);
  return found;
}

std::optional<Completion> Endpoint::poll_ring() {
  auto& entry = reinterpret_cast<CompletionDescriptor*>(completion_ring.buffer)[polled_ % completion_ring.num_entries];
  const uint8_t flags = std::atomic_ref{entry.flags}.load(std::memory_order_acquire);
  if ((flags & CompletionDescriptor::kPhase) == polled_ / completion_ring.num_entries % 2) return std::nullopt;
  const bool is_write = static_cast<RingOpcode>(flags >> CompletionDescriptor::kOpcodeShift & 7) == RingOpcode::kWrite;
  Completion found{.id = entry.request_id,
                   .vendor_err = entry.status,
                   .opcode = is_write ? IBV_WC_RDMA_WRITE : IBV_WC_SEND,
                   .length = entry.length,
                   .source_qpn = entry.source_qpn,
                   .ah = entry.ah,
                   .is_unsolicited = (flags & CompletionDescriptor::kUnsolicited) != 0};
  if ((flags & CompletionDescriptor::kOfReceive) != 0)
    found.opcode = is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
  if (is_write) found.length |= (entry.source_gid[0] | entry.source_gid[1] << 8) << 16;
  if ((flags & CompletionDescriptor::kHasImmediate) != 0) found.immediate = entry.immediate;
  if (found.opcode == IBV_WC_RECV && entry.ah == 0xffff)
    found.source_gid = Bytes{entry.source_gid.begin(), entry.source_gid.end()};
  ring(completion_ring.doorbell, static_cast<uint16_t>(++polled_));
  return found;
}

std::optional<Completion> Endpoint::poll() { return options.path == Path::kCalls ? poll_by_call() : poll_ring(); }

Completion Endpoint::next() {
  for (const auto end = std::chrono::steady_clock::now() + kPatience; std::chrono::steady_clock::now() < end;
       sched_yield()) {
    if (const auto found = poll()) return *found;
  }
  throw std::runtime_error("no completion came");
}

Completion Endpoint::expect_next(uint32_t vendor_err) {
  Completion found = next();
  EXPECT_EQ(found.vendor_err, vendor_err);
  return found;
}

void Endpoint::arm() {
  if (options.path == Path::kCalls) return MUST(ibv_req_notify_cq(ibv_cq_ex_to_cq(completions), 0));
  ring(completion_ring.doorbell, kCqDoorbellArms | static_cast<uint16_t>(polled_));
}

void run_endpoints(const EndpointOptions& initiator_options, const EndpointOptions& target_options,
                   const EndpointBody& initiator, const EndpointBody& target) {
  const auto with_endpoint = [](const EndpointOptions& options, uint64_t seed, const EndpointBody& body) {
    return [&options, seed, &body](Side& side) {
      Endpoint endpoint{side, options, seed};
      body(endpoint);
    };
  };
  run_sides({with_endpoint(initiator_options, 1, initiator), with_endpoint(target_options, 2, target)});
}

}  // namespace uroce::test
