// One attempt at an SRD or UD request of an EFA: its own checks, the choice of the way, and through shared memory the
// target's answer. Needs the lock of the QP's wire shard.
#pragma once

#include "transport/srd/request.h"
#include "transport/srd/service.h"

namespace uroce::srd {

struct Limits {
  uint32_t largest_send;
  uint32_t largest_rdma;
};

class Delivery : Immovable {
 public:
  Delivery(Service& service, const engine::QpContext& qp, engine::Initiator& own, Limits limits)
      : service_(service), qp_(qp), own_(own), limits_(limits) {}

  // `state` is kept between the attempts of one request. The caller ends the epoch once it has completed that.
  Answer attempt(engine::SendWqe& wqe, Request& state, engine::EpochGuard& epoch) noexcept;
  // Whether a request has ever been answered from there.
  bool has_reached(const engine::Route& route) const {
    return route.is_local() && (devices_reached_ >> route.to.device & 1) != 0;
  }

 private:
  // What the compiler may know of a WQE in a specialised copy of the code.
  struct Work {
    engine::SendWqe& wqe;
    uint8_t opcode;
    uint32_t length;
    size_t sge_count;

    const engine::OpcodeInfo& info() const { return engine::kOpcodes[opcode]; }
  };

  [[gnu::flatten, gnu::noinline]] Answer attempt_simple_send(engine::SendWqe& wqe, Request& state,
                                                             engine::EpochGuard& epoch) noexcept;
  [[gnu::flatten, gnu::noinline]] Answer attempt_any(engine::SendWqe& wqe, Request& state,
                                                     engine::EpochGuard& epoch) noexcept;
  Answer attempt(Work work, Request& state, engine::EpochGuard& epoch);
  Answer deliver(engine::Process& process, Work work, Request& state, mem::LocalBytes& data, engine::EpochGuard& epoch);

  Service& service_;
  const engine::QpContext& qp_;
  engine::Initiator& own_;
  Limits limits_;
  ProcessId last_process_ = ProcessId::kNone;
  engine::QpView last_qp_{};  // Of that process.
  uint16_t devices_reached_ = 0;
};

}  // namespace uroce::srd
