// What packets from a hand-made peer on loopback can and cannot do to a QP.
#include <linux/sock_diag.h>
#include <malloc.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "cm/peer.h"
#include "link/socket_address.h"
#include "proto/cm_message.h"
#include "proto/icrc.h"
#include "proto/packet.h"
#include "support/side.h"
#include "wire/counters.h"

namespace uroce::test {
namespace {

using proto::Packet;

constexpr uint32_t kTheirQpn = 0x4242;
constexpr uint32_t kPsn = 0x100;

// 127.100.0.x is no address of uroce's, so --netdev lo takes it for another host.
proto::Gid host(uint8_t number) { return proto::Gid::from_ipv4(std::array<uint8_t, 4>{127, 100, 0, number}); }
const proto::Gid kOurs = proto::Gid::from_ipv4(std::array<uint8_t, 4>{127, 0, 0, 1});

class Stranger {
 public:
  explicit Stranger(uint8_t number)
      : address_(host(number)), socket_(link::bound_udp_socket({address_, proto::kRocePort, 0})) {
    link::set_option(socket_, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
  }

  std::vector<std::byte> sealed(const Packet& packet, size_t payload_bytes) const {
    std::vector<std::byte> bytes(proto::packet_bytes(packet.info(), payload_bytes));
    std::fill_n(proto::encode(packet, payload_bytes, bytes.data()), payload_bytes, std::byte{0xee});
    seal(bytes);
    return bytes;
  }
  void seal(std::span<std::byte> bytes) const { proto::seal({{address_, kOurs}, proto::kRocePort, 0}, bytes); }
  void send(std::span<const std::byte> bytes) const {
    const link::SocketAddress to{kOurs, proto::kRocePort, 0};
    must(sendto(socket_.get(), bytes.data(), bytes.size(), 0, to.get(), to.size()) < 0 ? -1 : 0, "sendto");
  }
  void send(const Packet& packet, size_t payload_bytes = 0) const { send(sealed(packet, payload_bytes)); }
  void send_cm(const proto::CmMessage& message) const {
    auto bytes = encode(message, Psn{0});
    seal(bytes);
    send(bytes);
  }
  void mark_congestion() const { link::set_option(socket_, IPPROTO_IP, IP_TOS, 3); }

  Packet answer() {
    if (!is_readable(socket_.get(), kPatience)) throw std::runtime_error("no packet came");
    const ssize_t size = recv(socket_.get(), buffer_.data(), buffer_.size(), 0);
    return proto::parse(std::span{buffer_}.first(size - proto::kIcrcBytes)).value();
  }
  // By our own socket, for want of room.
  uint32_t packets_dropped() const {
    std::array<uint32_t, SK_MEMINFO_VARS> memory{};
    socklen_t size = sizeof memory;
    MUST(getsockopt(socket_.get(), SOL_SOCKET, SO_MEMINFO, memory.data(), &size));
    return memory[SK_MEMINFO_DROPS];
  }
  bool hears_nothing() const { return !is_readable(socket_.get(), kQuietTime); }

 private:
  proto::Gid address_;
  Fd socket_;
  std::array<std::byte, proto::kMostPacketBytes> buffer_{};
};

// A QP connected to a stranger, and a region with a guard page on each side.
struct Target {
  explicit Target(const Side& side)
      : pages(map_pages(4 * kPage)), region(side.registered(pages.subspan(kPage, 2 * kPage))), qp(side.new_qp()) {
    side.connect(qp, {std::bit_cast<ibv_gid>(host(1)), kTheirQpn, kPsn});
  }
  Packet request(uint8_t opcode, uint32_t psn = kPsn, uint32_t length = 8) const {
    return {.opcode = opcode,
            .ack_request = true,
            .destination = QueueNumber{qp->qp_num},
            .psn = Psn{psn},
            .address = region.address(),
            .rkey = region.mr->rkey,
            .length = length,
            .swap_or_add = 1};
  }

  std::span<uint8_t> pages;
  Buffer region;
  ibv_qp* qp;
};

constexpr uint8_t kWriteFirst = 0x06, kWriteMiddle = 0x07, kWriteOnly = 0x0a, kReadRequest = 0x0c, kFetchAdd = 0x14,
                  kCnp = 0x81;

void with_stranger(const std::function<void(Side&, Stranger&)>& body) {
  alone([&](Side& side) {
    Stranger stranger{1};
    body(side, stranger);
  });
}

TEST(Strangers, BadPacketsAreCountedAndDropped) {
  with_stranger([](Side& side, Stranger& peer) {
    const Target target{side};
    const auto expect_counted = [](const char* name, uint64_t count) {
      EXPECT_TRUE(eventually([&] { return counter(name) == count; })) << name;
    };
    const auto good = peer.sealed(target.request(kWriteOnly), 8);
    peer.send(std::span{good}.first(13));
    std::vector cut(good.begin(), good.begin() + 20);
    peer.seal(cut);
    peer.send(cut);
    auto reserved = good;
    reserved[0] = std::byte{0x1f};
    peer.seal(reserved);
    peer.send(reserved);
    expect_counted("dropped_malformed", 3);

    auto corrupt = good;
    corrupt[30] ^= std::byte{1};
    peer.send(corrupt);
    expect_counted("dropped_bad_icrc", 1);

    Packet astray = target.request(kWriteOnly);
    astray.destination = QueueNumber{target.qp->qp_num ^ 0x1000};
    peer.send(astray, 8);
    peer.send(target.request(0x20 | kWriteOnly), 8);  // UC.
    expect_counted("dropped_no_qp", 2);

    Stranger{2}.send(target.request(kWriteOnly), 8);
    expect_counted("dropped_wrong_source", 1);

    Packet foreign = target.request(kWriteOnly);
    foreign.pkey = Pkey{0x8005};
    peer.send(foreign, 8);
    ibv_port_attr port{};
    EXPECT_TRUE(eventually([&] { return ibv_query_port(side.context, 1, &port) == 0 && port.bad_pkey_cntr == 1; }));

    EXPECT_TRUE(peer.hears_nothing());
    EXPECT_TRUE(holds(target.pages, Bytes(4 * kPage)));
    peer.send(good);
    EXPECT_EQ(peer.answer().syndrome, proto::AethSyndrome::kAck);
    side.expect_explained("bad-packet");
  });
}

TEST(Strangers, ARequestThatBreaksTheRulesIsNaked) {
  struct Case {
    uint8_t opcode;
    uint32_t length;
    size_t payload_bytes;
    proto::AethSyndrome syndrome;
  };
  using enum proto::AethSyndrome;
  with_stranger([](Side& side, Stranger& peer) {
    for (const Case& bad : {Case{kWriteMiddle, 0, 1024, kInvalidRequest},
                            {kWriteOnly, 8, 16, kInvalidRequest},
                            {kWriteOnly, 16, 8, kInvalidRequest},
                            {kWriteOnly, 2048, 2048, kInvalidRequest},
                            {kWriteFirst, 4096, 512, kInvalidRequest},
                            {kReadRequest, 8, 8, kInvalidRequest},
                            {kWriteFirst, 2 * kPage + 1, 1024, kAccessError},
                            {kReadRequest, 2 * kPage + 1, 0, kAccessError}}) {
      const Target target{side};
      peer.send(target.request(bad.opcode, kPsn, bad.length), bad.payload_bytes);
      const Packet reason = peer.answer();
      EXPECT_EQ(std::tuple(reason.opcode, reason.psn.raw(), reason.payload[0]),
                std::tuple(proto::kReasonOpcode, kPsn, std::byte{'['}));
      const Packet nak = peer.answer();
      EXPECT_EQ(std::tuple(nak.syndrome, nak.psn.raw(), nak.destination.raw()),
                std::tuple(bad.syndrome, kPsn, kTheirQpn));
      EXPECT_EQ(state_of(target.qp), IBV_QPS_ERR);
      EXPECT_TRUE(holds(target.pages, Bytes(4 * kPage)));
    }
  });
}

TEST(Strangers, AGapIsNakedOnceAndDuplicatesAreAnsweredButNotRun) {
  with_stranger([](Side& side, Stranger& peer) {
    const Target target{side};
    for (const uint32_t psn : {kPsn + 1, kPsn + 2}) peer.send(target.request(kFetchAdd, psn));
    const Packet nak = peer.answer();
    EXPECT_EQ(std::pair(nak.syndrome, nak.psn.raw()), std::pair(proto::AethSyndrome::kSequenceError, kPsn));
    EXPECT_TRUE(peer.hears_nothing());
    for (const uint32_t psn : {kPsn, kPsn + 1, kPsn, kPsn + 1}) {
      peer.send(target.request(kFetchAdd, psn));
      EXPECT_EQ(peer.answer().original, psn - kPsn);
    }
    for (int twice = 0; twice < 2; ++twice) {
      peer.send(target.request(kReadRequest, kPsn + 2));
      EXPECT_EQ(peer.answer().payload[0], std::byte{2});
    }
  });
}

// A requester repeats a READ whose answer is late, and the program may have seen it complete before the repeat arrives.
TEST(Strangers, AReadThatIsRepeatedAfterItsRegionHasGoneLeavesTheQpWorking) {
  with_stranger([](Side& side, Stranger& peer) {
    const Target target{side};
    const Buffer source = side.buffer(kPage);
    Packet read = target.request(kReadRequest);
    read.address = source.address();
    read.rkey = source.mr->rkey;
    peer.send(read);
    EXPECT_EQ(peer.answer().payload.size(), 8U);
    MUST(ibv_dereg_mr(source.mr));

    peer.send(read);
    EXPECT_EQ(peer.answer().opcode, proto::kReasonOpcode);
    const Packet nak = peer.answer();
    EXPECT_EQ(std::pair(nak.syndrome, nak.psn.raw()), std::pair(proto::AethSyndrome::kAccessError, kPsn));
    ASSERT_EQ(state_of(target.qp), IBV_QPS_RTS);
    peer.send(target.request(kWriteOnly, kPsn + 1), 8);
    EXPECT_EQ(peer.answer().syndrome, proto::AethSyndrome::kAck);
    EXPECT_EQ(explanations(), "");
  });
}

TEST(Strangers, ARepeatedLongReadWhoseRegionGoesBetweenBurstsLeavesTheQpWorking) {
  constexpr uint32_t kPackets = 16384;
  with_stranger([](Side& side, Stranger& peer) {
    const Target target{side};
    // The flood of responses may crowd an ACK out of our socket.
    const auto write_is_acknowledged = [&](uint32_t psn) {
      return eventually([&] {
        peer.send(target.request(kWriteOnly, psn), 8);
        while (!peer.hears_nothing()) {
          const Packet answer = peer.answer();
          if (answer.psn.raw() == psn && answer.syndrome == proto::AethSyndrome::kAck) return true;
        }
        return false;
      });
    };
    const Buffer source = side.buffer(size_t{kPackets} * 1024);
    Packet read = target.request(kReadRequest, kPsn, source.bytes.size());
    read.address = source.address();
    read.rkey = source.mr->rkey;
    peer.send(read);
    ASSERT_TRUE(write_is_acknowledged(kPsn + kPackets));

    peer.send(read);
    while (peer.answer().payload.empty()) {
    }
    MUST(ibv_dereg_mr(source.mr));
    EXPECT_TRUE(write_is_acknowledged(kPsn + kPackets + 1));
    EXPECT_EQ(state_of(target.qp), IBV_QPS_RTS);
    EXPECT_EQ(explanations(), "");
  });
}

// It asks again only for what its own socket has dropped.
TEST(Strangers, ALongReadIsAnsweredWholeBeforeWhatFollowsIt) {
  constexpr uint32_t kPackets = 16384;
  constexpr uint32_t kMtu = 1024;
  with_stranger([](Side& side, Stranger& peer) {
    const Target target{side};
    const Buffer source = side.buffer(size_t{kPackets} * kMtu);
    source.put(0, pattern(1, source.bytes.size()));
    uint32_t next = 0;
    uint32_t dropped = 0;
    const auto ask = [&] {
      dropped = peer.packets_dropped();
      Packet read = target.request(kReadRequest, kPsn + next, (kPackets - next) * kMtu);
      read.address = source.address() + size_t{next} * kMtu;
      read.rkey = source.mr->rkey;
      if (next != kPackets) peer.send(read);
      peer.send(target.request(kWriteOnly, kPsn + kPackets), 8);
    };
    ask();
    for (uint32_t last_seen = 0;;) {
      if (peer.packets_dropped() != dropped && peer.hears_nothing()) ask();
      const Packet answer = peer.answer();
      const uint32_t place = answer.psn.ahead_of(Psn{kPsn});
      if (place == kPackets && next == kPackets) break;
      if (place > next && std::exchange(last_seen, place) <= next) {
        ASSERT_NE(peer.packets_dropped(), 0U) << "packet " << place << " came before " << next;
        ask();
      }
      last_seen = place;
      if (place != next) continue;
      ASSERT_TRUE(std::ranges::equal(answer.payload, std::as_bytes(source.bytes.subspan(size_t{next++} * kMtu, kMtu))));
      ASSERT_EQ(answer.info().is_last(), next == kPackets);
    }
    EXPECT_EQ(target.region.bytes[0], 0xee);
  });
}

// It knows no probes, as no card does.
TEST(Strangers, GetEveryDatagramAndFewProbes) {
  with_stranger([](Side& side, Stranger& peer) {
    const QpOptions options{.type = IBV_QPT_UD};
    ibv_qp* qp = side.new_qp(options);
    side.connect(qp, side.address_of(qp), options);
    ibv_ah* ah = side.new_ah(std::bit_cast<ibv_gid>(host(1)));
    size_t probes = 0;
    for (int sent = 0; sent < 2000; ++sent) {
      Request{IBV_WR_SEND}.to(ah, kTheirQpn).post(qp);
      side.expect_completion();
      while (peer.answer().opcode == proto::kProbeOpcode) ++probes;
    }
    EXPECT_THAT(probes, testing::AllOf(testing::Gt(0U), testing::Lt(30U)));
  });
}

TEST(Strangers, ADestroyedQpAndAnExitingProcessStillAcknowledgeADuplicate) {
  run_sides({[](Side& side) {
               const Target target{side};
               side.swap(target.request(kWriteOnly));
               side.meet();
               MUST(ibv_destroy_qp(target.qp));
               side.tell('d');
               std::exit(0);
             },
             [](Side& side) {
               Stranger peer{1};
               const Packet write = side.swap(Packet{});
               peer.send(write, 8);
               peer.answer();
               side.meet();
               side.hear<char>();
               peer.send(write, 8);
               EXPECT_EQ(peer.answer().psn.raw(), kPsn);
             }});
}

TEST(Strangers, ACongestionMarkDrawsANoticeAndANoticeIsTaken) {
  with_stranger([](Side& side, Stranger& peer) {
    const Target target{side};
    peer.mark_congestion();
    peer.send(target.request(kWriteOnly), 8);
    const Packet notice = peer.answer();
    EXPECT_EQ(std::tuple(notice.opcode, notice.destination.raw(), notice.congestion_bits, notice.payload.size()),
              std::tuple(kCnp, kTheirQpn, 0x40, 16U));
    peer.send(target.request(kCnp), 16);
    EXPECT_TRUE(eventually([] { return counter("cnp_received") == 1; }));
  });
}

TEST(Strangers, AQpThatFailsInMidMessageFlushesThatReceive) {
  with_stranger([](Side& side, Stranger& peer) {
    ibv_srq* srq = side.new_srq(4);
    ibv_qp* qp = side.new_qp({.srq = srq});
    side.connect(qp, {std::bit_cast<ibv_gid>(host(1)), kTheirQpn, kPsn});
    receive(srq, {side.buffer(kPage).sge(0, kPage)}, 1);
    receive(srq, {}, 2);
    peer.send({.opcode = 0, .ack_request = true, .destination = QueueNumber{qp->qp_num}, .psn = Psn{kPsn}}, 1024);
    peer.answer();
    MUST(move_to(qp, IBV_QPS_ERR));
    side.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    side.expect_completion(IBV_WC_WR_FLUSH_ERR, 1);
    side.expect_no_completion();
  });
}

// Each has the right key and a good ICRC, so it gets as far as its other fields allow.
TEST(Strangers, RandomPacketsNeverTouchMemoryOutsideTheRegion) {
  with_stranger([](Side& side, Stranger& peer) {
    std::mt19937_64 random{7};
    size_t regions_written = 0;
    for (int round = 0; round < 400; ++round) {
      const Target target{side};
      receive(target.qp, {target.region.sge(kPage, kPage)});
      Request{IBV_WR_RDMA_READ, {target.region.sge(2 * kPage - 1500, 1500)}}.post(target.qp);
      const auto near_edge = [&](uint64_t edge) { return edge + (random() % 2 == 0 ? 0 : random() % 17 - 8); };
      const uint64_t received = counter("packets_received");
      for (uint32_t i = 0; i < 4; ++i) {
        const size_t size = std::array{0, 8, 476, 1023, 1024, 1024, 1028}.at(random() % 7);
        Packet packet = target.request(random() % 0x1e, kPsn + i - random() % 4 / 3,
                                       random() % 2 == 0 ? size : near_edge(1024 * (random() % 9)));
        packet.address = near_edge(target.region.address() + 1024 * (random() % 9));
        peer.send(packet, size);
      }
      ASSERT_TRUE(eventually([&] { return counter("packets_received") >= received + 4; }));
      MUST(ibv_destroy_qp(target.qp));
      MUST(ibv_dereg_mr(target.region.mr));
      ASSERT_TRUE(holds(target.pages.first(kPage), Bytes(kPage)) && holds(target.pages.last(kPage), Bytes(kPage)));
      regions_written += holds(target.region.bytes, Bytes(2 * kPage)) ? 0 : 1;
    }
    EXPECT_GT(regions_written, 0U);
  });
}

TEST(Strangers, ABusyPortIsExplained) {
  alone([](Side& side) {
    Fd squatter;
    ASSERT_TRUE(eventually([&] {  // The holder may be a moment in letting go.
      try {
        squatter = link::bound_udp_socket({kOurs, proto::kRocePort, 0});
      } catch (const std::system_error&) {
      }
      return static_cast<bool>(squatter);
    }));
    ibv_qp* qp = side.new_qp();
    EXPECT_THROW(side.connect(qp, {std::bit_cast<ibv_gid>(host(1)), kTheirQpn, kPsn}), std::system_error);
    EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
    side.expect_explained("wire-port", "ibv_modify_qp returned EADDRINUSE");
  });
}

using proto::CmKind;

proto::CmMessage request_for(uint16_t port, uint32_t number) {
  proto::CmMessage request{.kind = CmKind::kReq,
                           .sender = proto::CommId{number},
                           .service = uint64_t{RDMA_PS_TCP} << 16 | port,
                           .qpn = number,
                           .mtu = IBV_MTU_1024};
  write_ip_header({host(1), kOurs, 5000}, request);
  return request;
}

void with_listener(int backlog, const std::function<void(Peer&, Stranger&)>& body) {
  run_peers({[&](Peer& peer) {
    rdma_cm_id* listener = peer.new_id();
    MUST(rdma_bind_addr(listener, Address{"127.0.0.1", 7000}.get()));
    MUST(rdma_listen(listener, backlog));
    Stranger stranger{1};
    body(peer, stranger);
  }});
}

TEST(Strangers, BadCmMessagesAreCountedAndDropped) {
  with_listener(8, [](Peer& peer, Stranger& stranger) {
    // The Q_Key, the base version, the class, and the attribute.
    for (const size_t offset : {12, 20, 21, 37}) {
      auto bytes = encode(request_for(7000, 1), Psn{0});
      bytes.at(offset) ^= std::byte{0x40};
      stranger.seal(bytes);
      stranger.send(bytes);
    }
    stranger.send(proto::qp1_packet(Psn{0}), 100);
    stranger.send(encode(request_for(7000, 1), Psn{0}));
    stranger.send_cm({.kind = CmKind::kRtu, .receiver = proto::CommId{5}});
    EXPECT_TRUE(eventually([] { return counter("cm_unexpected") == 1; }));
    EXPECT_EQ(counter("dropped_malformed"), 5U);
    EXPECT_EQ(counter("dropped_bad_icrc"), 1U);
    expect_cm_explained("cm-message", "127.100.0.1");
    peer.expect_quiet();
    EXPECT_TRUE(stranger.hears_nothing());

    stranger.send_cm(request_for(7001, 1));
    EXPECT_EQ(parse_cm(stranger.answer()).value().reason, proto::CmReason::kInvalidService);
    stranger.send_cm(request_for(7000, 1));
    stranger.send_cm(request_for(7000, 1));
    EXPECT_EQ(parse_cm(stranger.answer()).value().kind, CmKind::kMra);
    peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    peer.expect_quiet();
  });
}

TEST(Strangers, CmMessagesThatComeAsThePortOpensReachNoQp) {
  constexpr uint8_t kRounds = 24;
  // Each round has another sender, since without a filter the kernel picks a socket by the sender's address.
  for (uint8_t round = 0; round < kRounds; ++round) {
    alone([&](Side& side) {
      const Stranger stranger{static_cast<uint8_t>(2 + round)};
      auto bytes = encode(proto::CmMessage{.kind = CmKind::kRtu, .receiver = proto::CommId{5}}, Psn{0});
      stranger.seal(bytes);
      const std::jthread flood{[&](const std::stop_token& stop) {
        while (!stop.stop_requested()) stranger.send(bytes);
      }};
      const Target target{side};
      side.expect_no_completion();
      EXPECT_THAT(explanations(), testing::Not(testing::HasSubstr("[peer-absent]")));
    });
  }
}

TEST(Strangers, AFloodOfRequestsStopsAtTheBacklog) {
  with_listener(4, [](Peer& peer, Stranger& stranger) {
    uint32_t sent = 0;
    const auto heap_after = [&](int bursts) {
      for (int burst = 0; burst < bursts; ++burst) {
        for (int count = 0; count < 100; ++count) stranger.send_cm(request_for(7000, ++sent));
        EXPECT_TRUE(eventually([&] { return counter("cm_backlog_full") == sent - 4; }));
      }
      return static_cast<long>(mallinfo2().uordblks);
    };
    const long early = heap_after(1);
    EXPECT_LT(heap_after(200) - early, 32 << 10);
    expect_cm_explained("cm-backlog", "port 7000");
    for (int taken = 0; taken < 4; ++taken) peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    peer.expect_quiet();
    stranger.send_cm(request_for(7000, sent));
    peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  });
}

}  // namespace
}  // namespace uroce::test
