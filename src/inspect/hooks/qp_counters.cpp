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

void QpCounters::read(OpenQp& open_qp) {
  const engine::QpContext& qp = *open_qp.qp;
  using enum diag::Counter;
  if (qp.route.from.port != 0) open_qp.port = {qp.route.from.device, qp.route.from.port};  // A reset forgets it.
  open_qp.counters->set(kMessagesReceived, qp.shared.total(&shm::Inflow::messages));
  open_qp.counters->set(kBytesReceived, qp.shared.total(&shm::Inflow::bytes));
  open_qp.counters->set(kBytesServed, qp.shared.total(&shm::Inflow::bytes_served));
  open_qp.counters->set(kPacketsOfMessagesReceived, qp.shared.total(&shm::Inflow::packets));
}

void QpCounters::read_all() {
  for (auto& [order, open_qp] : open_) read(open_qp);
}

void QpCounters::close(engine::QpContext& qp) {
  OpenQp open_qp = open_.extract(qp.order).mapped();
  read(open_qp);
  const auto [total, first] = closed_.try_emplace(open_qp.port, open_qp.counters);
  if (first) return;
  total->second->add(*open_qp.counters);
  open_qp.counters->clear();
  spare_.push_back(open_qp.counters);
}

std::map<QpCounters::PortKey, diag::Counters> QpCounters::by_port() {
  read_all();
  std::map<PortKey, diag::Counters> totals;
  for (const auto& [port, counters] : closed_) totals[port].add(*counters);
  for (const auto& [order, open_qp] : open_) totals[open_qp.port].add(*open_qp.counters);
  return totals;
}

}  // namespace uroce::inspect
