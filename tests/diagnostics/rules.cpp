// The words of each refusal that no other test looks at.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <thread>

#include "support/surroundings.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

TEST(Rules, OfDevicesAndPorts) {
  alone([](Side& side) {
    ibv_port_attr port{};
    EXPECT_EQ(ibv_query_port(side.context, 2, &port), EINVAL);
    expect_said("port-number", {"the port is 2, phys_port_cnt is 1"});
    __be16 pkey = 0;
    EXPECT_NE(ibv_query_pkey(side.context, 1, 999, &pkey), 0);
    expect_said("pkey-index", {"index is 999"});
    ibv_wc wc{.wc_flags = IBV_WC_GRH};
    ibv_grh header{};
    ibv_ah_attr path{};
    EXPECT_EQ(ibv_init_ah_from_wc(side.context, 1, &wc, &header, &path), -1);
    expect_said("gid-unknown", {"neither an IPv4 nor an IPv6 header"});
  });
}

TEST(Rules, OfTheHost) {
  alone([](Side& side) {
    rlimit files{};
    MUST(getrlimit(RLIMIT_NOFILE, &files));
    const rlimit none{0, files.rlim_max};
    MUST(setrlimit(RLIMIT_NOFILE, &none));
    const int error = refusal(ibv_create_comp_channel(side.context));
    MUST(setrlimit(RLIMIT_NOFILE, &files));
    EXPECT_EQ(error, EMFILE);
    expect_said("host-resource", {"Too many open files"});

    ibv_qp* qp = connected_to_itself(side);
    const pid_t child = fork();
    if (child == 0) _exit(Request{IBV_WR_RDMA_WRITE}.try_post(qp));
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), EINVAL);
    expect_said("inherited-object", {"before this process was forked"});
  });
}

TEST(Rules, OfAPeerThatRunsAnotherVersion) {
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp();
    const uint64_t peer_id = (qp->qp_num >> 16) % 255 + 1;
    const int listener = take_socket(geteuid(), std::to_string(peer_id));
    const std::jthread other_version{[&] {
      const std::array<uint64_t, 2> greeting{0, peer_id};
      if (is_readable(listener, kPatience)) send(accept(listener, nullptr, nullptr), &greeting, sizeof greeting, 0);
    }};
    side.connect(qp, {side.address_of(qp).gid, static_cast<uint32_t>(peer_id << 16 | 1), 0});
    expect_said("peer-refused", {"another version"});
  });
}

TEST(Rules, OfMemory) {
  alone([](Side& side) {
    const auto pages = map_pages(kPage);
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, pages.data(), kPage, 1 << 15)), EINVAL);
    expect_said("unknown-flag", {"access has the unknown bits 0x8000"});
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, pages.data(), kPage, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
    expect_said("access-flags", {"IBV_ACCESS_LOCAL_WRITE"});
    EXPECT_EQ(refusal(ibv_reg_mr_iova(side.pd, pages.data(), 8, 0x1001, 0)), EINVAL);
    expect_said("region-offset", {"the iova is 0x1001"});
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, nullptr, 8, 0)), EFAULT);
    expect_said("region-unmapped", {"mapped at 0x0"});
    ibv_alloc_dm_attr empty{};
    EXPECT_EQ(refusal(ibv_alloc_dm(side.context, &empty)), EINVAL);
    expect_said("device-memory-range", {"the length is 0"});
    ibv_sge pinned = side.registered(pages).sge(0, 8);
    EXPECT_EQ(ibv_advise_mr(side.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &pinned, 1), ENOENT);
    ibv_sge on_demand{pinned.addr, 8, MUST(ibv_reg_mr(side.pd, pages.data(), 4, IBV_ACCESS_ON_DEMAND))->lkey};
    EXPECT_EQ(ibv_advise_mr(side.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, &on_demand, 1), EPERM);
    EXPECT_EQ(ibv_advise_mr(side.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &on_demand, 1), EFAULT);
    expect_said("advice-range", {"without IBV_ACCESS_ON_DEMAND", "lacks IBV_ACCESS_LOCAL_WRITE", "which is 4 bytes"});
  });
}

TEST(Rules, OfQueues) {
  under("generic", "srq_limit_event=false", [](Side& side) {
    EXPECT_EQ(refusal(ibv_create_cq(side.context, 0, nullptr, nullptr, 0)), EINVAL);
    expect_said("cq-size", {"cqe is 0"});
    EXPECT_EQ(refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, 999)), EINVAL);
    expect_said("comp-vector", {"comp_vector is 999"});
    ibv_qp_init_attr no_cq{.qp_type = IBV_QPT_RC};
    EXPECT_EQ(refusal(ibv_create_qp(side.pd, &no_cq)), EINVAL);
    expect_said("bad-argument", {"the CQ is NULL"});

    ibv_srq* srq = side.new_srq(8);
    ibv_srq_attr limit{.srq_limit = 999};
    EXPECT_EQ(ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT), EINVAL);
    expect_said("srq-limit", {"srq_limit is 999"});
    limit.srq_limit = 4;
    EXPECT_EQ(ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT), 0);
    expect_said("srq-limit-event", {"srq_limit 4 has no effect"});

    ibv_qp* qp = connected_to_itself(side);
    ibv_qp_attr migration{.path_mig_state = IBV_MIG_ARMED};
    EXPECT_EQ(ibv_modify_qp(qp, &migration, IBV_QP_PATH_MIG_STATE), EINVAL);
    expect_said("qp-attr-range", {"no alternate path"});
    const ibv_gid group{.raw = {0xff}};
    EXPECT_EQ(ibv_attach_mcast(qp, &group, 0), EINVAL);
    expect_said("multicast-group", {"is RC"});
  });
}

TEST(Rules, OfXrcDomains) {
  alone([](Side& side) {
    ibv_xrcd_init_attr attr{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fileno(MUST(std::tmpfile())), 0};
    EXPECT_EQ(refusal(ibv_open_xrcd(side.context, &attr)), EAGAIN);
    expect_said("xrc-domain-absent", {"no process has a domain"});
    attr.oflags = O_CREAT | O_EXCL;
    MUST(ibv_open_xrcd(side.context, &attr));
    EXPECT_EQ(refusal(ibv_open_xrcd(side.context, &attr)), EINVAL);
    expect_said("xrc-domain", {"O_EXCL is set"});
  });
}

TEST(Rules, OfPosting) {
  alone([](Side& side) {
    const Buffer memory = side.buffer(kPage);
    Request read{IBV_WR_RDMA_READ, {memory.sge(0, 8)}, memory.remote()};
    EXPECT_EQ(read.try_post(connected_to_itself(side, {.read_depth = 0})), EINVAL);
    expect_said("send-read-depth", {"max_rd_atomic"});
    EXPECT_EQ(read.flags(IBV_SEND_INLINE).try_post(connected_to_itself(side)), EINVAL);
    expect_said("send-inline-opcode", {"RDMA_READ has no data"});
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(connected_to_itself(side, {.type = IBV_QPT_UD})), EINVAL);
    expect_said("send-ah", {"wr.ud.ah is NULL"});
  });
}

TEST(Rules, OfDelivery) {
  alone([](Side& side) {
    const Buffer memory = side.buffer(kPage);
    const auto write_fails = [&](ibv_qp* qp, Remote remote, ibv_wc_status status) {
      Request{IBV_WR_RDMA_WRITE, {memory.sge(0, 8)}, remote}.post(qp);
      side.expect_completion(status);
    };
    write_fails(connected_to_itself(side), {memory.address(), memory.mr->rkey ^ 0x1000}, IBV_WC_REM_ACCESS_ERR);
    expect_said("key-unknown", {"names no region or window"});
    write_fails(connected_to_itself(side), side.buffer(kPage, kAllRights, ibv_alloc_pd(side.context)).remote(),
                IBV_WC_REM_ACCESS_ERR);
    expect_said("key-domain", {"is of the PD with handle", "uses the PD with handle 1"});

    const QpOptions hasty{.timeout = 1};
    ibv_qp* early = side.new_qp();
    side.connect(early, side.address_of(side.new_qp()), hasty);
    write_fails(early, memory.remote(), IBV_WC_RETRY_EXC_ERR);
    expect_said("peer-state", {"is in RESET"});
    ibv_qp* astray = side.new_qp();
    side.connect(astray, side.address_of(astray, {.psn = 7}), hasty);
    write_fails(astray, memory.remote(), IBV_WC_RETRY_EXC_ERR);
    expect_said("psn-mismatch", {"has PSN 0x100", "expects 0x7"});

    ibv_qp* datagrams = connected_to_itself(side, {.type = IBV_QPT_UD});
    Request{IBV_WR_SEND}.to(side.new_ah(side.address_of(datagrams).gid), datagrams->qp_num, 5).post(datagrams);
    side.expect_completion();
    expect_said("qkey-mismatch", {"Q_Key 0x5 is not 0x1234"});
  });
}

}  // namespace
}  // namespace uroce::test
