// All that a process shares with its peers. It holds no pointer, and all zeros is empty.
// Any peer may have written garbage on any of it, so each field is sealed, checked or masked where it is used.
// A change here needs a new kLayoutVersion.
#pragma once

#include <infiniband/verbs.h>
#include <sys/uio.h>

#include <array>
#include <atomic>

#include "base/ids.h"
#include "shm/lifeline.h"
#include "shm/pending_set.h"
#include "shm/sealed.h"
#include "shm/table.h"

namespace uroce::shm {

// A process's QPs are dealt among this many locks, so that its threads rarely meet.
inline constexpr size_t kShards = 32;
enum class Shard : uint8_t {};
constexpr size_t index_of(Shard shard) { return static_cast<size_t>(shard); }
using uroce::index_of;

// ---- Keys

enum class KeyKind : uint8_t { kFree, kRegion, kNullRegion, kWindow1, kWindow2, kIndirect };

struct Mkey {
  uint32_t key;
  PdId pd;
  uint32_t access;
  QpId only_qp;  // Of a type 2 window.
  uint64_t iova;
  uint64_t length;
  uint64_t address;  // Once the key is free: since when.
  Offset spans;      // Of an indirect key, its sealed KeyParts.
  uint32_t span_count;
  uint32_t generation;  // So that the seal changes with each grant.
  KeyKind kind;
  uint8_t device;          // For explanations.
  bool needs_cpu_atomics;  // Something other than this process's responders may be doing atomics there.
};

// An indirect key's bytes are those of its parts in turn, as often as its length needs.
struct KeyPart {
  uint64_t iova;
  uint64_t stride;  // Added to the iova at each repetition.
  uint32_t key;
  uint32_t bytes;
};

// ---- Completion queues

// One word, so that arming and raising an event are each one compare-and-swap.
struct alignas(uint64_t) Arming {
  enum Armed : uint8_t { kNo, kForSolicited, kForAny };
  static constexpr uint32_t kCountMask = (1 << 24) - 1;
  uint64_t armed : 2;
  uint64_t is_watched : 1;  // The owner has been told of the unsignalled events.
  uint64_t owed : 13;       // Events that a producer has left for the owner to signal.
  uint64_t raised : 24;
  uint64_t signalled : 24;  // On the channel's descriptor.
};

struct alignas(kCacheLine) SharedCq {
  static constexpr uint32_t kOverflowed = 1;
  static constexpr uint32_t kGarbled = 2;
  std::atomic<uint64_t> cells;  // The base 2 logarithm of their number << 32 | the Offset of their CqCells.
  std::atomic<Arming> arming;
  std::atomic<uint64_t> watched_rings;  // A bit for each CopyRing, by its index modulo 64, that pollers are to serve.
  std::atomic<uint32_t> failure;
  std::atomic<uint32_t> moderation;  // Completions per event, if more than 1.
  std::atomic<uint32_t> held_back;   // Those that have come towards the next event.
};

// The cells follow it. Each is published by one compare-and-swap: lap << 32 | the Offset of a completed RecvWqe.
struct CqCells {
  static constexpr auto kReplaced = static_cast<Offset>(UINT32_MAX);  // In a cell: the CQ has been resized.
  alignas(kCacheLine) std::atomic<uint64_t> tail_hint;
  std::atomic<uint64_t> room_until;  // Spares producers a look at the owner's line.
  alignas(kCacheLine) std::atomic<uint64_t> consumed;
  std::atomic<uint64_t> limit;  // The first position that would overflow the CQ.
};

using ChannelEvents = PendingSet<30>;

struct CqAddress {
  Offset shared;
  CqId id;
  ChannelId channel;
  Offset channel_events;
  bool timestamps;
};

// ---- Receive queues

// Who holds a receive, so that the owner can take it back from the dead.
struct alignas(uint64_t) Claim {
  static constexpr auto kPosted = static_cast<ProcessId>(1);
  ProcessId claimer;
  uint32_t position;
};

struct ReceiveCqe {
  // These are among wc_flags, and are not shown to the program.
  static constexpr uint8_t kSolicited = 0x40;
  static constexpr uint8_t kTookNoReceive = 0x20;  // EFA's unsolicited write.
  static constexpr uint8_t kFromKnownPeer = 0x10;  // On EFA, the QP's PD has an AH for the number in source_lid.
  uint64_t timestamp;
  QpId qp;
  uint32_t byte_len;
  uint32_t immediate;
  uint32_t source_qpn;
  uint16_t source_lid;
  uint16_t xrc_srq;
  uint8_t status;
  uint8_t opcode;
  uint8_t wc_flags;
  uint8_t service_level;
};

struct alignas(kCacheLine) RecvWqe {
  struct Posted {
    uint64_t wr_id;    // Only for explanations.
    QpId claimed_for;  // It outlasts the writing of the CQE, in case the claimer dies before it publishes that.
    Offset upcoming;   // An entry a few places on, for the claimer to prefetch.
    uint32_t sge_count;
  };

  std::atomic<Claim> claim;
  std::atomic<Offset> next;
  uint32_t checksum;  // Of the SGEs, and later of the CQE.
  union {
    Posted posted;
    ReceiveCqe cqe;
  };
  ibv_sge first_sge;  // Any others follow it.
};

// Receives form a chain. A responder claims the first with one compare-and-swap that names its process.
struct ReceiveList {
  alignas(kCacheLine) std::atomic<uint64_t> head;  // Position << 32 | Offset.
  std::atomic<uint32_t> limit;                     // An SRQ's, while armed.
  std::atomic<uint8_t> limit_reached;
  alignas(kCacheLine) std::atomic<uint32_t> posted;
  // Where the program posts through a ring: what it last stored, and how far its engine thread has followed.
  std::atomic<uint32_t> doorbell;
  std::atomic<uint32_t> send_doorbell;  // ConnectX has the two side by side.
  std::atomic<uint32_t> doorbell_followed;
};

// Where a QP's incoming messages go.
struct Inbox {
  Offset list;  // None for a QP that receives nothing.
  PdId pd;
  SrqId srq;
  uint16_t xrc_srq;  // The index of its number.
  CqAddress cq;
};

struct XrcSrq {
  XrcdId xrcd;
  QueueNumber number;
  Inbox inbox;
};

// ---- QPs

// Any process may fail a QP. Garbage, zeros included, reads as the error state.
class QpState {
 public:
  ibv_qp_state load() const noexcept { return decode(word_.load()); }
  operator ibv_qp_state() const noexcept { return load(); }  // NOLINT(google-explicit-constructor)
  void store(ibv_qp_state state) noexcept { word_ = encode(state); }
  bool change(ibv_qp_state from, ibv_qp_state to) noexcept {
    uint32_t expected = encode(from);
    return word_.compare_exchange_strong(expected, encode(to));
  }
  bool is(ibv_qp_state state) const noexcept { return word_.load() == encode(state); }
  bool is_garbage() const noexcept {
    const uint32_t word = word_.load();
    return word != encode(decode(word));
  }

 private:
  static constexpr uint32_t encode(uint32_t state) { return (state + 1) * 0x2545'f401; }
  static constexpr ibv_qp_state decode(uint32_t word) {
    const uint32_t state = (word & 0xff) - 1;
    return state < IBV_QPS_ERR && word == encode(state) ? static_cast<ibv_qp_state>(state) : IBV_QPS_ERR;
  }
  std::atomic<uint32_t> word_;
};

// What a responder needs to know of its QP.
struct QpConfig {
  QpId id;
  uint32_t generation;
  ibv_qp_type type;
  PdId pd;
  Inbox inbox;
  QueueNumber dest_qpn;
  union {
    XrcdId xrcd;
    uint64_t dc_key;
  };
  uint32_t qkey;
  uint32_t access;
  ibv_mtu mtu;
  Offset failure;
  // Of an XRC receive QP, its attributes, which other processes may modify. Of an SRD QP that takes unsolicited writes,
  // the ReceiveList for those.
  Offset extension;
  Pkey pkey;
  Endpoint port;
  Endpoint dest_port;
  uint8_t read_depth;
  uint8_t min_rnr_timer;
  uint8_t odp_caps;
  bool infiniband : 1;
  bool iwarp : 1;
  bool roce_v1 : 1;
  bool unplugged : 1;  // Its port is down by a fault.
  bool audited : 1;    // Its process wants to hear of one-sided requests beforehand.
  bool may_have_rings : 1;
  std::array<uint8_t, 16> dest_gid;
};

// What a QP has taken from its peers, counted by whoever runs the responder.
struct Inflow {
  std::atomic<uint64_t> messages;
  std::atomic<uint64_t> packets;
  std::atomic<uint64_t> bytes;
  std::atomic<uint64_t> bytes_served;
};

struct Failure {
  enum class State : uint8_t { kNone, kWriting, kUnexplained, kExplained };
  uint16_t rule;
  std::array<char, 374> reason;
};

struct alignas(kCacheLine) SharedQp {
  QpState state;
  Sealed<QpConfig> config;

  alignas(kCacheLine) std::atomic<Psn> expected_psn;
  std::atomic<uint8_t> established;
  std::atomic<uint8_t> wire_requested;  // Of a UD QP, by a sender on this host.
  std::atomic<uint8_t> on_wire;         // Its process takes packets for it.
  std::atomic<Failure::State> failure;
  std::atomic<uint32_t> events;           // A bit for each ibv_event_type that the owner has yet to raise.
  std::atomic<uint32_t> handles;          // Of an XRC receive QP, in all processes.
  std::atomic<uint16_t> devices_with_ah;  // On EFA, a bit for each of this host's for which its PD has an AH.
  // Many may send to an SRD QP. The first has `inflow` to itself, and so needs no atomic additions.
  std::atomic<QpBlock> first_sender;
  Inflow inflow;
  alignas(kCacheLine) Inflow inflow_of_others;

  uint64_t total(std::atomic<uint64_t> Inflow::*counter) const { return inflow.*counter + inflow_of_others.*counter; }
};

struct MulticastMember {
  struct Attachment {
    std::array<uint8_t, 16> group;
    QpId qp;
  };
  std::atomic<uint64_t> group_hash;  // Lets a sender pass over other groups quickly.
  Sealed<Attachment> attachment;
};

struct PortCounters {
  std::atomic<uint32_t> bad_pkeys;
  std::atomic<uint32_t> bad_qkeys;
};

// ---- Initiators

// What a system call is about to read: a canary's byte, and the data. Setting the lengths to 0 calls the copy off. Only
// the kernel follows these addresses, and only to read.
using CopySource = std::array<iovec, 2>;

// What one shard of one initiator is touching in this process, so that a revoker knows whom to wait for.
struct alignas(kCacheLine) ReaderEpoch {
  static constexpr uint64_t kInside = 0xa7;
  std::atomic<uint64_t> word;  // Its ProcessId << 32 | a count << 8 | kInside, or 0.
  std::atomic<QpId> qp;
  std::atomic<uint32_t> key;
  std::atomic<uint32_t> xrc_srq;
  // While it holds an atomic claim that may be taken from it: the thread, and the source of the write that is to come.
  std::atomic<pid_t> thread;
  std::atomic<uint32_t> proxied_ticket;  // Whoever clears it carries out that atomic: the owner or the initiator.
  std::atomic<uint32_t> heard_ticket;    // Of the last access that the owner has heard of.
  CopySource source;
};

// Bytes of a key of which an audited process need hear no more.
struct Clearance {
  uint64_t key;
  uint64_t iova;
  uint64_t length;
};

// One copy that an initiator has checked, and leaves for the target to make. The data follows it.
struct RingEntry {
  enum Kind : uint8_t { kWrite, kRead, kPartOfSend, kSend, kWriteWithImmediate };
  struct Fields {
    uint64_t address : 48;
    uint64_t length : 16;
    uint32_t key;
    QpId qp;
    Offset receive;
    uint32_t immediate;
    uint64_t source_qpn : 24;
    uint64_t source_lid : 12;
    uint64_t service_level : 4;
    uint64_t wc_flags : 7;
    uint64_t byte_len : 14;
    uint64_t kind : 3;
  };
  std::atomic<uint64_t> stamp;  // The checksum << 32 | its position, in lines. Changed by a target that refuses it.
  Fields fields;
};

// A part of a long copy, which an initiator offers to its target while it makes the rest.
struct SharedCopy {
  // The stages. In between, it is the id of the thread that is helping.
  static constexpr int32_t kOffered = -0x6f66'6665;
  static constexpr int32_t kMade = -0x6d61'6465;
  static constexpr int32_t kNotMade = 0;
  static constexpr bool is_helper(int32_t stage) { return stage > 0; }
  struct Job {
    uint64_t destination;
    uint32_t length;
    uint32_t to_target;
  };
  std::atomic<int32_t> stage;
  Sealed<Job> job;
  CopySource source;
};

// Filled by one shard of one initiator.
struct CopyRing {
  static constexpr uint32_t kLines = 2048;
  static constexpr uint32_t kLongestCopy = 8 << 10;
  static constexpr uint64_t kOpen = 0;
  static constexpr uint64_t kRevoked = uint64_t{0x7265'766b} << 32;

  // The initiator's: one of the two above | the position before which it has made the copies itself.
  alignas(kCacheLine) std::atomic<uint64_t> control;
  SharedCopy shared_copy;
  // The target's.
  alignas(kCacheLine) std::atomic<uint32_t> served;
  std::atomic<pid_t> server;             // The thread that is serving; negated while its copy cannot be cut short.
  std::atomic<uint64_t> commit_address;  // A server that is about to run this instruction has made its copy.
  std::atomic<uint8_t> missed;           // A poll found the ring revoked, so its CQ needs another event.
  alignas(kCacheLine) std::atomic<uint8_t> attended;  // The engine thread is spinning on it.
  // An entry never wraps: one that begins near the end runs on into the slack.
  alignas(kCacheLine) std::array<std::byte, (kLines + 1) * kCacheLine + kLongestCopy> bytes;
};

// ---- The start of the memory

struct Identity {
  uint64_t version;
  ProcessId id;
  pid_t pid;
  pid_t thread;  // The engine thread, which ends at an exec.
  int arena;     // Its descriptor, or -1.
  uint64_t pid_namespace;
  uint64_t canary;
  bool wants_wire;  // Even from this host.
};

struct Header {
  static constexpr uint32_t kPaused = 0x7061'7573;
  struct alignas(kCacheLine) AtomicClaim {
    std::atomic<uint64_t> holder;  // Its ReaderEpoch's word, with its shard for the low byte.
  };

  Sealed<Identity> identity;
  alignas(kCacheLine) Lifeline lifeline;
  std::atomic<uint32_t> paused;  // While pages move, initiators come back later.
  std::atomic<uint32_t> multicast_members;
  std::atomic<uint8_t> has_foreign_atomics;  // Another process has taken an atomic claim.
  std::array<std::atomic<uint64_t>, kPeerIdCount / 64> multicast_peers;
  alignas(kCacheLine) PendingSet<254> pending_events;
  std::atomic<uint32_t> initiator_died_inside;
  alignas(kCacheLine) std::array<std::atomic<uint32_t>, kPeerIdCount> shards_in_use;  // A bit for each, by peer id.
  std::array<AtomicClaim, 64> atomic_claims;
  std::array<Sealed<Clearance>, 256> clearances;  // By the key's index.

  Table<SharedQp> qps;
  Table<Sealed<Failure>> failures;
  Table<Sealed<Mkey>> keys;
  Table<Sealed<XrcSrq>> xrc_srqs;
  Table<MulticastMember> multicast;
  std::array<std::array<PortCounters, 256>, kMaxDevices> ports;
  std::array<std::array<ReaderEpoch, kShards>, kPeerIdCount> epochs;
  // The heap follows.
};

static_assert(sizeof(Sealed<Mkey>) == kCacheLine && sizeof(RecvWqe) == kCacheLine &&
              sizeof(SharedQp) == 4 * kCacheLine);
static_assert(sizeof(RingEntry) == 40 && sizeof(ReceiveCqe) == 32 && sizeof(Header) < SharedMemory::kFirstChunkBytes);
static_assert(sizeof(ReaderEpoch) == kCacheLine);
static_assert(offsetof(RecvWqe::Posted, claimed_for) == offsetof(ReceiveCqe, qp));
static_assert(std::atomic<Claim>::is_always_lock_free && sizeof(Arming) == sizeof(uint64_t));

}  // namespace uroce::shm
