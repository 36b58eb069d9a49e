// One of the parts into which a process's packets are dealt by QP number. Each has its own sockets, timers, lock and
// thread, so that none waits for another. The first uses the engine thread.
#pragma once

#include "engine/transport.h"
#include "transport/roce/connections.h"
#include "transport/roce/watch.h"

namespace uroce::roce {

class WireShard : Immovable {
 public:
  WireShard(engine::Engine& engine, engine::Shard shard, const link::Port& port, Duration linger);
  ~WireShard() {
    if (own_thread_) own_thread_->stop();
  }

  // From ibv_poll_cq and ibv_req_notify_cq.
  void drive() noexcept;
  void note_poll(bool found) noexcept { watch_.note_poll(found); }
  void before_sleep() noexcept;
  // False if nothing that it has sent awaits an answer. Else brings `until` forward to its next timer.
  bool prepare_to_doze(Instant& until) noexcept;

  // Under a UD QP's own shard lock.
  bool has_room_for(const engine::QpContext& qp, const engine::SendWqe::Datagram& datagram) noexcept;
  void send_datagram(const engine::QpContext& qp, const engine::SendWqe& entry, Psn psn,
                     mem::LocalBytes& data) noexcept;

  // From its thread.
  void on_alarm();
  // From any.
  void on_peer_change();
  void catch_up();
  void send_acks();
  Instant may_leave_at();
  void send_last_acks(Instant at_latest) noexcept;
  void end_with_last_thread() noexcept { thread_.end_with_last_thread(); }

  // Changes need the control lock.
  link::Inboxes& inboxes() { return inboxes_; }
  unsigned interface_index() const { return interface_.index; }

  // The rest needs this.
  Spinlock& lock() const { return lock_; }
  link::Outbox& outbox() { return outbox_; }
  Connections& connections() { return connections_; }
  // After a post.
  void run(Connections::Connection& connection) noexcept;
  // Returns the number of packets that it has sent.
  size_t finish_turn();

 private:
  void on_readable();
  void take_over() noexcept;
  bool serve();
  bool may_ack_after_reply(const Connections::Connection& connection) const;
  bool may_gather(const Connections::Connection& connection) const;
  void keep_timers();

  engine::Engine& engine_;
  Spinlock& lock_;
  Duration linger_;
  std::unique_ptr<progress::EngineThread> own_thread_;
  progress::EngineThread& thread_;
  link::Interface interface_;
  link::Inboxes inboxes_;
  link::Outbox outbox_;
  Connections connections_;
  Watch watch_;
  Instant last_full_batch_at_{};
};

}  // namespace uroce::roce
