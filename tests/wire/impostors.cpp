// What another user of the host cannot do, with messages of their own making.
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "cm/peer.h"
#include "link/user_sender.h"
#include "proto/cm_message.h"
#include "shm/users.h"
#include "support/surroundings.h"
#include "support/users.h"
#include "wire/counters.h"

namespace uroce::test {
namespace {

class Impostors : public Users {};

struct Secrets {
  QpAddress qp;
  Remote region;
};

QueueNumber number_of(const QpAddress& address) { return QueueNumber{address.qpn}; }

// As uroce would send it for a process with that peer id.
void send_as(PeerId claimed, uid_t to_user, const QpAddress& to, proto::Packet packet, size_t payload_bytes) {
  const auto gid = std::bit_cast<proto::Gid>(to.gid);
  packet.destination = number_of(to);
  packet.psn = Psn{to.psn};
  link::UserSender sender{claimed};
  const std::span room = sender.reserve({.header = {gid, gid}, .user = other_user(to_user)}, packet.destination.block(),
                                        proto::packet_bytes(packet.info(), payload_bytes), false);
  std::fill_n(proto::encode(packet, payload_bytes, room.data()), payload_bytes, std::byte{0xee});
  sender.commit();
  sender.flush();
}

PeerId peer_id_of_own(const Side& side) { return QueueNumber{side.new_qp()->qp_num}.peer_id(); }

TEST_F(Impostors, NoMemoryOrDescriptorOfTheOtherUserIsHeld) {
  const auto body = [](Side& side) {
    const Link link = link_up(side, {}, 1);
    Request{IBV_WR_RDMA_READ, {link.local.sge(0, 64)}, link.remote}.post(link.qp);
    link.expect_completion();
    link.meet();
    std::set<ino_t> shared;
    for (const auto& descriptor : std::filesystem::directory_iterator{"/proc/self/fd"}) {
      std::error_code gone;
      const std::string target = read_symlink(descriptor, gone);
      struct stat status {};
      if (target.starts_with("/memfd:uroce-queues") && stat(descriptor.path().c_str(), &status) == 0)
        shared.insert(status.st_ino);
      if (target.ends_with("/mem")) {
        EXPECT_THAT(target, testing::StartsWith("/proc/" + std::to_string(getpid()) + "/"));
      }
    }
    EXPECT_EQ(shared.size(), 1U);
  };
  run_processes({as_user(0, body), as_user(kOneUser, body)});
}

// The first process's QP is connected to the second's, which is of the same user or of another.
TEST_F(Impostors, AThirdUserGetsNowhereEvenWithTheQpNumberThePsnAndTheKey) {
  for (const uid_t peers_user : {kOneUser, kAnotherUser}) {
    run_processes(
        {as_user(kOneUser,
                 [](Side& side) {
                   const Link link = link_up(side, {}, 1);
                   side.tell(Secrets{side.address_of(link.qp), link.local.remote()}, 1);
                   side.tell(link.peer, 1);
                   EXPECT_TRUE(
                       eventually([] { return counter("dropped_wrong_source") + counter("dropped_no_qp") == 2; }));
                   side.meet(1);
                   EXPECT_EQ(counter("packets_received"), 2U);
                   EXPECT_EQ(counter("packets_sent"), 0U);
                   EXPECT_TRUE(holds(link.local.bytes, pattern(1, kLinkBytes)));
                   EXPECT_EQ(state_of(link.qp), IBV_QPS_RTS);
                 }),
         as_user(peers_user, [](Side& side) { link_up(side, {}, 2); }), as_user(kThirdUser, [](Side& side) {
           const auto [qp, region] = side.hear<Secrets>();
           const PeerId real_peer = number_of(side.hear<QpAddress>()).peer_id();
           for (const PeerId claimed : {real_peer, peer_id_of_own(side)}) {
             proto::Packet request{.opcode = 0x0a, .address = region.address, .rkey = region.rkey, .length = 8};
             send_as(claimed, kOneUser, qp, request, 8);
             request.opcode = 0x0c;
             send_as(claimed, kOneUser, qp, request, 0);
           }
           side.meet();
         })});
  }
}

TEST_F(Impostors, ADatagramCannotClaimToBeFromAnotherUsersQp) {
  run_processes({as_user(kOneUser,
                         [](Side& side) {
                           const Link link = link_up(side, {.type = IBV_QPT_UD}, 1);
                           receive(link.qp, {link.local.sge(0, 64)});
                           for (const QpAddress& address : {side.address_of(link.qp), link.peer}) side.tell(address, 1);
                           EXPECT_EQ(side.expect_completion().src_qp, side.hear<uint32_t>(1));
                           EXPECT_TRUE(eventually([] { return counter("dropped_wrong_source") == 2; }));
                           side.expect_explained("peer-address", "which is another user's");
                           side.tell('d');
                         }),
                 as_user(kAnotherUser,
                         [](Side& side) {
                           link_up(side, {.type = IBV_QPT_UD}, 2);
                           side.hear<char>();
                         }),
                 as_user(kThirdUser, [](Side& side) {
                   const auto target = side.hear<QpAddress>();
                   const QueueNumber own{side.new_qp()->qp_num};
                   for (const QueueNumber source : {number_of(side.hear<QpAddress>()), number_of(target), own})
                     send_as(own.peer_id(), kOneUser, target, {.opcode = 0x64, .qkey = kQkey, .source = source}, 8);
                   side.tell(own.raw());
                 })});
}

// Takes the host's name for a peer id. Nothing but questions about who has it may come.
void expect_told_nothing(const Fd& listener, const Lines& lines) {
  lines.await_end();
  while (is_readable(listener.get(), 0ms)) {
    char byte = 0;
    EXPECT_EQ(recv(shm::accept_any_user(listener).get(), &byte, 1, MSG_DONTWAIT), 0);
  }
}

TEST_F(Impostors, OneWhoTakesTheIdOfADeadPeerGetsNoneOfItsPackets) {
  run_processes({as_user(kOneUser,
                         [](Side& side) {
                           const Link link = link_up(side, {.timeout = 10, .retries = 1}, 1);
                           side.await_end();
                           side.swap(link.peer, 1);
                           Request{IBV_WR_SEND, {link.local.sge(0, 8)}}.post(link.qp);
                           side.expect_completion(IBV_WC_RETRY_EXC_ERR);
                           side.expect_explained("no-answer", "it is user 60002's");
                           _exit(testing::Test::HasFailure() ? 1 : 0);
                         }),
                 as_user(kAnotherUser,
                         [](Side& side) {
                           link_up(side, {}, 2);
                           _exit(0);
                         }),
                 [](const Lines& lines) {
                   become(kThirdUser);
                   const auto dead = lines.hear<QpAddress>();
                   shm::HostName name;
                   ASSERT_TRUE(eventually(
                       [&] { return (name = shm::take_host_name(number_of(dead).peer_id())).listener.get() >= 0; }));
                   lines.tell(dead);
                   expect_told_nothing(name.listener, lines);
                 }});
}

// A user's own processes find each other all the same, as they do when other users' jobs have taken all 255.
TEST_F(Impostors, OneWhoHoldsEveryPeerIdOfTheHostStopsNoJobAndGetsNoneOfItsPackets) {
  const auto once_all_are_taken = [](uid_t user, const SideBody& body) {
    return [=](const Lines& lines) {
      lines.meet();
      as_user(user, body)(lines);
    };
  };
  run_processes({[](const Lines& lines) {
                   become(kThirdUser);
                   lines.meet(1);  // That user's process has its id.
                   std::vector<shm::HostName> names;
                   names.reserve(kAllPeerIds.size());
                   for (const PeerId peer_id : kAllPeerIds) names.push_back(shm::take_host_name(peer_id));
                   lines.meet();
                   const auto target = lines.hear<QpAddress>();
                   lines.tell(target, 1);
                   lines.await_end(1);
                   lines.tell('d');
                   expect_told_nothing(names.at(index_of(number_of(target).peer_id()) - 1).listener, lines);
                 },
                 once_all_are_taken(kOneUser,
                                    [](Side& side) {
                                      ibv_qp* qp = side.new_qp();
                                      side.connect(qp, side.address_of(qp));
                                      side.tell(side.address_of(qp));
                                      Request{IBV_WR_RDMA_WRITE}.post(qp);
                                      side.expect_completion();
                                      side.hear<char>();
                                    }),
                 as_user(kAnotherUser, [](Side& side) {
                   side.meet();
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, side.hear<QpAddress>(), {.timeout = 10});
                   Request{IBV_WR_SEND}.post(qp);
                   side.expect_completion(IBV_WC_RETRY_EXC_ERR);
                 })});
}

TEST_F(Impostors, NonsenseAndDescriptorsLeaveNothingBehind) {
  run_processes({as_user(kOneUser,
                         [](Side& side) {
                           const Link link = link_up(side, {}, 1);
                           const auto before = footprint();
                           side.meet();
                           side.meet();
                           EXPECT_TRUE(footprint_falls_to(before));
                           Request{IBV_WR_RDMA_READ, {link.local.sge(0, 64)}, link.remote}.post(link.qp);
                           link.expect_completion();
                         }),
                 as_user(kAnotherUser, [](Side& side) {
                   const QueueNumber target = number_of(link_up(side, {}, 2).peer);
                   const link::UserHello hello{static_cast<uint16_t>(peer_id_of_own(side)), 0};
                   side.meet();
                   for (uint64_t seed = 0; seed < 100; ++seed) {
                     const Fd socket = shm::dial_other_user(target.peer_id(), other_user(kOneUser));
                     const std::array files{STDERR_FILENO};
                     ASSERT_TRUE(seed % 4 == 0 || shm::send_message(socket, shm::bytes_of(hello), files));
                     const Bytes nonsense = pattern(seed, 1 + seed * 10);
                     ASSERT_TRUE(shm::send_message(socket, std::as_bytes(std::span{nonsense}), files));
                     ASSERT_TRUE(is_readable(socket.get(), kPatience)) << "it did not hang up";
                   }
                   side.meet();
                 })});
}

TEST_F(Impostors, ARequestForAConnectionCannotNameAnotherUsersQp) {
  run_processes({[](const Lines& lines) {
                   become(kOneUser);
                   const Peer server{lines};
                   server.listener();
                   const Side side{lines};
                   lines.tell(side.new_qp()->qp_num);
                   EXPECT_TRUE(eventually([] { return counter("dropped_wrong_source") != 0; }));
                   expect_cm_explained("cm-message", "it speaks for a process of another user");
                   server.expect_quiet();
                 },
                 [](const Lines& lines) {
                   become(kAnotherUser);
                   const Peer client{lines};
                   rdma_cm_id* id = client.resolved(lines.hear<uint16_t>());
                   rdma_conn_param param{.qp_num = lines.hear<uint32_t>()};
                   MUST(rdma_connect(id, &param));
                   lines.await_end();
                 }});
}

std::string stat_as(uid_t user) {
  std::string text;
  const std::string command =
      "cd \"$(dirname \"$TEST_UROCE\")\" && setpriv --reuid " + std::to_string(user) + " ./uroce stat";
  FILE* output = MUST(popen(command.c_str(), "r"));
  for (int character = 0; (character = fgetc(output)) != EOF;) text += static_cast<char>(character);
  EXPECT_EQ(pclose(output), 0);
  return text;
}

TEST_F(Impostors, OnlyRootSeesEveryonesProcessesAndBelievesNoNonsense) {
  run_processes({[](const Lines& lines) {
                   const std::string honest = std::to_string(lines.hear<pid_t>(0));
                   const std::string lying = std::to_string(lines.hear<pid_t>(1));
                   EXPECT_THAT(stat_as(0),
                               testing::AllOf(testing::HasSubstr(honest + " wire_tests (generic) of user 60001"),
                                              testing::HasSubstr(lying + " of user 60002 does not answer")));
                   EXPECT_THAT(stat_as(kThirdUser), testing::HasSubstr("No process"));
                 },
                 as_user(kOneUser, [](Side& side) { side.tell(getpid()); }),
                 [](const Lines& lines) {
                   become(kAnotherUser);
                   const Fd listener = shm::listen_as("admin-v2/7");
                   lines.tell(getpid());
                   struct {
                     uint32_t size = 22, is_last = 1;
                     std::array<char, 32 << 10> text{R"({"pid":1,"command":[]})"};
                   } const page;
                   std::vector<Fd> callers;
                   while (!lines.has_news()) {
                     if (!is_readable(listener.get(), 10ms)) continue;
                     shm::send_message(callers.emplace_back(shm::accept_any_user(listener)), shm::bytes_of(page));
                   }
                 }});
}

}  // namespace
}  // namespace uroce::test
