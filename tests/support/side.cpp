#include "support/side.h"

#include <sys/mman.h>

#include <random>
#include <thread>

namespace uroce::test {
namespace {

ibv_context* open_device() {
  const char* wanted = std::getenv("TEST_DEVICE");
  for (ibv_device** device = MUST(ibv_get_device_list(nullptr)); *device != nullptr; ++device) {
    if (wanted == nullptr || std::string_view{wanted} == (*device)->name) return MUST(ibv_open_device(*device));
  }
  throw std::runtime_error("there is no RDMA device; start the tests with `uroce run`");
}

ibv_recv_wr receive_request(std::vector<ibv_sge>& sges, uint64_t wr_id) {
  return {wr_id, nullptr, sges.data(), static_cast<int>(sges.size())};
}

}  // namespace

bool is_on_wire() {
  const char* transport = std::getenv("UROCE_TRANSPORT");
  return is_on_two_hosts() || is_between_users() || std::getenv("UROCE_PCAP") != nullptr ||
         (transport != nullptr && std::string_view{transport} == "wire");
}

Bytes pattern(uint64_t seed, size_t size) {
  std::mt19937_64 random{seed};
  std::vector<uint64_t> words(size / 8 + 1);
  std::ranges::generate(words, std::ref(random));
  const auto* bytes = reinterpret_cast<const uint8_t*>(words.data());
  return {bytes, bytes + size};
}

std::span<uint8_t> map_pages(size_t size, int sharing) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  must(pages == MAP_FAILED ? -1 : 0, "mmap");
  return {static_cast<uint8_t*>(pages), size};
}

testing::AssertionResult holds(std::span<const uint8_t> actual, const Bytes& expected) {
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  if (got == actual.end() && wanted == expected.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "of " << actual.size() << " bytes, the first wrong one is at "
                                     << got - actual.begin();
}

Side::Side(const Lines& lines) : Lines(lines), context(open_device()), pd(MUST(ibv_alloc_pd(context))), cq(new_cq()) {
  MUST(ibv_query_device(context, &limits));
  if (const char* index = std::getenv("TEST_GID")) gid_index = std::stoi(index);
}

bool Side::is_uroce() const { return std::string_view{context->device->name}.starts_with("uroce"); }

void Side::require(bool available, const char* feature) const {
  if (available) return;
  if (is_uroce()) throw std::runtime_error(std::string{"uroce must have "} + feature);
  skip(std::string{"the device lacks "} + feature);
}

void Side::expect_explained(const std::string& rule, const std::string& words) const {
  if (!is_uroce()) return;
  EXPECT_TRUE(eventually([&] { return explanations().find("[" + rule + "]") != std::string::npos; }))
      << "nothing was said of " << rule;
  EXPECT_THAT(explanations(), testing::HasSubstr(words));
}

void Side::expect_refusal_explained(const std::string& rule) const {
  expect_explained(is_on_wire() ? "remote-error" : rule);
}

Buffer Side::buffer(size_t size, unsigned access, ibv_pd* domain) const {
  const auto bytes = map_pages(size + 2 * kPage).subspan(kPage - 512, size);
  return {bytes, MUST(ibv_reg_mr(domain != nullptr ? domain : pd, bytes.data(), size, access))};
}

Buffer Side::registered(std::span<uint8_t> bytes, unsigned access) const {
  return {bytes, MUST(ibv_reg_mr(pd, bytes.data(), bytes.size(), access))};
}

ibv_cq* Side::new_cq(int entries, ibv_comp_channel* channel) const {
  return MUST(ibv_create_cq(context, entries, nullptr, channel, 0));
}

ibv_srq* Side::new_srq(uint32_t max_wr, ibv_pd* domain) const {
  ibv_srq_init_attr attr{nullptr, {max_wr, 2, 0}};
  return MUST(ibv_create_srq(domain != nullptr ? domain : pd, &attr));
}

ibv_qp* Side::new_qp(const QpOptions& options) const {
  ibv_cq* completions = options.cq != nullptr ? options.cq : cq;
  ibv_qp_init_attr_ex attr{
      nullptr, completions, completions, options.srq, options.cap, options.type, options.signal_all ? 1 : 0};
  attr.comp_mask = IBV_QP_INIT_ATTR_PD | (options.send_ops != 0 ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
  attr.cap.max_recv_sge = std::min<uint32_t>(attr.cap.max_recv_sge, limits.max_sge);
  attr.pd = options.pd != nullptr ? options.pd : pd;
  attr.send_ops_flags = options.send_ops;
  ibv_qp* qp = ibv_create_qp_ex(context, &attr);
  require(refusal(qp) != EOPNOTSUPP, "this kind of QP");
  return must(qp, "ibv_create_qp_ex");
}

QpAddress Side::address_of(const ibv_qp* qp, const QpOptions& options) const {
  QpAddress address{{}, qp->qp_num, options.psn};
  MUST(ibv_query_gid(context, port, gid_index, &address.gid));
  return address;
}

ibv_ah_attr Side::path_to(const ibv_gid& gid) const {
  // On iWARP, the LID that rdma_init_qp_attr would give.
  const uint16_t lid = context->device->transport_type == IBV_TRANSPORT_IWARP ? 0xffff : 0;
  return {{gid, 0, gid_index, hop_limit, 0}, lid, 0, 0, 0, 1, port};
}

ibv_ah* Side::new_ah(const ibv_gid& gid) const {
  ibv_ah_attr path = path_to(gid);
  return MUST(ibv_create_ah(pd, &path));
}

void Side::to_init(ibv_qp* qp, const QpOptions& options) const {
  ibv_qp_attr attr{.qp_state = IBV_QPS_INIT,
                   .qkey = kQkey,
                   .qp_access_flags = options.rights,
                   .pkey_index = options.pkey_index,
                   .port_num = port};
  MUST(ibv_modify_qp(qp, &attr,
                     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                         (qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
}

void Side::to_rtr(ibv_qp* qp, const QpAddress& peer, const QpOptions& options) const {
  ibv_qp_attr attr{.qp_state = IBV_QPS_RTR,
                   .path_mtu = options.mtu,
                   .rq_psn = peer.psn,
                   .dest_qp_num = peer.qpn,
                   .ah_attr = path_to(peer.gid),
                   .max_dest_rd_atomic = options.responder_depth,
                   .min_rnr_timer = options.rnr_timer};
  int mask = IBV_QP_STATE;
  if (qp->qp_type != IBV_QPT_UD) mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  if (qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_RECV)
    mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  MUST(ibv_modify_qp(qp, &attr, mask));
}

void to_rts(ibv_qp* qp, const QpOptions& options) {
  ibv_qp_attr attr{.qp_state = IBV_QPS_RTS,
                   .sq_psn = options.psn,
                   .max_rd_atomic = options.read_depth,
                   .timeout = options.timeout,
                   .retry_cnt = options.retries,
                   .rnr_retry = options.rnr_retries};
  int mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
  if (qp->qp_type != IBV_QPT_UD && qp->qp_type != IBV_QPT_UC) mask |= IBV_QP_TIMEOUT;
  if (qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_SEND)
    mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  MUST(ibv_modify_qp(qp, &attr, mask));
}

void Side::connect(ibv_qp* qp, const QpAddress& peer, const QpOptions& options) const {
  to_init(qp, options);
  to_rtr(qp, peer, options);
  to_rts(qp, options);
}

ibv_qp* Side::connected_qp(const QpOptions& options, size_t line) const {
  ibv_qp* qp = new_qp(options);
  connect(qp, swap(address_of(qp, options), line), options);
  meet(line);
  return qp;
}

ibv_wc next_completion(ibv_cq* cq) {
  ibv_wc wc{};
  if (!eventually([&] { return ibv_poll_cq(cq, 1, &wc) == 1; })) throw std::runtime_error("no completion came");
  return wc;
}

ibv_wc Side::completion(ibv_cq* from) const { return next_completion(from != nullptr ? from : cq); }

ibv_wc Side::expect_completion(ibv_wc_status status, std::optional<uint64_t> wr_id) const {
  const ibv_wc wc = completion();
  EXPECT_STREQ(ibv_wc_status_str(wc.status), ibv_wc_status_str(status));
  EXPECT_EQ(wc.wr_id, wr_id.value_or(wc.wr_id));
  return wc;
}

void Side::expect_no_completion(ibv_cq* from) const {
  std::this_thread::sleep_for(kQuietTime);
  ibv_wc wc{};
  EXPECT_EQ(ibv_poll_cq(from != nullptr ? from : cq, 1, &wc), 0)
      << "request " << wc.wr_id << ": " << ibv_wc_status_str(wc.status);
}

ibv_async_event Side::expect_event(ibv_event_type type) const {
  if (!is_readable(context->async_fd, kPatience))
    throw std::runtime_error(std::string{"no event came: "} + ibv_event_type_str(type));
  ibv_async_event event{};
  MUST(ibv_get_async_event(context, &event));
  ibv_ack_async_event(&event);
  EXPECT_STREQ(ibv_event_type_str(event.event_type), ibv_event_type_str(type));
  return event;
}

void Side::expect_no_event() const { EXPECT_FALSE(is_readable(context->async_fd, kQuietTime)); }

int move_to(ibv_qp* qp, ibv_qp_state state) {
  ibv_qp_attr attr{.qp_state = state};
  return ibv_modify_qp(qp, &attr, IBV_QP_STATE);
}

ibv_qp_attr attributes_of(ibv_qp* qp) {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  MUST(ibv_query_qp(qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
  return attr;
}

Request::Request(ibv_wr_opcode opcode, std::vector<ibv_sge> sges, Remote remote) : sges_(std::move(sges)) {
  wr_.opcode = opcode;
  wr_.send_flags = IBV_SEND_SIGNALED;
  if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr_.wr.atomic = {remote.address, 0, 0, remote.rkey};
  } else {
    wr_.wr.rdma = {remote.address, remote.rkey};
  }
}

Request& Request::id(uint64_t wr_id) { return wr_.wr_id = wr_id, *this; }
Request& Request::flags(unsigned send_flags) { return wr_.send_flags = send_flags, *this; }
Request& Request::immediate(uint32_t value) { return wr_.imm_data = value, *this; }
Request& Request::operands(uint64_t compare_or_add, uint64_t swap) {
  return wr_.wr.atomic.compare_add = compare_or_add, wr_.wr.atomic.swap = swap, *this;
}
Request& Request::to(ibv_ah* ah, uint32_t qpn, uint32_t qkey) { return wr_.wr.ud = {ah, qpn, qkey}, *this; }
Request& Request::via_srq(uint32_t number) { return wr_.qp_type.xrc.remote_srqn = number, *this; }
Request& Request::bind(ibv_mw* window, uint32_t rkey, const ibv_mw_bind_info& info) {
  return wr_.bind_mw = {window, rkey, info}, *this;
}

ibv_send_wr& Request::wr() {
  wr_.sg_list = sges_.data();
  wr_.num_sge = static_cast<int>(sges_.size());
  return wr_;
}

int Request::try_post(ibv_qp* qp) { return post_chain(qp, {*this}).first; }

std::pair<int, size_t> post_chain(ibv_qp* qp, std::vector<Request> requests) {
  for (size_t i = 0; i + 1 < requests.size(); ++i) requests[i].wr().next = &requests[i + 1].wr();
  ibv_send_wr* bad = nullptr;
  const int error = ibv_post_send(qp, &requests.front().wr(), &bad);
  return {error,
          std::ranges::find_if(requests, [&](Request& request) { return &request.wr() == bad; }) - requests.begin()};
}

int try_receive(ibv_qp* qp, std::vector<ibv_sge> sges, uint64_t wr_id) {
  ibv_recv_wr wr = receive_request(sges, wr_id);
  ibv_recv_wr* bad = nullptr;
  return ibv_post_recv(qp, &wr, &bad);
}

int try_receive(ibv_srq* srq, std::vector<ibv_sge> sges, uint64_t wr_id) {
  ibv_recv_wr wr = receive_request(sges, wr_id);
  ibv_recv_wr* bad = nullptr;
  return ibv_post_srq_recv(srq, &wr, &bad);
}

void run_sides(const std::vector<SideBody>& bodies) { run_configured({}, bodies); }

void run_configured(const std::vector<std::pair<const char*, const char*>>& settings,
                    const std::vector<SideBody>& bodies) {
  std::vector<std::function<void(const Lines&)>> processes;
  processes.reserve(bodies.size());
  for (const SideBody& body : bodies) {
    processes.emplace_back([&](const Lines& lines) {
      for (const auto& [name, value] : settings) setenv(name, value, 1);
      Side side{lines};
      if (!settings.empty() && !side.is_uroce()) skip("it needs settings that only uroce has");
      body(side);
      lines.part();
    });
  }
  run_processes(processes);
}

Link link_up(Side& side, const QpOptions& options, uint64_t seed, size_t bytes) {
  Link link{side, side.new_qp(options), side.buffer(bytes), {}, {}, nullptr};
  link.local.put(0, pattern(seed, bytes));
  link.peer = side.swap(side.address_of(link.qp, options));
  side.connect(link.qp, link.peer, options);
  if (options.type == IBV_QPT_UD) link.ah = side.new_ah(link.peer.gid);
  link.remote = side.swap(link.local.remote());
  return link;
}

void run_link(const QpOptions& requester_options, const QpOptions& responder_options, const LinkBody& requester,
              const LinkBody& responder) {
  const auto linked = [](const QpOptions& options, uint64_t seed, const LinkBody& body) {
    return [&options, seed, &body](Side& side) {
      Link link = link_up(side, options, seed);
      body(link);
    };
  };
  run_sides({linked(requester_options, 1, requester), linked(responder_options, 2, responder)});
}

}  // namespace uroce::test
