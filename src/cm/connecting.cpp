// An id's connection: what each side offers, and the events that follow.
#include "cm/id.h"
#include "cm/manager.h"
#include "inspect/fault/injector.h"
#include "verbs/attributes.h"

namespace uroce::cm {
namespace {

using proto::CmKind;
using proto::CmMessage;
using proto::CmReason;

// Linux waits 4.3 s for each answer. A lost packet need not cost so much, but a peer of this host, which loses
// nothing and may be sitting in a debugger, gets the whole time.
constexpr uint8_t kTimeoutOnWire = 18;
constexpr uint8_t kTimeoutOnHost = 20;
constexpr uint8_t kCmRetries = 15;
constexpr uint8_t kMostRetries = 7;
constexpr uint16_t kPermissiveLid = 0xffff;

void put_private_data(std::span<const std::byte> bytes, CmMessage& message, bool is_iwarp) {
  // MPA allows 512 bytes, and Linux's drivers 256, of which its version 2 takes 4.
  constexpr size_t kMostOnIwarp = 252;
  const size_t skip = header_bytes(message.kind);
  const size_t most = is_iwarp ? kMostOnIwarp : private_bytes(message.kind) - skip;
  if (bytes.size() > most) {
    refuse(rule::kCmPrivateData, "private_data_len is {}, and {} {} carries {}", bytes.size(), is_iwarp ? "an" : "a",
           is_iwarp ? "MPA frame" : name_of(message.kind), most);
  }
  std::ranges::copy(bytes, message.private_data.begin() + skip);
  if (is_iwarp) state_private_length(message, static_cast<uint8_t>(bytes.size()));
}

std::span<const std::byte> private_data_of(const rdma_conn_param& param) {
  return {static_cast<const std::byte*>(param.private_data),
          param.private_data == nullptr ? 0U : param.private_data_len};
}

// The type of id that can answer.
ibv_qp_type answering_type(const CmMessage& request) {
  using enum proto::CmTransport;
  if (request.kind == CmKind::kSidrReq) return IBV_QPT_UD;
  if (request.transport == kExtended && request.extended_transport == proto::kExtendedIsXrc) return IBV_QPT_XRC_RECV;
  return request.transport == kRc ? IBV_QPT_RC : (request.transport == kUc ? IBV_QPT_UC : IBV_QPT_DRIVER);
}

uint8_t depth_within(uint8_t asked, uint8_t otherwise, int limit) {
  return asked != RDMA_MAX_RESP_RES ? asked : std::min<int>(otherwise, limit);
}

}  // namespace

Exchange& Id::exchange() const {
  if (exchange_ == nullptr)
    refuse(rule::kCmState, "the id has no connection: it neither connected nor came with a request");
  return *exchange_;
}

void Id::check_depths(const rdma_conn_param* param) const {
  if (param == nullptr && qp == nullptr && !is_datagram())
    refuse(rule::kBadArgument, "conn_param is NULL, and the id has no QP");
  if (param == nullptr || ps != RDMA_PS_TCP) return;
  const ibv_device_attr limits = verbs::describe_device(*place().device).orig_attr;
  if (param->responder_resources != RDMA_MAX_RESP_RES && param->responder_resources > limits.max_qp_rd_atom) {
    refuse(rule::kCmReadDepth, "responder_resources is {}, max_qp_rd_atom is {}", param->responder_resources,
           limits.max_qp_rd_atom);
  }
  if (param->initiator_depth != RDMA_MAX_INIT_DEPTH && param->initiator_depth > limits.max_qp_init_rd_atom) {
    refuse(rule::kCmReadDepth, "initiator_depth is {}, max_qp_init_rd_atom is {}", param->initiator_depth,
           limits.max_qp_init_rd_atom);
  }
}

// By default the active side offers all that its device can, and the passive side as much of that as its own can.
rdma_conn_param Id::negotiate(const rdma_conn_param* param) const {
  check_depths(param);
  rdma_conn_param settled =
      param != nullptr ? *param : rdma_conn_param{nullptr, 0, UINT8_MAX, UINT8_MAX, 0, kMostRetries, kMostRetries};
  const ibv_device_attr limits = verbs::describe_device(*place().device).orig_attr;
  const CmMessage wanted = exchange_ != nullptr
                               ? exchange_->request
                               : CmMessage{.responder_resources = UINT8_MAX, .initiator_depth = UINT8_MAX};
  settled.responder_resources =
      depth_within(settled.responder_resources, wanted.initiator_depth, limits.max_qp_rd_atom);
  settled.initiator_depth =
      depth_within(settled.initiator_depth, wanted.responder_resources, limits.max_qp_init_rd_atom);
  if (manager_.is_iwarp() && exchange_ != nullptr) {  // The driver fits them to the request.
    settled.initiator_depth = std::min(settled.initiator_depth, wanted.responder_resources);
    settled.responder_resources = std::max(
        settled.responder_resources, depth_within(RDMA_MAX_RESP_RES, wanted.initiator_depth, limits.max_qp_rd_atom));
  }
  if (qp != nullptr) {
    settled.qp_num = qp->qp_num;
    settled.srq = qp->srq != nullptr ? 1 : 0;
  }
  return settled;
}

CmMessage Id::offer(CmKind kind, const rdma_conn_param& param) const {
  CmMessage message{.kind = kind,
                    .guid = place().device->guid(),
                    .qkey = RDMA_UDP_QKEY,
                    .qpn = QueueNumber{param.qp_num}.raw(),
                    .psn = first_psn_.raw(),
                    .responder_resources = param.responder_resources,
                    .initiator_depth = param.initiator_depth,
                    .retry_count = std::min(param.retry_count, kMostRetries),
                    .rnr_retry_count = std::min(param.rnr_retry_count, kMostRetries),
                    .flow_control = param.flow_control != 0,
                    .srq = param.srq != 0,
                    .ece_vendor = local_ece.vendor_id,
                    .ece_options = local_ece.options};
  put_private_data(private_data_of(param), message, manager_.is_iwarp());
  return message;
}

// Nothing is sent, so the other side never knows.
bool Id::fails_by_fault(const CmMessage& request) {
  const fault::Occasion occasion{{place().device->name}, "connection", manager_.count_connection()};
  if (const fault::Spec* fault = fault::injector().hit(fault::Kind::kCmReject, occasion)) {
    const bool lookup = request.kind == CmKind::kSidrReq;
    post(lookup ? event_about(RDMA_CM_EVENT_UNREACHABLE, {CmKind::kSidrRep}, static_cast<int>(CmReason::kSidrRejected))
                : event_about(RDMA_CM_EVENT_REJECTED, {CmKind::kRej},
                              manager_.is_iwarp() ? -ECONNREFUSED : fault->reason));
  } else if (fault::injector().hit(fault::Kind::kCmTimeout, occasion) != nullptr) {
    raise(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  } else {
    return false;
  }
  state_ = State::kConnecting;
  return true;
}

void Id::connect(const rdma_conn_param* param) {
  require(State::kRouteResolved, "connecting needs RDMA_CM_EVENT_ROUTE_RESOLVED first");
  CmMessage request = offer(is_datagram() ? CmKind::kSidrReq : CmKind::kReq, negotiate(param));
  if (manager_.is_iwarp()) idle_qp(request.qpn);
  if (qp_type == IBV_QPT_XRC_SEND) {
    request.transport = proto::CmTransport::kExtended;
    request.extended_transport = proto::kExtendedIsXrc;
    request.responder_resources = 0;
  } else if (qp_type == IBV_QPT_UC) {
    request.transport = proto::CmTransport::kUc;
  } else if (qp_type != IBV_QPT_RC && !is_datagram()) {
    refuse(rule::kBadArgument, "an id of QP type {} cannot connect", static_cast<unsigned>(qp_type));
  }
  request.service = static_cast<uint64_t>(ps) << 16 | destination_.port();
  request.max_retries = kCmRetries;
  request.ack_timeout = path_.packet_life_time + 1;
  request.mtu = path_.mtu;
  request.pkey = be16toh(path_.pkey);
  request.senders_lid = request.receivers_lid = kPermissiveLid;
  request.senders_gid = std::bit_cast<proto::Gid>(path_.sgid);
  request.receivers_gid = std::bit_cast<proto::Gid>(path_.dgid);
  request.flow_label = be32toh(path_.flow_label);
  request.rate = path_.rate;
  request.traffic_class = path_.traffic_class;
  request.hop_limit = path_.hop_limit;
  request.service_level = path_.sl;
  write_ip_header({source_.ip(), destination_.ip(), source_.port()}, request);

  if (fault::hooks_enabled() && fails_by_fault(request)) return;
  const CmPath path = manager_.qp1().plan(place().device->resolve(address_vector()), request);
  request.receivers_timeout = request.senders_timeout = path.route.on_wire ? kTimeoutOnWire : kTimeoutOnHost;
  exchange_ = &manager_.with_protocol(&Protocol::request, *static_cast<Party*>(this), path, request);
  state_ = State::kConnecting;
  if (manager_.is_iwarp()) take_qp(request.qpn);
}

Protocol::Host::Admission Id::admit(Exchange& exchange, const proto::IpHeader& header) {
  using enum Protocol::Host::Admission;
  const CmMessage& request = exchange.request;
  const engine::Route& back = exchange.path.route;
  const bool lookup = exchange.is_lookup();
  const auto place = place_of(lookup || back.on_wire ? back.header.source : request.receivers_gid,
                              {back.header.is_grh, static_cast<uint16_t>(back.vlan_tag & 0xfff)});
  if (!place) return kNoListener;
  if (qp_type != 0 && qp_type != answering_type(request)) return kWrongType;
  if (backlog_left_ == 0) return kBacklogFull;

  if (back.on_wire && !back.needs_raw_frames()) manager_.qp1().listen_at(std::array{back.header.source});

  Id& id = manager_.create(events_.get(), context, ps, answering_type(request));
  try {
    id.settle_at(*place);
  } catch (const std::exception&) {
    manager_.destroy(id);
    throw;
  }
  id.source_ = {header.destination, source_.port()};
  id.destination_ = {header.source, header.source_port};
  id.publish_addresses();
  id.route.addr.addr.ibaddr.dgid = std::bit_cast<ibv_gid>(back.header.destination);
  id.ack_timeout_ = ack_timeout_;
  id.describe_path(lookup ? place->device->active_mtu(place->port) : static_cast<ibv_mtu>(request.mtu & 7),
                   request.ack_timeout);
  id.path_.traffic_class = type_of_service_.value_or(request.traffic_class);
  id.path_.sl = request.service_level;
  id.remote_ece = {request.ece_vendor, request.ece_options, 0};
  id.state_ = State::kConnecting;
  id.exchange_ = &exchange;
  exchange.party = &id;

  auto news = id.event_about(RDMA_CM_EVENT_CONNECT_REQUEST, request);
  news->listen_id = this;
  post(std::move(news));
  --backlog_left_;
  return kAdmitted;
}

void Id::accept(const rdma_conn_param& param) {
  CmMessage reply = offer(is_datagram() ? CmKind::kSidrRep : CmKind::kRep, param);
  if (qp_type == IBV_QPT_XRC_RECV) reply.xrc_qpn = std::exchange(reply.qpn, 0);
  reply.ack_timeout = verbs::describe_device(*place().device).orig_attr.local_ca_ack_delay;
  reply.ece_vendor = remote_ece.vendor_id;
  if (!manager_.with_protocol(&Protocol::reply, exchange(), reply))
    refuse(rule::kCmState, "no request is waiting on this id: it was answered, or the other side gave up");
  if (manager_.is_iwarp()) report_established(exchange().request);
}

void Id::establish() {
  if (!manager_.with_protocol(&Protocol::confirm, exchange()))
    refuse(rule::kCmState, "no RDMA_CM_EVENT_CONNECT_RESPONSE is waiting for its answer, or the other side gave up");
}

void Id::reject(std::span<const std::byte> private_data, CmReason reason) {
  CmMessage message{.kind = is_datagram() ? CmKind::kSidrRep : CmKind::kRej, .reason = reason};
  put_private_data(private_data, message, manager_.is_iwarp());
  if (!manager_.with_protocol(&Protocol::refuse, exchange(), message))
    refuse(rule::kCmState, "the connection is past the point where it can be rejected");
}

bool Id::notify(ibv_event_type type) {
  if (type != IBV_EVENT_COMM_EST)
    refuse(rule::kBadArgument, "the event is {}, not IBV_EVENT_COMM_EST", static_cast<int>(type));
  if (manager_.with_protocol(&Protocol::assume_confirmed, exchange())) return true;
  if (exchange().state == Exchange::State::kEstablished) return false;
  refuse(rule::kCmState, "the id is not waiting for its connection to be confirmed");
}

void Id::disconnect() {
  if (state_ == State::kConnecting && exchange_ == nullptr) return;  // A fault has ended it.
  if (manager_.is_iwarp()) return disconnect_on_iwarp();
  manager_.with_protocol(&Protocol::disconnect, exchange());
}

// Depths are turned round, so that the receiver can pass them on to rdma_accept as they are.
std::unique_ptr<Event> Id::event_about(rdma_cm_event_type type, const CmMessage& message, int status) {
  auto news = std::make_unique<Event>(this, type, status);
  const auto private_data = std::span{message.private_data}.subspan(header_bytes(message.kind));
  if (manager_.is_iwarp()) {
    news->param.conn = {.responder_resources = message.initiator_depth, .initiator_depth = message.responder_resources};
    if (const uint8_t length = stated_private_length(message); length != 0) news->carry(private_data.first(length));
    return news;
  }
  if (message.kind == CmKind::kReq || message.kind == CmKind::kRep) {
    news->param.conn = {.responder_resources = message.initiator_depth,
                        .initiator_depth = message.responder_resources,
                        .flow_control = static_cast<uint8_t>(message.flow_control),
                        .retry_count = message.retry_count,
                        .rnr_retry_count = message.rnr_retry_count,
                        .srq = static_cast<uint8_t>(message.srq),
                        .qp_num = exchange().peers_qpn()};
  } else if (type == RDMA_CM_EVENT_ESTABLISHED) {
    news->param.ud = {nullptr, 0, address_vector(), message.qpn, message.qkey};
  }
  news->carry(private_data.first(private_bytes(message.kind) - header_bytes(message.kind)));
  return news;
}

void Id::report_rejection(const CmMessage& cause) {
  const bool lookup = cause.kind == CmKind::kSidrRep;
  const int status = manager_.is_iwarp() ? -ECONNREFUSED : static_cast<int>(cause.reason);
  const std::string peer = destination_.text();
  Status why;
  if (cause.reason == (lookup ? CmReason::kSidrUnsupported : CmReason::kInvalidService)) {
    const Exchange& asked = exchange();
    std::string more = asked.icmp_error ? "; " + asked.icmp_error->text() : "";
    if (asked.path.route.is_local() && diag::would_show(rule::kCmNoListener))
      more += manager_.qp1().why_no_other_listener(asked.request);
    why = uroce::reject(rule::kCmNoListener, "nothing listens on {} in port space {:#x}{}", peer,
                        static_cast<unsigned>(ps), more);
  } else if (cause.reason == CmReason::kStale) {
    why = uroce::reject(rule::kCmRejected, "one of the QPs still has an earlier connection with {}", peer);
  } else if (cause.reason == CmReason::kTimeout) {
    why = uroce::reject(rule::kCmRejected, "{} stopped waiting for an answer", peer);
  } else {
    why = uroce::reject(rule::kCmRejected, "{} called rdma_reject, destroyed its id, or wants another QP type", peer);
  }
  explain(why, "RDMA_CM_EVENT_{} with status {}", lookup ? "UNREACHABLE" : "REJECTED", status);
  post(event_about(lookup ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED, cause, status));
}

void Id::notice(Notice notice, const CmMessage& cause) {
  if (manager_.is_iwarp() && notice_on_iwarp(notice, cause)) return;
  switch (notice) {
    case Notice::kReply:
      remote_ece = {cause.ece_vendor, cause.ece_options, 0};
      return post(event_about(RDMA_CM_EVENT_CONNECT_RESPONSE, cause));
    case Notice::kEstablished:
      return is_datagram() ? post(event_about(RDMA_CM_EVENT_ESTABLISHED, cause)) : raise(RDMA_CM_EVENT_ESTABLISHED);
    case Notice::kRejected: return report_rejection(cause);
    case Notice::kTimedOut: {
      // Without the braces, clang 14 destroys these temporaries at the end of the switch, on every path.
      explain(uroce::reject(rule::kCmUnreachable, "{} did not answer {} tries of a {}", destination_.text(),
                            exchange().request.max_retries + 1, name_of(cause.kind)),
              "RDMA_CM_EVENT_UNREACHABLE");
      return raise(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
    }
    case Notice::kNoRoute: {
      explain(uroce::reject(rule::kCmUnreachable, "{}", exchange().icmp_error.value().text()),
              "RDMA_CM_EVENT_UNREACHABLE for {}", destination_.text());
      return raise(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
    }
    case Notice::kUnansweredDisconnect: {
      explain(uroce::reject(rule::kCmUnreachable,
                            "{} is silent, or never called rdma_disconnect in its turn\n  fix: have the other side "
                            "call rdma_disconnect when it gets RDMA_CM_EVENT_DISCONNECTED",
                            destination_.text()),
              "RDMA_CM_EVENT_DISCONNECTED with status -ETIMEDOUT");
      [[fallthrough]];
    }
    case Notice::kDisconnected:
      state_ = State::kDisconnected;
      return raise(RDMA_CM_EVENT_DISCONNECTED, notice == Notice::kDisconnected ? 0 : -ETIMEDOUT);
    case Notice::kTimeWaitOver:
      if (state_ == State::kDisconnected) raise(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  }
}

}  // namespace uroce::cm
