// An id's life and its events.
#include "cm/id.h"

#include "cm/manager.h"
#include "verbs/process.h"

namespace uroce::cm {

Id::Id(Manager& manager, Channel* events, void* user_context, rdma_port_space space, ibv_qp_type type)
    : rdma_cm_id{}, manager_(manager), synchronous_(events == nullptr), claim_(manager.ports()) {
  if (space != RDMA_PS_TCP && space != RDMA_PS_UDP && space != RDMA_PS_IB && space != RDMA_PS_IPOIB)
    refuse(rule::kBadArgument, "the port space is {:#x}", static_cast<unsigned>(space));
  events_ = (events != nullptr ? *events : Channel::open()).shared_from_this();
  channel = events_.get();
  context = user_context;
  ps = space;
  qp_type = space == RDMA_PS_IB ? type : (space == RDMA_PS_TCP ? IBV_QPT_RC : IBV_QPT_UD);
}

Id::~Id() {
  if (synchronous_) events_->close();
}

void Id::close() {
  release_qp(false);
  if (exchange_ != nullptr) manager_.with_protocol(&Protocol::release, *std::exchange(exchange_, nullptr));
  if (std::exchange(state_, State::kClosed) == State::kListening) manager_.stop_listening(*this);
  claim_.release();
  // The program never saw the ids of requests that it has not taken.
  for (const auto& news :
       events_->withdraw([&](const Event& any) { return any.id == this || any.listen_id == this; })) {
    if (news->listen_id == this) manager_.destroy(*static_cast<Id*>(news->id));
  }
}

void Id::await_acknowledgements() {
  verbs::await_acknowledgements([this] { return unacknowledged_.load(); }, "rdma_cm_id", "rdma_ack_cm_event");
}

void Id::migrate(Channel* events) {
  if (synchronous_ && events == nullptr) refuse(rule::kBadArgument, "the id is synchronous already");
  const std::shared_ptr<Channel> old =
      std::exchange(events_, (events != nullptr ? *events : Channel::open()).shared_from_this());
  channel = events_.get();
  for (auto& news : old->withdraw([&](const Event& any) { return any.id == this || any.listen_id == this; })) {
    Id* request = news->listen_id == this ? static_cast<Id*>(news->id) : nullptr;
    events_->push(std::move(news));
    if (request != nullptr) request->migrate(events_.get());
  }
  if (std::exchange(synchronous_, events == nullptr)) old->close();
}

void Id::post(std::unique_ptr<Event> news) {
  news->unacknowledged = &unacknowledged_;
  events_->push(std::move(news));
}

void Id::on_taken(Event& news) {
  ++*news.unacknowledged;
  if (news.listen_id == nullptr) return;
  Id& listener = *static_cast<Id*>(news.listen_id);
  ++listener.backlog_left_;
  context = listener.context;
  if (listener.synchronous_) migrate(nullptr);
}

void Id::require(State state, const char* what) const {
  constexpr std::array kNames{"not bound",        "bound",      "listening",    "resolved, but without a route",
                              "ready to connect", "connecting", "disconnected", "on a channel that was destroyed"};
  if (state_ != state) refuse(rule::kCmState, "{}, and the id is {}", what, kNames.at(static_cast<size_t>(state_)));
}

const Place& Id::place() const {
  if (!place_) refuse(rule::kCmState, "the id has no device yet: it is not bound to an address of one, nor resolved");
  return *place_;
}

DefaultDomains& Id::domains() const {
  place();
  return *domains_;
}

void Id::settle_at(const Place& place) {
  if (!place_ || place_->device != place.device) {
    domains_ = manager_.domains_of(*place.device);
    verbs = domains_->context();
    pd = domains_->pd();
  }
  place_ = place;
  port_num = place.port;
  route.addr.addr.ibaddr.sgid = std::bit_cast<ibv_gid>(place.entry.gid);
  route.addr.addr.ibaddr.pkey = htobe16(place.device->pkey(place.port, 0).raw());
}

void Id::publish_addresses() {
  route.addr.src_storage = source_.storage();
  route.addr.dst_storage = destination_.storage();
}

}  // namespace uroce::cm
