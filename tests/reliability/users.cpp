// Several users on one host, and programs that change theirs.
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "cm/peer.h"
#include "reliability/common.h"

namespace uroce::test {
namespace {

constexpr uid_t kOneUser = 60'001;
constexpr uid_t kAnotherUser = 60'002;

// Nobody else has port 4791 in a network namespace of the test's own.
class Users : public testing::Test {
  void SetUp() override {
    if (std::ifstream map{"/proc/self/uid_map"};
        geteuid() != 0 || std::string(std::istreambuf_iterator<char>{map}, {}).find("4294967295") == std::string::npos)
      GTEST_SKIP() << "only the real root can act as other users";
    if (unshare(CLONE_NEWNET) != 0) GTEST_SKIP() << "a network namespace cannot be made here";
    ASSERT_EQ(std::system("PATH=$PATH:/usr/sbin:/sbin ip link set lo up"), 0);
  }
};

// The log is a file of /proc/self, which setuid closes to us.
std::string explanations_after_setuid() {
  prctl(PR_SET_DUMPABLE, 1);
  return explanations();
}

void become(uid_t user) {
  MUST(setuid(user));
  MUST(prctl(PR_SET_DUMPABLE, 1));  // As if it had been started as that user.
}

std::function<void(const Lines&)> as_user(uid_t user, const SideBody& body) {
  return [=](const Lines& lines) {
    become(user);
    Side side{lines};
    body(side);
    side.part();
  };
}

void expect_unanswered(const Link& link) {
  Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
  link.expect_completion(IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Users, TwoHaveTheirOwnDevicesAndCannotReachEachOther) {
  const auto body = [](uint64_t seed) {
    return [seed](Side& side) {
      const Link link = link_up(side, {.timeout = 10}, seed);
      expect_unanswered(link);
      link.expect_explained("peer-absent", "as one user");
      link.meet();
      EXPECT_TRUE(holds(link.local.bytes, pattern(seed, kLinkBytes)));
      ibv_qp* qp = side.new_qp();
      side.connect(qp, side.address_of(qp));
      Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.local.remote()}.post(qp);
      side.expect_completion();
    };
  };
  run_processes({as_user(kOneUser, body(1)), as_user(kAnotherUser, body(2))});
  run_processes({as_user(0, body(1)), as_user(kAnotherUser, body(2))});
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

TEST_F(Users, AClientOfARootServerIsToldWhatToChange) {
  run_processes({[](const Lines& lines) {
                   const Peer server{lines};
                   server.listener();
                   lines.part();
                   server.expect_quiet();
                 },
                 [](const Lines& lines) {
                   become(kOneUser);
                   const Peer client{lines};
                   rdma_cm_id* id = client.resolved(lines.hear<uint16_t>());
                   add_qp(id);
                   MUST(rdma_connect(id, nullptr));
                   client.expect(RDMA_CM_EVENT_REJECTED, 8);
                   expect_cm_explained("cm-no-listener", "another user does, so run both ends as one");
                 }});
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
  run_processes({impostor("port-4791-v2"), [](const Lines& lines) {
                   lines.meet();
                   become(kOneUser);
                   setenv("UROCE_TRANSPORT", "wire", 1);
                   const Side side{lines};
                   ibv_qp* qp = side.new_qp();
                   EXPECT_THROW(side.connect(qp, side.address_of(qp)), std::system_error);
                   EXPECT_THAT(explanations(), testing::HasSubstr("another user"));
                 }});
}

TEST_F(Users, AFilePlantedInPlaceOfTheLaunchersIsRefused) {
  std::string path = testing::TempDir() + "uroce-report-60001-XXXXXX";
  const int planted = mkstemp(path.data());
  MUST(fchown(planted, kAnotherUser, kAnotherUser));
  MUST(fchmod(planted, 0666));
  close(planted);
  run_processes({[&](const Lines& lines) {
    setenv("UROCE_LEDGER", path.c_str(), 1);
    Side{lines}.expect_explained("host-resource", "is another user's");
  }});
  unlink(path.c_str());
}

}  // namespace
}  // namespace uroce::test
