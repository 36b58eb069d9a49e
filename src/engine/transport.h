// What carries out a send queue, and the parts of that which do not depend on how bytes travel.
#pragma once

#include <optional>

#include "engine/engine.h"
#include "engine/retry.h"
#include "engine/send_queue.h"
#include "proto/packet.h"

namespace uroce::engine {

// Every call needs the QP's shard lock.
class Transport {
 public:
  // Does all that can be done now, and arranges for the rest.
  virtual void run() noexcept = 0;
  // Forgets the requests that are under way. Must precede destruction.
  virtual void stop() noexcept = 0;
  virtual bool under_way() const = 0;
  virtual Psn next_psn() const = 0;
  virtual void start_at(Psn psn) = 0;

 protected:
  ~Transport() = default;
};

// Lets a UD QP, whose every message has its own destination, use the wire for some.
class DatagramWire {
 public:
  enum class Choice : uint8_t { kSharedMemory, kWire, kNotYet };
  // True if it was lately, so that there is no need to look among our own user's processes.
  virtual bool is_other_users(PeerId peer_id) noexcept = 0;
  // Completes the datagram's route.
  virtual Choice choose(const QpContext& qp, SendWqe::Datagram& datagram, const Process* local_target) noexcept = 0;
  virtual void send(const QpContext& qp, const SendWqe& entry, Psn psn, mem::LocalBytes& data) noexcept = 0;

 protected:
  ~DatagramWire() = default;
};

// A change of a key, a copy within this process, or a request that was decided at the post. It is done only once no
// peer is still using what it withdrew.
class LocalOperation {
 public:
  struct Result {
    ibv_wc_status status;
    Status cause;
  };
  // Empty while it has to wait.
  std::optional<Result> attempt(Engine& engine, const QpContext& qp, SendWqe& entry);
  void abandon() { grace_.reset(); }

 private:
  std::optional<Grace> grace_;
};

// Explains the failure, if that is still to do, and changes the QP's state. The caller completes the entry,
// with the status that this gives.
[[gnu::cold, gnu::noinline]] ibv_wc_status fail_send(const Process& self, QpContext& qp, const SendWqe& entry,
                                                     ibv_wc_status status, Status cause) noexcept;

[[gnu::cold, gnu::noinline]] void warn_of_endless_wait(const QpContext& qp, const SendWqe& entry) noexcept;

[[gnu::cold, gnu::noinline]] Status out_of_rnr_retries(const QpContext& qp) noexcept;
// How long the QP waits for an answer, and why. `least` is the floor of its timeout.
[[gnu::cold]] std::string describe_timeout(const QpContext& qp, Duration least = {});

// Under --chaos.
[[gnu::cold, gnu::noinline]] void note_overtaking(const QpContext& qp, const SendWqe& earlier,
                                                  const SendWqe& later) noexcept;

// Call when nothing is under way any more.
void report_if_drained(const Process& self, QpContext& qp) noexcept;

inline uint8_t datagram_opcode(const SendWqe& entry) {
  return proto::opcode_for(proto::Service::kUd, proto::Kind::kSend, proto::kOnly,
                           entry.info().immediate ? proto::kImm : 0);
}

inline uint32_t qkey_to_send(const QpContext& qp, const SendWqe& entry) {
  constexpr uint32_t kUseOwn = 1U << 31;
  return (entry.datagram().qkey & kUseOwn) != 0 ? qp.attr.qkey : entry.datagram().qkey;
}

}  // namespace uroce::engine
