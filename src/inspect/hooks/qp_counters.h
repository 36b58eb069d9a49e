// Counts each QP's traffic, in the command's report memory if there is one. Needs the control lock.
#pragma once

#include <deque>
#include <map>

#include "diag/counters.h"
#include "engine/qp_context.h"

namespace uroce::inspect {

class QpCounters : Immovable {
 public:
  // It is never given back.
  diag::Counters& take_counters();

  // Gives the QP its order. Its own process counts what it sends there, as it happens.
  diag::Counters& open(engine::QpContext& qp);
  void close(engine::QpContext& qp);
  bool has_open_qps() const { return !open_.empty(); }
  // Peers count what they deliver in the QP's context. This copies that.
  void read_all();
  const diag::Counters& of(const engine::QpContext& qp) const { return *open_.at(qp.order).counters; }
  // In the order of their creation.
  template <class Callback>
  void for_each_qp(Callback visit) const {
    for (const auto& [order, open_qp] : open_) visit(*open_qp.qp);
  }

  // Of the QPs that there are and that there were, by device and port.
  using PortKey = std::pair<uint8_t, uint8_t>;
  std::map<PortKey, diag::Counters> by_port();

 private:
  struct OpenQp {
    engine::QpContext* qp;
    diag::Counters* counters;
    PortKey port;
  };
  static void read(OpenQp& open_qp);

  std::deque<diag::Counters> own_;
  std::vector<diag::Counters*> spare_;
  uint32_t last_order_ = 0;
  std::map<uint32_t, OpenQp> open_;
  std::map<PortKey, diag::Counters*> closed_;
};

}  // namespace uroce::inspect
