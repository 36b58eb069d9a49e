// Event channels, and what the library does about an event before the program sees it.

#include "abi/rdmacm/boundary.h"
#include "diag/trace.h"
#include "inspect/fault/chaos.h"

using namespace uroce;
using namespace uroce::rdmacm;

namespace {

// With a QP of ours, the program hears only how the connection ended up.
void finish_connecting(cm::Event& event) {
  if (ready_qp("rdma_get_cm_event", event.id, nullptr) == 0 &&
      on_id("rdma_get_cm_event", event.id, [](cm::Id& id) { id.establish(); }) == 0) {
    event.event = RDMA_CM_EVENT_ESTABLISHED;
    return;
  }
  event.event = RDMA_CM_EVENT_CONNECT_ERROR;
  event.status = -errno;
  stop_qp(event.id);
  static_cast<cm::Id*>(event.id)->connect_failed = true;
}

// The connection is made already. If it has ended meanwhile, the next event says so.
void finish_connecting_on_iwarp(cm::Event& event) {
  event.event = RDMA_CM_EVENT_ESTABLISHED;
  if (ready_qp("rdma_get_cm_event", event.id, nullptr) != 0) stop_qp(event.id);
}

void attach_to_group(cm::Event& event) {
  const ibv_ah_attr& group = event.param.ud.ah_attr;
  bool only_sends = true;
  on_id("rdma_get_cm_event", event.id, [&](const cm::Id& id) { only_sends = id.only_sends_to(group.grh.dgid); });
  event.status = only_sends ? 0 : -std::abs(ibv_attach_mcast(event.id->qp, &group.grh.dgid, group.dlid));
  if (event.status != 0) event.event = RDMA_CM_EVENT_MULTICAST_ERROR;
}

// A program may send a datagram and leave at once, which would not give a first contact the time that it takes.
void meet_receivers(const cm::Event& event) {
  if (event.id->qp_type != IBV_QPT_UD || event.param.ud.qp_num == 0) return;
  const QueueNumber qpn{event.param.ud.qp_num};
  engine::Engine& engine = verbs::runtime().engine();
  try {
    qpn == kMulticastQpn ? engine.take_part_in_multicast() : engine.await_contact(qpn.peer_id());
  } catch (const std::system_error&) {
    // The event must not be lost for that. The first datagram tries again, and explains.
  }
}

void trace_event(const rdma_cm_event& event) noexcept {
  const rdma_cm_id& id = *event.id;
  const QpId qp =
      id.qp == nullptr ? QpId::kNone : qp_id(verbs::Context::of(id.verbs).device().index(), QueueNumber{id.qp->qp_num});
  diag::mark(qp, uroce_rdma_event_str(event.event),
             fmt::format("id {}, status {}", static_cast<const void*>(event.id), event.status));
}

// Leaves `taken` null if there is nothing for the program after all.
int take_event(rdma_event_channel* channel, uint64_t closings, rdma_cm_event*& taken) noexcept {
  cm::Event* event = nullptr;
  const int result = abi::zero_or_minus_one("rdma_get_cm_event", [&] {
    if (cm::Channel::was_closed_since(closings, channel)) return;
    std::unique_ptr<cm::Event> next = cm::Channel::find(channel).pop();
    if (!next) return;
    cm::Id& id = manager().find(next->id);
    const bool ends = next->type() == RDMA_CM_EVENT_REJECTED || next->type() == RDMA_CM_EVENT_DISCONNECTED;
    if (ends && id.connect_failed) return;
    id.on_taken(*next);
    id.hand_over();
    event = next.release();
    meet_receivers(*event);
  });
  taken = event;
  if (event != nullptr && event->type() == RDMA_CM_EVENT_CONNECT_RESPONSE &&
      static_cast<cm::Id*>(event->id)->is_iwarp())
    finish_connecting_on_iwarp(*event);
  if (event == nullptr || event->id->qp == nullptr) return result;
  if (event->type() == RDMA_CM_EVENT_CONNECT_RESPONSE) finish_connecting(*event);
  if (event->type() == RDMA_CM_EVENT_REJECTED) stop_qp(event->id);
  if (event->type() == RDMA_CM_EVENT_MULTICAST_JOIN) attach_to_group(*event);
  return 0;
}

// On Linux, a thread that waits on a channel goes on waiting when another thread destroys it, and rping counts on
// that. It is then given a descriptor that never becomes readable.
int descriptor_of(rdma_event_channel* channel, rdma_cm_event** event, uint64_t closings) noexcept {
  int fd = -1;
  abi::zero_or_minus_one("rdma_get_cm_event", [&] {
    if (event == nullptr) refuse(rule::kBadArgument, "the place for the event is NULL");
    if (cm::Channel::was_closed_since(closings, channel)) {
      static const auto* const silence = std::make_unique<EventCounter>().release();
      fd = silence->descriptor();
    } else {
      fd = cm::Channel::find(channel).fd;
    }
  });
  return fd;
}

// So that another thread can take the event before the call that caused it has returned.
void return_late() noexcept {
  static constinit std::atomic<uint64_t> calls = 0;
  chaos::Choice choice{chaos::Freedom::kEarlyCmEvent, 0, ++calls};
  if (choice.one_in(2)) return;
  const auto delay = choice.delay(std::chrono::milliseconds{2});
  choice.take(QpId::kNone, "a librdmacm call returned {} us late, so that its event could come first", delay.count());
  chaos::pause(delay);
}

}  // namespace

void rdmacm::drop_held_event(rdma_cm_id* id) {
  if (id->event != nullptr) uroce_rdma_ack_cm_event(std::exchange(id->event, nullptr));
}

int rdmacm::complete(rdma_cm_id* id, int started) {
  if (started != 0) return started;
  if (!static_cast<cm::Id*>(id)->is_synchronous()) {
    if (chaos::is_on()) return_late();
    return 0;
  }
  drop_held_event(id);
  if (uroce_rdma_get_cm_event(id->channel, &id->event) != 0) return -1;
  const bool refused = static_cast<cm::Event*>(id->event)->type() == RDMA_CM_EVENT_REJECTED;
  return checked_verb(refused ? ECONNREFUSED : std::abs(id->event->status));
}

rdma_event_channel* uroce_rdma_create_event_channel() {
  return abi::pointer_or_null("rdma_create_event_channel", []() -> rdma_event_channel* {
    verbs::devices();
    return &cm::Channel::open();
  });
}

void uroce_rdma_destroy_event_channel(rdma_event_channel* channel) {
  abi::zero_or_minus_one("rdma_destroy_event_channel", [&] {
    cm::Channel& events = cm::Channel::find(channel);
    if (cm::Manager* running = cm::Manager::running()) running->close_all_on(events);
    events.close();
  });
}

// A thread may be cancelled in here, so nothing has a destructor.
int uroce_rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  const uint64_t closings = cm::Channel::closings();

  rdma_cm_event* taken = nullptr;
  while (taken == nullptr) {
    const int fd = descriptor_of(channel, event, closings);
    if (fd < 0) return -1;
    if (abi::await_event("rdma_get_cm_event", fd) != 0) {
      if (take_event(channel, closings, taken) != 0) return -1;
    } else if (errno != EBADF || descriptor_of(channel, event, closings) == fd) {
      return -1;
    }
  }
  if (diag::is_tracing()) trace_event(*taken);
  *event = taken;
  return 0;
}

int uroce_rdma_ack_cm_event(rdma_cm_event* event) {
  if (event == nullptr)
    return checked_verb(abi::failed("rdma_ack_cm_event", reject(rule::kBadArgument, "the event is NULL")));
  const std::unique_ptr<cm::Event> done{static_cast<cm::Event*>(event)};
  --*done->unacknowledged;
  return 0;
}

int uroce_rdma_write_cm_event(rdma_cm_id* id, int event, int status, uint64_t arg) {
  return on_id("rdma_write_cm_event", id, [&](cm::Id& subject) {
    if (event != cm::kUserEvent) refuse(rule::kBadArgument, "the event is {}, not RDMA_CM_EVENT_USER", event);
    auto news = std::make_unique<cm::Event>(id, event, status);
    std::memcpy(&news->param, &arg, sizeof arg);
    subject.post(std::move(news));
  });
}

const char* uroce_rdma_event_str(rdma_cm_event_type event) {
#define UROCE_NAMED(name) "RDMA_CM_EVENT_" #name
  static constexpr std::array kNames{
      UROCE_NAMED(ADDR_RESOLVED),  UROCE_NAMED(ADDR_ERROR),        UROCE_NAMED(ROUTE_RESOLVED),
      UROCE_NAMED(ROUTE_ERROR),    UROCE_NAMED(CONNECT_REQUEST),   UROCE_NAMED(CONNECT_RESPONSE),
      UROCE_NAMED(CONNECT_ERROR),  UROCE_NAMED(UNREACHABLE),       UROCE_NAMED(REJECTED),
      UROCE_NAMED(ESTABLISHED),    UROCE_NAMED(DISCONNECTED),      UROCE_NAMED(DEVICE_REMOVAL),
      UROCE_NAMED(MULTICAST_JOIN), UROCE_NAMED(MULTICAST_ERROR),   UROCE_NAMED(ADDR_CHANGE),
      UROCE_NAMED(TIMEWAIT_EXIT),  UROCE_NAMED(ADDRINFO_RESOLVED), UROCE_NAMED(ADDRINFO_ERROR)};
#undef UROCE_NAMED
  const auto index = std::bit_cast<uint32_t>(event);
  return index < kNames.size() ? kNames.at(index) : "UNKNOWN EVENT";
}

int uroce_rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
  return on_id("rdma_migrate_id", id, [&](cm::Id& moving) {
    const bool was_synchronous = moving.is_synchronous();
    moving.migrate(channel == nullptr ? nullptr : &cm::Channel::find(channel));
    if (was_synchronous) drop_held_event(id);
    moving.await_acknowledgements();
  });
}
