#include "inspect/hooks/meters.h"

#include "diag/ledger.h"

namespace uroce::inspect {

diag::Tally& Meters::take_tally() {
  diag::Tally* shared = diag::ledger() != nullptr ? diag::ledger()->take_tally() : nullptr;
  return shared != nullptr ? *shared : own_.emplace_back();
}

diag::Tally& Meters::open(engine::QpContext& qp) {
  if (spare_.empty()) spare_.push_back(&take_tally());
  qp.order = ++last_order_;
  diag::Tally& tally = *(open_[qp.order] = {&qp, spare_.back(), {}}).tally;
  spare_.pop_back();
  return tally;
}

void Meters::read(Meter& meter) {
  const engine::QpContext& qp = *meter.qp;
  using enum diag::Counter;
  if (qp.route.from.port != 0) meter.port = {qp.route.from.device, qp.route.from.port};  // A reset forgets it.
  meter.tally->set(kMessagesReceived, qp.inflow.messages);
  meter.tally->set(kBytesReceived, qp.inflow.bytes);
  meter.tally->set(kBytesServed, qp.inflow.bytes_served);
  meter.tally->set(kSegmentsReceived, qp.inflow.segments);
}

void Meters::read_all() {
  for (auto& [order, meter] : open_) read(meter);
}

void Meters::close(engine::QpContext& qp) {
  Meter meter = open_.extract(qp.order).mapped();
  read(meter);
  const auto [total, first] = closed_.try_emplace(meter.port, meter.tally);
  if (first) return;
  total->second->add(*meter.tally);
  meter.tally->clear();
  spare_.push_back(meter.tally);
}

std::map<Meters::PortKey, diag::Tally> Meters::by_port() {
  read_all();
  std::map<PortKey, diag::Tally> totals;
  for (const auto& [port, tally] : closed_) totals[port].add(*tally);
  for (const auto& [order, meter] : open_) totals[meter.port].add(*meter.tally);
  return totals;
}

}  // namespace uroce::inspect
