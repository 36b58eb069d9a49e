#include "inspect/hooks/qp_counters.h"

#include "diag/report_memory.h"

namespace uroce::inspect {

diag::Counters& QpCounters::take_counters() {
  diag::Counters* shared = diag::report_memory() != nullptr ? diag::report_memory()->take_counters() : nullptr;
  return shared != nullptr ? *shared : own_.emplace_back();
}

diag::Counters& QpCounters::open(engine::QpContext& qp) {
  if (spare_.empty()) spare_.push_back(&take_counters());
  qp.order = ++last_order_;
  diag::Counters& counters = *(open_[qp.order] = {&qp, spare_.back(), {}}).counters;
  spare_.pop_back();
  return counters;
}

void QpCounters::read(Meter& meter) {
  const engine::QpContext& qp = *meter.qp;
  using enum diag::Counter;
  if (qp.route.from.port != 0) meter.port = {qp.route.from.device, qp.route.from.port};  // A reset forgets it.
  meter.counters->set(kMessagesReceived, qp.inflow.messages);
  meter.counters->set(kBytesReceived, qp.inflow.bytes);
  meter.counters->set(kBytesServed, qp.inflow.bytes_served);
  meter.counters->set(kSegmentsReceived, qp.inflow.segments);
}

void QpCounters::read_all() {
  for (auto& [order, meter] : open_) read(meter);
}

void QpCounters::close(engine::QpContext& qp) {
  Meter meter = open_.extract(qp.order).mapped();
  read(meter);
  const auto [total, first] = closed_.try_emplace(meter.port, meter.counters);
  if (first) return;
  total->second->add(*meter.counters);
  meter.counters->clear();
  spare_.push_back(meter.counters);
}

std::map<QpCounters::PortKey, diag::Counters> QpCounters::by_port() {
  read_all();
  std::map<PortKey, diag::Counters> totals;
  for (const auto& [port, counters] : closed_) totals[port].add(*counters);
  for (const auto& [order, meter] : open_) totals[meter.port].add(*meter.counters);
  return totals;
}

}  // namespace uroce::inspect
