#include "inspect/device/incidents.h"

#include <fmt/ranges.h>

#include "engine/failure.h"
#include "inspect/fault/injector.h"
#include "verbs/process.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

using Incident = fault::Injector::Incident;

// With a request to set it off, only that request's QP and device; else all that the fault names.
bool touches(const Incident& incident, const Device& device) {
  const std::string_view name = incident.trigger ? incident.trigger->device : incident.spec->device;
  return name.empty() || name == device.name;
}

bool touches(const Incident& incident, const Qp& qp) {
  const uint32_t order = incident.trigger ? incident.trigger->qp_order : incident.spec->qp_order;
  return touches(incident, qp.owner().device()) && (order == 0 || order == qp.qp_context().order) &&
         (incident.spec->qpn == 0 || incident.spec->qpn == qp.qp_base.qp_num);
}

void set_port(Runtime& runtime, Device& device, uint8_t port, bool up) {
  const bool was_up = device.is_up(port);
  device.unplug(port, !up);
  runtime.engine().set_unplugged({device.index(), port}, !up);
  runtime.qp_counters().for_each_qp([&](engine::QpContext& qp) {
    if (qp.route.from == Endpoint{device.index(), port} && qp.unplugged.exchange(!up) == up) qp.publish();
  });
  if (device.is_up(port) != was_up)
    Context::raise_port_event(device, port, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

void fail_device(Runtime& runtime, Device& device, const Status cause) {
  if (device.has_failed()) return;
  device.fail();
  Context::raise_port_event(device, 0, IBV_EVENT_DEVICE_FATAL);
  runtime.qp_counters().for_each_qp([&](engine::QpContext& qp) {
    if (qp.route.from.device != device.index() || qp.state == IBV_QPS_RESET) return;
    engine::record_failure(runtime.engine().self(), qp, cause, true);
    qp.state.store(IBV_QPS_ERR);
    runtime.engine().self().signal(qp.id);
  });
  if (runtime.on_device_failure) runtime.on_device_failure(device);
}

// False if there was nothing to hit.
bool apply(Runtime& runtime, const Incident& incident) {
  const fault::Spec& spec = *incident.spec;
  std::vector<std::string> victims;
  const auto cause = [&] { return reject(rule::kFaultInjected, "{}", std::string_view{spec.text}); };
  if (spec.kind == fault::Kind::kCqOverflow) {
    runtime.objects().for_each<Qp>([&](Qp& qp) {
      if (touches(incident, qp) && qp.send_cq().overflow_now(cause()))
        victims.push_back(fmt::format("the send CQ of QP #{}", qp.qp_context().order));
    });
  } else if (spec.kind == fault::Kind::kSrqError) {
    runtime.objects().for_each<Srq>([&](Srq& srq) {
      if (!touches(incident, srq.owner().device())) return;
      srq.fail();
      runtime.objects().for_each<Qp>([&](Qp& qp) { qp.fail_if_using(srq, cause()); });
      victims.emplace_back("an SRQ");
    });
  }
  for (Device& device : devices()) {
    if (spec.kind < fault::Kind::kPortDown || !touches(incident, device)) continue;
    if (spec.kind == fault::Kind::kDeviceFatal) fail_device(runtime, device, cause());
    for (uint32_t port = 1; spec.kind != fault::Kind::kDeviceFatal && port <= device.profile().phys_port_cnt; ++port) {
      if (spec.port == 0 || spec.port == port)
        set_port(runtime, device, port, spec.kind == fault::Kind::kPortUp || incident.ends);
    }
    victims.emplace_back(device.name);
  }
  if (!victims.empty() && !incident.ends)
    diag::note(reject(rule::kFaultInjected, "it hit {}", fmt::to_string(fmt::join(victims, ", "))), spec.text);
  return !victims.empty();
}

}  // namespace

void run_incidents(Runtime& runtime) {
  runtime.engine().progress().wake_by(
      fault::injector().run_incidents([&](const Incident& incident) { return apply(runtime, incident); }));
}

void bring_ports_up(Runtime& runtime) {
  for (Device& device : devices()) {
    for (uint32_t port = 1; port <= device.profile().phys_port_cnt; ++port) set_port(runtime, device, port, true);
  }
}

}  // namespace uroce::verbs
