#pragma once

#include "verbs/context.h"

namespace uroce::verbs {

// A QP's entry in the shared table. Peers find it from publish() until stop(); withdraw() comes last.
class QpEntry : Immovable {
 public:
  QpEntry(Context& context, ibv_qp_type type)
      : nic_(context.nic()),
        quota_(context.device().usage().qps, context.profile().max_qp, "max_qp"),
        index_(nic_, engine::Subject::kQp),
        shared_(*std::construct_at(&nic_.segment().qps[index_.get()])),
        meters_(context.adapter().meters()),
        tally_(meters_.open(shared_)) {
    shared_.type = type;
    // Until it is on a port, its device is known all the same.
    shared_.route.from.device = context.device().index();
    nic_.segment().failures[index_.get()].state = engine::Failure::State::kNone;
  }
  ~QpEntry() { meters_.close(shared_); }

  engine::QpContext& shared() const { return shared_; }
  diag::Tally& tally() const { return tally_; }
  QueueNumber number() const { return index_.number(); }

  void publish(engine::Attendee& attendee) {
    shared_.qpn = number();
    shared_.attendee = &attendee;
  }
  void stop() {
    shared_.state = IBV_QPS_RESET;
    nic_.quiesce();
  }
  void withdraw() {
    shared_.qpn = QueueNumber{0};
    shared_.attendee = nullptr;
  }

 private:
  engine::Nic& nic_;
  Quota quota_;
  engine::Nic::TableIndex index_;
  engine::QpContext& shared_;
  inspect::Meters& meters_;
  diag::Tally& tally_;
};

}  // namespace uroce::verbs
