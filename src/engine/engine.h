// This process's share of the device: its shared memory, its thread, and its dealings with peers.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "engine/grace.h"
#include "engine/key_table.h"
#include "engine/qp_numbers.h"
#include "mem/move/shared_pages.h"
#include "mem/shared_files.h"
#include "profile/settings.h"

namespace uroce::engine {

// How long a producer may take over its next step before the owner asks whether it has been stopped.
inline constexpr std::chrono::milliseconds kPatienceWithProducer{20};

// Lock order: control, a shard, a wire shard, a copy ring, a CQ, a receive queue. The data path never takes the
// control lock.
class Engine : Immovable {
 public:
  struct Options {
    MemoryChoice memory = MemoryChoice::kCopy;
    Duration early_resend{};
    Duration min_ack_timeout{};
    bool send_completes_first = true;
    bool datagram_read_ahead = true;
    bool is_efa = false;  // Its queue entries have less room for QP numbers and keys.
  };
  // These run on the engine thread, but for the last two.
  struct Handlers {
    std::function<void()> on_alarm;        // Without the control lock.
    std::function<void()> on_peer_change;  // The same.
    std::function<void()> on_control_alarm;
    std::function<void()> on_death_inside;  // An initiator may have left work half done.
    std::function<void(PeerId)> on_new_peer_id;
    std::function<void(const RemoteAccess&)> on_access = [](const RemoteAccess&) {};
  };

  Engine(ControlMutex& control, const Options& options, Handlers handlers);
  ~Engine();
  // Peers can reach us from then on.
  void start(bool wants_wire);

  const Options& options() const { return options_; }
  // Whether other users can find this process.
  bool has_host_name() const { return has_host_name_; }
  ControlMutex& control() { return control_; }
  Process& self() { return self_; }
  shm::Header& header() const { return self_.header(); }
  shm::Heap& heap() { return heap_; }
  KeyTable& keys() { return keys_; }
  mem::SharedPages& pages() { return pages_; }
  mem::SharedFiles& files() { return files_; }
  Peers& peers() { return peers_; }
  RingReaders& rings() { return rings_; }
  Shards& shards() { return shards_; }
  progress::EngineThread& progress() { return progress_; }
  Spinlock& lock_of(Shard shard) { return shards_.lock_of(shard); }
  const QpTable& qps() const { return qps_; }

  // Null unless the CQE names a queue that completes on that CQ.
  ReceiveQueue* receive_queue_for(const shm::ReceiveCqe& cqe, const CompletionQueue& cq) const noexcept {
    if (cqe.xrc_srq != 0) return xrc_queues_.find(cqe.xrc_srq);
    const QpContext* qp = qps_.find(cqe.qp);
    if (qp == nullptr || qp->recv_cq != &cq) return nullptr;
    return (cqe.wc_flags & shm::ReceiveCqe::kTookNoReceive) != 0 ? qp->unsolicited_writes : qp->receives;
  }

  // Has the engine thread call an object's handler by then, or sooner.
  void handle_events_by(Instant when, QpId qp) noexcept {
    handle_events_by(when, Subject::kQp, static_cast<uint32_t>(qp));
  }
  void handle_events_by(Instant when, CqId cq) noexcept {
    handle_events_by(when, Subject::kCq, static_cast<uint32_t>(cq));
  }

  // By a fault.
  bool is_unplugged(Endpoint port) const { return unplugged_[port.device][port.port]; }
  void set_unplugged(Endpoint port, bool unplugged) { unplugged_[port.device][port.port] = unplugged; }

  Grace begin_grace(Scope scope) { return {self_, peers_, rings_, scope}; }

  // The rest needs the control lock.

  // The same as handle_events_by, but not sooner.
  void remind(QpId qp, Instant when) { remind(Subject::kQp, static_cast<uint32_t>(qp), when); }
  void remind(CqId cq, Instant when) { remind(Subject::kCq, static_cast<uint32_t>(cq), when); }

  // The CQs or the SRQs, by their ids.
  template <class Id>
  struct Objects {
    IndexPool ids{1, (1 << 28) - 1, 0};
    IdTable<Id, EventHandler> handlers;
  };
  Objects<CqId>& cqs() { return cqs_; }
  Objects<SrqId>& srqs() { return srqs_; }
  template <class Id>
  class Entry : Immovable {
   public:
    Entry(Objects<Id>& objects, EventHandler* handler)
        : objects_(objects), id_(static_cast<Id>(objects.ids.take().value())) {
      objects.handlers.set(id_, handler);
    }
    ~Entry() {
      stop_events();
      objects_.ids.give_back(static_cast<uint32_t>(id_));
    }
    Id get() const { return id_; }
    void stop_events() { objects_.handlers.set(id_, nullptr); }

   private:
    Objects<Id>& objects_;
    Id id_;
  };

  // A QP's number and its entry in the shared table. Peers find it once its context has been published.
  class QpEntry : Immovable {
   public:
    QpEntry(Engine& engine, uint8_t device, ibv_qp_type type, size_t wire_shard = 0);
    ~QpEntry();
    QpContext& context() { return *context_; }
    const QpContext& context() const { return *context_; }
    // Nobody finds it any more. Those who had are waited for first.
    void withdraw();

   private:
    Engine& engine_;
    QpId id_;
    std::optional<QpContext> context_;
  };
  QpNumbers& qp_numbers() { return qp_numbers_; }
  const std::vector<PeerId>& peer_ids() const { return qp_numbers_.peer_ids(); }
  const shm::HostName& host_name(PeerId own) const { return host_names_.at(own); }

  // An XRC SRQ's number. Requests find the SRQ from publish() until withdraw().
  class XrcEntry : Immovable {
   public:
    XrcEntry(Engine& engine, ReceiveQueue& queue);
    ~XrcEntry();
    QueueNumber number() const { return number_; }
    void publish(XrcdId xrcd, const Inbox& inbox) { entry_->write({xrcd, number_, inbox}); }
    void withdraw() { entry_->clear(); }

   private:
    Engine& engine_;
    QueueNumber number_{0};
    shm::Sealed<shm::XrcSrq>* entry_ = nullptr;
  };

  ChannelId add_channel(const EventCounter& counter);
  void remove_channel(ChannelId channel);
  shm::MulticastMember& multicast_member(uint32_t index) { return multicast_.entry(index); }

  // When this returns, no thread of any process is using what was revoked before the call. It lets go of the control
  // lock if that takes time, so the engine thread may not call it.
  void synchronize(Scope scope, std::string_view what_waits);
  // Spares the first request the wait, and fails now if we lack the descriptors. Lets go of the control lock
  // meanwhile, and gives up on a process that cannot be reached.
  void await_contact(PeerId peer_id);
  // Makes this process and the others that use multicast known to each other. May let go of the control lock.
  void take_part_in_multicast();
  // Handles now the deaths inside that the engine thread has yet to notice. Call with no queue locked.
  void reap_dead_peers();
  // Runs `work` while neither a peer nor our engine thread touches our memory. Runs nothing if one will not let go.
  void with_peers_paused(const std::function<void()>& work);

 private:
  shm::Identity own_identity() const;
  Process::Files own_files() const;
  std::vector<int> files_for_peers() const;
  PeerId take_peer_id();

  void handle_events_by(Instant when, Subject subject, uint32_t id) noexcept {
    self_.mark_pending(subject, id);
    progress_.wake_by(when);
  }
  void remind(Subject subject, uint32_t id, Instant when);
  void on_note(Peers::Delivery& delivery);
  void on_peer_change();
  void on_control_alarm();
  void handle_events_of(Subject subject, uint32_t id);
  void handle_pending_events();

  ControlMutex& control_;
  Options options_;
  Handlers handlers_;
  shm::Listener listener_;
  bool has_host_name_ = static_cast<bool>(listener_.host_name.listener);
  std::map<PeerId, shm::HostName> host_names_;
  Fd memory_file_;
  Mapping canary_;
  mem::SharedPages pages_;
  progress::EngineThread progress_;
  Shards shards_;
  OwnSide own_;
  Process self_;
  shm::Lifeline::Holder lifeline_{};
  shm::Heap heap_;
  mem::SharedFiles files_;
  KeyTable keys_;

  shm::TableOwner<SharedQp> shared_qps_;
  shm::TableOwner<shm::Sealed<shm::Failure>> failures_;
  shm::TableOwner<shm::Sealed<shm::XrcSrq>> xrc_srqs_;
  shm::TableOwner<shm::MulticastMember> multicast_;
  QpNumbers qp_numbers_;
  QpTable qps_;
  Objects<CqId> cqs_;
  Objects<SrqId> srqs_;
  IndexPool xrc_indexes_;
  IdTable<uint16_t, ReceiveQueue> xrc_queues_;
  Spinlock channels_lock_;  // Keeps a channel's descriptor open while the engine thread lends it.
  std::unordered_map<ChannelId, bool> channels_lent_ UROCE_GUARDED_BY(channels_lock_);
  IndexPool channel_indexes_{1, kChannelIndexes - 1, 0};
  uint32_t channels_made_ = 0;
  std::set<std::tuple<Instant, Subject, uint32_t>> reminders_;
  Fd multicast_name_;
  std::array<std::array<std::atomic<bool>, 256>, kMaxDevices> unplugged_{};

  RingReaders rings_;
  Peers peers_;
  bool peer_has_left_ = false;  // The engine thread's.
};

}  // namespace uroce::engine
