#include "cm/manager.h"

#include <sys/timerfd.h>

#include "diag/host_limits.h"
#include "inspect/fault/chaos.h"
#include "inspect/fault/injector.h"
#include "link/interface.h"
#include "verbs/process.h"
#include "verbs/qp.h"

namespace uroce::cm {
namespace {

// Never destroyed, like the runtime.
constinit Manager* current_manager = nullptr;

constexpr std::chrono::microseconds kBetweenLooksAtPoller{200};

bool is_cut_off(const CmPath& path) {
  const auto place = fault::hooks_enabled() ? place_of(path.route.header.source) : std::nullopt;
  return place && place->device->is_unplugged(place->port);
}

}  // namespace

Manager::Manager(verbs::Runtime& runtime, const verbs_context& operations)
    : runtime_(runtime),
      operations_(operations),
      ports_(runtime.engine().self().peer_id()),
      protocol_(*this, runtime.engine().self().peer_id(), static_cast<uint32_t>(random_bits()),
                std::chrono::milliseconds{runtime.settings().profile.cm_listener_wait_ms}),
      alarm_(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create")),
      interface_changes_(settings().netdev.empty() ? Fd{} : link::watch_interfaces()),
      qp1_(std::make_unique<Qp1>(runtime.engine(), runtime.wire(), ports_,
                                 [this](const auto& message, const auto& path) { on_message(message, path); })) {
  runtime.on_device_failure = [this](const verbs::Device& device) {
    for (const auto& [pointer, id] : ids_) {
      if (id->is_on(device)) id->raise(RDMA_CM_EVENT_DEVICE_REMOVAL);
    }
  };
  runtime.leaked_ids = [this] {
    verbs::Leaks leaks{"rdma_cm_id"};
    for (const auto& [pointer, id] : ids_) {
      if (id->is_with_program && ++leaks.count != 0 && id->created_at != nullptr)
        leaks.newest_created_at = id->created_at;
    }
    return leaks;
  };
  runtime.wire().on_icmp_error = [this](const link::IcmpError& error) {
    with_protocol(&Protocol::on_icmp_error, error);
  };
  runtime.engine().progress().watch(alarm_, [this] { on_alarm(); });
  if (interface_changes_) runtime.engine().progress().watch(interface_changes_, [this] { on_interface_change(); });
}

Manager& Manager::instance(const verbs_context& operations) {
  if (running() == nullptr) current_manager = new Manager{verbs::runtime(), operations};
  return *current_manager;
}

Manager* Manager::running() {
  return current_manager != nullptr && !current_manager->runtime_.inherited() ? current_manager : nullptr;
}

Id& Manager::create(Channel* events, void* user_context, rdma_port_space space, ibv_qp_type type) {
  auto id = std::make_unique<Id>(*this, events, user_context, space, type);
  return *(ids_[id.get()] = std::move(id));
}

Id& Manager::find(const rdma_cm_id* pointer) const {
  if (pointer == nullptr) refuse(rule::kBadArgument, "the rdma_cm_id is NULL");
  const auto found = ids_.find(pointer);
  if (found == ids_.end()) {
    refuse(rule::kStaleObject, "there is no rdma_cm_id at {}: it was destroyed, or belongs to a parent process",
           static_cast<const void*>(pointer));
  }
  return *found->second;
}

// It can still be found while it waits: the thread that holds its event may be using it.
void Manager::destroy(Id& id) {
  id.close();
  id.await_acknowledgements();
  ids_.erase(&id);
}

void Manager::close_all_on(const Channel& events) {
  std::vector<const rdma_cm_id*> orphans;
  for (const auto& [pointer, id] : ids_) {
    if (id->uses(events)) orphans.push_back(pointer);
  }
  for (const rdma_cm_id* pointer : orphans) {
    if (const auto found = ids_.find(pointer); found != ids_.end()) found->second->close();
  }
}

std::shared_ptr<DefaultDomains> Manager::domains_of(verbs::Device& device) {
  std::weak_ptr<DefaultDomains>& known = domains_.at(device.index());
  std::shared_ptr<DefaultDomains> domains = known.lock();
  if (!domains) known = domains = std::make_shared<DefaultDomains>(shared_context(device, operations_));
  return domains;
}

void Manager::on_message(const proto::CmMessage& message, const CmPath& path) {
  if (is_cut_off(path)) return;
  // Or another user could have us send to any host, and take packets from it.
  if (path.route.leads_to_other_user() && !place_of(path.route.header.destination)) return on_unexpected(message);
  const auto whole = is_iwarp() ? reassembly_.add(message, path) : message;
  if (!whole) return;
  const Instant arrived = Clock::now() + (chaos::is_on() ? chaotic_delay(*whole) : Duration{});
  arrivals_.push_back({*whole, path, arrived + disconnect_wait(), arrived + grace_before(*whole)});
  pass_on_arrivals();
}

// Long enough for the first message of a connection to come before its RTU.
Duration Manager::chaotic_delay(const proto::CmMessage& message) {
  chaos::Choice choice{chaos::Freedom::kLateCmMessage, static_cast<uint64_t>(message.kind), ++arrived_[message.kind]};
  if (choice.one_in(4)) return {};
  const auto delay = choice.delay(std::chrono::milliseconds{3});
  choice.take(QpId::kNone, "a {} arrived {} us late", name_of(message.kind), delay.count());
  return delay;
}

Duration Manager::disconnect_wait() const {
  return std::chrono::milliseconds{runtime_.settings().profile.cm_disconnect_wait_ms};
}

// iWARP's disconnection stops the QP, on which a program that has its last completion may still post a receive.
Duration Manager::grace_before(const proto::CmMessage& message) const {
  return is_iwarp() && message.kind == proto::CmKind::kDreq ? disconnect_wait() / 20 : Duration{};
}

// With a card, a spinning program gets its last completion before the disconnection. Our engine thread may bring
// both in one turn, on the program's core, and libfabric then destroys the QP with that completion unread.
verbs::Cq* Manager::cq_to_wait_for(const Arrival& arrival) const {
  if (arrival.message.kind != proto::CmKind::kDreq || (!arrival.path.leads_to_packets() && !is_iwarp())) return nullptr;
  const engine::QpContext* context =
      runtime_.engine().qps().find(qp_id(arrival.path.route.from.device, QueueNumber{arrival.message.qpn}));
  const auto* qp = context != nullptr ? dynamic_cast<const verbs::Qp*>(context->handler) : nullptr;
  if (qp == nullptr) return nullptr;
  for (verbs::Cq* cq : {&qp->send_cq(), qp->recv_cq()}) {
    if (cq != nullptr && cq->is_about_to_be_polled()) return cq;
  }
  return nullptr;
}

void Manager::pass_on_arrivals() {
  while (!arrivals_.empty()) {
    Arrival& next = arrivals_.front();
    if (verbs::Cq* cq = cq_to_wait_for(next)) {
      next.not_before = Clock::now() + grace_before(next.message);
      if (Clock::now() < next.due_by) break;
      cq->note_poller_gone();  // Else each connection that shares it would wait in its turn.
    }
    if (Clock::now() < std::min(next.not_before, next.due_by)) break;
    const Arrival first = next;
    arrivals_.pop_front();
    with_protocol(&Protocol::receive, first.message, first.path);
  }
  set_alarm();
}

void Manager::set_alarm() {
  const Instant deadline =
      std::min(protocol_.next_deadline(), arrivals_.empty() ? kNever : Clock::now() + kBetweenLooksAtPoller);
  if (deadline >= alarm_at_) return;
  alarm_at_ = deadline;
  progress::set_timer(alarm_, deadline);
}

void Manager::on_alarm() {
  uint64_t expirations = 0;
  if (read(alarm_.get(), &expirations, sizeof expirations) < 0) return;
  alarm_at_ = kNever;
  with_protocol(&Protocol::run_timers);
  pass_on_arrivals();
}

void Manager::on_interface_change() {
  link::discard_pending(interface_changes_);

  try {
    for (Id* listener : listeners_) listener->follow_addresses();
  } catch (const Refusal& refusal) {
    explain(Status{&refusal.rule()}, "a listener will miss requests to the interface's new address");
  }
}

Protocol::Host::Admission Manager::admit(Exchange& exchange) {
  const auto header = read_ip_header(exchange.request);
  const auto listener = std::ranges::find_if(
      listeners_, [&](const Id* id) { return header && id->listens_for(exchange.request, header->destination); });
  if (!header || listener == listeners_.end()) return Admission::kNoListener;
  const auto port = static_cast<uint16_t>(exchange.request.service);
  try {
    const Admission admission = (*listener)->admit(exchange, *header);
    if (admission != Admission::kBacklogFull) return admission;
    warn(reject(rule::kCmBacklog, "the backlog that rdma_listen gave port {} is full", port),
         "a request was dropped, and will come again");
  } catch (const Refusal& refusal) {
    warn(Status{&refusal.rule()}, "a request for port {} was dropped", port);
  } catch (const std::exception& error) {
    warn(reject_for_host(error), "a request for port {} was dropped", port);
  }
  runtime_.wire().count(link::Counter::kCmBacklogFull);
  return Admission::kBacklogFull;
}

void Manager::look_for_listener(Exchange& exchange, bool is_last_try) {
  try {
    qp1_->look_for_listener(exchange.path, exchange.request, is_last_try);
  } catch (const std::exception& error) {
    warn(reject_for_host(error), "a listener may be missed");
  }
}

// The protocol takes a message that cannot be sent for one that was lost.
void Manager::send(const CmPath& path, const proto::CmMessage& message) {
  try {
    if (is_cut_off(path)) return;
    if (!is_iwarp()) return qp1_->send(path, message);
    for (const proto::CmMessage& fragment : fragments_of(message)) qp1_->send(path, fragment);
  } catch (const std::exception& error) {
    warn(reject_for_host(error), "a {} was lost", name_of(message.kind));
  }
}

void Manager::send_at_death(const CmPath& path, proto::CommId key,
                            const std::optional<proto::CmMessage>& mad_at_death) {
  try {
    qp1_->send_at_death(path, key, mad_at_death);
  } catch (const std::exception& error) {
    warn(reject_for_host(error), "a peer will not be told if this process dies");
  }
}

// Repeated and late messages are part of normal life, so they are only counted.
void Manager::on_unexpected(const proto::CmMessage& /*message*/) {
  runtime_.wire().count(link::Counter::kCmUnexpected);
}

}  // namespace uroce::cm
