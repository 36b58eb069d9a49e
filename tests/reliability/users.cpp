// Several users on one host, and programs that change theirs.
#include "support/users.h"

#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "cm/peer.h"
#include "reliability/common.h"

namespace uroce::test {
namespace {

// The log is a file of /proc/self, which setuid closes to us.
std::string explanations_after_setuid() {
  prctl(PR_SET_DUMPABLE, 1);
  return explanations();
}

void expect_unanswered(const Link& link) {
  Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
  link.expect_completion(IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Users, TwoTalkWithNoOptionAndSoDoesRoot) {
  for (const uid_t first : {kOneUser, uid_t{0}})
    run_processes({as_user(first, link_and_work), as_user(kAnotherUser, link_and_work)});
}

TEST_F(Users, AServerThatOpenedTheDeviceAsRootServesAnyOtherUser) {
  for (const uid_t client : {kOneUser, kAnotherUser}) {
    run_processes({as_user(0,
                           [](Side& side) {
                             MUST(setuid(kOneUser));
                             link_and_work(side);
                           }),
                   as_user(client, link_and_work)});
  }
}

TEST_F(Users, BothEndsMayCallSetuidAfterOpeningTheDevice) {
  const auto body = [](Side& side) {
    MUST(setuid(kOneUser));
    side.meet();
    link_and_work(side);
  };
  run_sides({body, body});
}

TEST_F(Users, AServerMayCallSetuidBeforeOpeningTheDevice) {
  run_processes({working_after([] { MUST(setuid(kOneUser)); }), as_user(kOneUser, link_and_work)});
}

TEST_F(Users, AWorkerOfARootServerMayCallSetuidAndOpenTheDeviceAfresh) {
  run_processes({[](const Lines& lines) {
                   const Side of_the_parent{lines};
                   if (const pid_t worker = fork(); worker != 0) _exit(status_of(worker) == 0 ? 0 : 1);
                   as_user(kOneUser, link_and_work)(lines);
                 },
                 as_user(kOneUser, link_and_work)});
}

TEST_F(Users, OneEndThatCallsSetuidAloneIsToldWhatToChange) {
  run_sides({[](Side& side) {
               MUST(setuid(kOneUser));
               expect_unanswered(link_up(side, {.timeout = 10}, 1));
               EXPECT_THAT(explanations_after_setuid(), testing::HasSubstr("call setuid in both, or in neither"));
             },
             [](Side& side) { link_up(side, {}, 2); }});
}

constexpr uint16_t kCommonPort = 7471;

// Tells the first process when it listens, and then whether a client has come.
std::function<void(const Lines&)> server_of(uid_t user) {
  return [user](const Lines& lines) {
    become(user);
    const Peer server{lines};
    rdma_cm_id* id = server.new_id();
    MUST(rdma_bind_addr(id, Address{"0.0.0.0", kCommonPort}.get()));
    MUST(rdma_listen(id, 1));
    lines.meet();
    ASSERT_TRUE(eventually([&] { return lines.has_news() || is_readable(server.channel->fd, 0ms); }));
    if (lines.has_news()) return;
    server.accept_one();
    lines.tell(user);
    lines.await_end();
  };
}

TEST_F(Users, EachMayListenOnOnePortAndAClientGetsItsOwnUsersServerThenRoots) {
  for (const auto& [client, second_server, reached] :
       {std::array<uid_t, 3>{kOneUser, kAnotherUser, kOneUser}, {kOneUser, 0, kOneUser}, {kThirdUser, 0, 0}}) {
    run_processes({[client = client, reached = reached](const Lines& lines) {
                     become(client);
                     lines.meet(0), lines.meet(1);
                     Peer{lines}.connect_to(kCommonPort);
                     EXPECT_EQ(lines.hear<uid_t>(reached == kOneUser ? 0 : 1), reached);
                   },
                   server_of(kOneUser), server_of(second_server)});
  }
}

TEST_F(Users, AClientIsToldWhenTwoOtherUsersListenOnItsPort) {
  run_processes({[](const Lines& lines) {
                   become(kThirdUser);
                   lines.meet(0), lines.meet(1);
                   const Peer client{lines};
                   rdma_cm_id* id = client.resolved(kCommonPort);
                   add_qp(id);
                   MUST(rdma_connect(id, nullptr));
                   client.expect(RDMA_CM_EVENT_REJECTED, 8);
                   expect_cm_explained("cm-no-listener", "users 60001 and 60002 each do");
                 },
                 server_of(kOneUser), server_of(kAnotherUser)});
}

TEST_F(Users, AWorkerThatCallsSetuidListensAsItsNewUser) {
  run_processes({[](const Lines& lines) {
                   Peer{lines}.resolved(1);
                   if (const pid_t worker = fork(); worker != 0) _exit(status_of(worker) == 0 ? 0 : 1);
                   become(kOneUser);
                   const Peer server{lines};
                   server.listener();
                   server.accept_one();
                   lines.part();
                 },
                 [](const Lines& lines) {
                   become(kOneUser);
                   Peer{lines}.connect_to(lines.hear<uint16_t>());
                   lines.part();
                 }});
}

// Listens under a name of kOneUser's until the other process ends. It must be called, and told nothing.
std::function<void(const Lines&)> impostor(const std::string& name) {
  return [name](const Lines& lines) {
    become(kAnotherUser);
    const int listener = take_socket(kOneUser, name);
    lines.meet();
    lines.await_end();
    int calls = 0;
    for (; is_readable(listener, 0ms); ++calls) {
      char byte = 0;
      EXPECT_EQ(recv(accept(listener, nullptr, nullptr), &byte, 1, MSG_DONTWAIT), 0);
    }
    EXPECT_GT(calls, 0);
  };
}

TEST_F(Users, OneWhoPosesAsAPeerIsToldNothing) {
  run_processes({impostor("200"), [](const Lines& lines) {
                   lines.meet();
                   become(kOneUser);
                   const Side side{lines};
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, {side.address_of(qp).gid, 200 << 16 | 2, 0}, {.timeout = 10});
                   Request{IBV_WR_SEND, {side.buffer(8).sge(0, 8)}}.post(qp);
                   side.expect_completion(IBV_WC_RETRY_EXC_ERR);
                 }});
}

TEST_F(Users, OneWhoPosesAsThePortsHolderIsToldNothing) {
  run_processes({impostor("port-4791-v4"), [](const Lines& lines) {
                   lines.meet();
                   become(kOneUser);
                   setenv("UROCE_TRANSPORT", "wire", 1);
                   const Side side{lines};
                   ibv_qp* qp = side.new_qp();
                   EXPECT_THROW(side.connect(qp, side.address_of(qp)), std::system_error);
                   EXPECT_THAT(explanations(), testing::HasSubstr("another user"));
                 }});
}

TEST_F(Users, MemoryPlantedInPlaceOfTheLaunchersIsNotTouched) {
  const int planted = shmget(IPC_PRIVATE, 1 << 30, IPC_CREAT | SHM_NORESERVE | 0666);
  shmid_ds status{};
  MUST(shmctl(planted, IPC_STAT, &status));
  // Its creator is root, and the process below is neither root nor launched by root.
  run_processes({[&](const Lines& lines) {
    setenv("UROCE_LEDGER", (std::to_string(planted) + ".60001.0").c_str(), 1);
    MUST(setuid(kAnotherUser));
    prctl(PR_SET_DUMPABLE, 1);
    const Side side{lines};
  }});
  MUST(shmctl(planted, IPC_STAT, &status));
  EXPECT_EQ(status.shm_atime, 0);
  shmctl(planted, IPC_RMID, nullptr);
}

}  // namespace
}  // namespace uroce::test
