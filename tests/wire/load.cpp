// A connection that would live on a lossless fabric lives here: many QPs, bursts, and peers that are slow.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <filesystem>
#include <thread>

#include "support/habits.h"
#include "support/surroundings.h"
#include "wire/counters.h"

namespace uroce::test {
namespace {

// The calls succeed and do nothing.
void ignore_calls(uint32_t call) {
  filter_calls({BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO)});
}

void run_after(const std::function<void()>& prepare, const std::vector<SideBody>& bodies) {
  std::vector<std::function<void(const Lines&)>> processes;
  processes.reserve(bodies.size());
  for (const SideBody& body : bodies) {
    processes.emplace_back([&](const Lines& lines) {
      prepare();
      Side side{lines};
      body(side);
      side.part();
    });
  }
  run_processes(processes);
}

// As on a kernel whose net.core.rmem_max is the default. The holder of the port has to inherit that.
void with_small_sockets(const std::vector<SideBody>& bodies) {
  kill_port_holders();
  const auto prepare = [] {
    answer_socket_option(SO_RCVBUF, 0);
    // What docs/wire.md advises for a host that is ten times as slow.
    if (is_emulated()) setenv("UROCE_SET", "early_resend_us=40000,min_ack_timeout_ms=2500", 1);
  };
  run_after(prepare, bodies);
  kill_port_holders();
}

TEST(Load, AThreadedTargetNeedsNoSystemCallToPlaceAPacket) {
  constexpr size_t kSize = 1 << 20;
  const auto prepare = [] {
    std::thread{pause}.detach();
    for (const uint32_t call : {SYS_process_vm_writev, SYS_process_vm_readv, SYS_pwrite64}) ignore_calls(call);
  };
  run_after(prepare, {[](Side& side) {
                        const Link link = link_up(side, {}, 1, kSize);
                        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kSize)}, link.remote}.post(link.qp);
                        link.expect_completion();
                        link.meet();
                      },
                      [](Side& side) {
                        const Link link = link_up(side, {}, 2, kSize);
                        link.meet();
                        EXPECT_TRUE(holds(link.local.bytes, pattern(1, kSize)));
                      }});
}

// No timer ever fires here, so a packet that waited for one would wait for ever.
TEST(Load, AnEventLoopNeverWaitsForATimer) {
  const auto player = [](bool serves) {
    return [serves](Side& side) {
      ibv_comp_channel* channel = MUST(ibv_create_comp_channel(side.context));
      ibv_cq* cq = side.new_cq(256, channel);
      ibv_qp* qp = side.connected_qp({.cq = cq});
      for (int ahead = 0; ahead < 2; ++ahead) receive(qp, {});
      MUST(ibv_req_notify_cq(cq, 0));
      side.meet();
      for (int round = 0; round < 5000; ++round) {
        if (serves) Request{IBV_WR_SEND}.post(qp);
        for (bool has_come = false; !has_come;) {
          ASSERT_TRUE(is_readable(channel->fd, kPatience)) << round;
          void* unused = nullptr;
          MUST(ibv_get_cq_event(channel, &cq, &unused));
          ibv_ack_cq_events(cq, 1);
          MUST(ibv_req_notify_cq(cq, 0));
          for (ibv_wc wc{}; ibv_poll_cq(cq, 1, &wc) == 1;) has_come = has_come || wc.opcode == IBV_WC_RECV;
        }
        receive(qp, {});
        if (!serves) Request{IBV_WR_SEND}.post(qp);
      }
    };
  };
  run_after([] { ignore_calls(SYS_timerfd_settime); }, {player(true), player(false)});
}

// It gets into the habit of replying at once, so its ACKs wait for the reply.
TEST(Load, ARequestCompletesBeforeItsReplyAndAlsoWithoutOne) {
  constexpr int kRounds = 200;
  run_link(
      {},
      [](Link& link) {
        for (int round = 0; round <= kRounds; ++round) {
          receive(link.qp, {link.local.sge(0, kPage)});
          Request{IBV_WR_SEND}.post(link.qp);
          ASSERT_EQ(link.expect_completion().opcode, IBV_WC_SEND);
          if (round != kRounds) link.expect_completion();
        }
      },
      [](Link& link) {
        receive(link.qp, {});
        for (int round = 0; round < kRounds; ++round) {
          while (link.expect_completion().opcode != IBV_WC_RECV) {
          }
          receive(link.qp, {});
          Request{IBV_WR_SEND, {link.local.sge(0, std::array{0, 1, 1024, 4000}.at(round % 4))}}.post(link.qp);
        }
      });
}

TEST(Load, ThousandsOfQpsThatSendAtOnceAllCompleteAndLittleIsSentTwice) {
  constexpr size_t kQps = 2000;
  constexpr size_t kSize = 256 << 10;
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    const auto body = [opcode](bool posts) {
      return [=](Side& side) {
        const Link link = link_up(side, {}, posts ? 1 : 2, kSize);
        side.cq = side.new_cq(kQps);
        std::vector<ibv_qp*> qps(kQps);
        for (ibv_qp*& qp : qps) qp = side.connected_qp({.cap = {1, 1, 1, 1, 0}});
        if (posts) {
          for (ibv_qp* qp : qps) Request{opcode, {link.local.sge(0, kSize)}, link.remote}.post(qp);
          for (size_t done = 0; done < kQps; ++done) ASSERT_EQ(side.completion().status, IBV_WC_SUCCESS);
        }
        side.meet();
        EXPECT_LT(counter("packets_sent"), kQps * kSize / 1024 * 11 / 10);
        EXPECT_TRUE(holds(link.local.bytes, pattern(opcode == IBV_WR_RDMA_WRITE ? 1 : 2, kSize)));
      };
    };
    with_small_sockets({body(true), body(false)});
  }
}

TEST(Load, ManySendersIntoOneSmallSocketAllComplete) {
  constexpr size_t kSenders = 32;
  constexpr size_t kSize = 2 << 20;
  std::vector<SideBody> bodies{[](Side& side) {
    std::vector<Buffer> buffers;
    for (size_t line = 0; line < kSenders; ++line) {
      side.connected_qp({}, line);
      buffers.push_back(side.buffer(kSize));
    }
    for (size_t line = 0; line < kSenders; ++line) side.tell(buffers[line].remote(), line);
    for (size_t line = 0; line < kSenders; ++line)
      EXPECT_TRUE(holds(buffers[line].bytes, pattern(side.hear<uint64_t>(line), kSize)));
  }};
  for (uint64_t seed = 0; seed < kSenders; ++seed) {
    bodies.emplace_back([seed](Side& side) {
      // In an emulator they sleep, or their polling would leave the receiver next to nothing of the cores.
      ibv_comp_channel* channel = is_emulated() ? MUST(ibv_create_comp_channel(side.context)) : nullptr;
      if (channel != nullptr) MUST(ibv_req_notify_cq(side.cq = side.new_cq(1, channel), 0));
      ibv_qp* qp = side.connected_qp();
      const Buffer data = side.buffer(kSize);
      data.put(0, pattern(seed, kSize));
      Request{IBV_WR_RDMA_WRITE, {data.sge(0, kSize)}, side.hear<Remote>()}.post(qp);
      ASSERT_TRUE(channel == nullptr || is_readable(channel->fd, kPatience));
      side.expect_completion();
      side.tell(seed);
    });
  }
  setenv("UROCE_TRANSPORT", "wire", 1);  // Half of them are on the receiver's host.
  with_small_sockets(bodies);
  unsetenv("UROCE_TRANSPORT");
}

// Its retries would last 34 ms on a card.
void write_to_a_peer_that_pauses(const char* settings, ibv_wc_status expected) {
  run_configured({{"UROCE_SET", settings}},
                 {[&](Side& side) {
                    const Link link = link_up(side, {.timeout = 10}, 1);
                    const Undo resume = stop_process(side.hear<pid_t>());
                    Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kLinkBytes)}, link.remote}.post(link.qp);
                    std::this_thread::sleep_for(600ms);
                    resume();
                    link.expect_completion(expected);
                  },
                  [](Side& side) {
                    link_up(side, {}, 2);
                    side.tell(getpid());
                  }});
}

TEST(Load, TheFloorOfTheAckTimeoutOutlastsAPeerThatWaitsForACore) {
  write_to_a_peer_that_pauses("linger_ms=150", IBV_WC_SUCCESS);
  write_to_a_peer_that_pauses("min_ack_timeout_ms=0", IBV_WC_RETRY_EXC_ERR);
}

TEST(Load, AServerMayRegisterMuchMemoryAndFork) {
  run_link(
      {},
      [](Link& link) {
        while (!link.has_news()) {
          Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 64)}, link.remote}.post(link.qp);
          ASSERT_EQ(link.completion().status, IBV_WC_SUCCESS);
        }
      },
      [](Link& link) {
        const auto memory = map_pages(size_t{2} << 30);
        for (size_t offset = 0; offset < memory.size(); offset += kPage) memory[offset] = 1;
        link.registered(memory);
        const pid_t child = fork();
        if (child == 0) _exit(0);
        waitpid(child, nullptr, 0);
        link.tell('d');
      });
}

// With a timeout of 0 they wait for ever.
TEST(Load, QpsWhosePeersNeverAnswerDoNotHoldUpTheOthers) {
  constexpr size_t kSize = 1 << 20;
  run_sides({[](Side& side) {
               const Link link = link_up(side, {}, 1, kSize);
               const Request write{IBV_WR_RDMA_WRITE, {link.local.sge(0, kSize)}, link.remote};
               for (int dead = 0; dead < 20; ++dead) {
                 ibv_qp* qp = side.new_qp();
                 side.connect(qp, {link.peer.gid, link.peer.qpn ^ 0x100, 0}, {.timeout = 0});
                 Request{write}.post(qp);
               }
               Request{write}.post(link.qp);
               EXPECT_EQ(link.expect_completion().qp_num, link.qp->qp_num);
             },
             [](Side& side) { link_up(side, {}, 2, kSize); }});
}

TEST(Load, ABurstOnUcOrUdWaitsForItsReceiver) {
  constexpr uint32_t kMessages = 4000;
  for (const auto& [type, size] : {std::pair{IBV_QPT_UD, 1000U}, {IBV_QPT_UD, 8U}, {IBV_QPT_UC, 20'000U}}) {
    const QpOptions options{.type = type, .cap = {kMessages, kMessages, 1, 1, 0}};
    const uint32_t header = type == IBV_QPT_UD ? kGrhBytes : 0;
    with_small_sockets({[&, size = size](Side& side) {
                          side.cq = side.new_cq(kMessages);
                          const Link link = link_up(side, options, 1);
                          const Undo resume = stop_process(side.hear<pid_t>());
                          const std::jthread waker{[&] { std::this_thread::sleep_for(20ms), resume(); }};
                          for (uint32_t sent = 0; sent < kMessages; ++sent) {
                            Request message{IBV_WR_SEND_WITH_IMM, {link.local.sge(0, size)}};
                            if (link.ah != nullptr) message.to(link.ah, link.peer.qpn);
                            message.immediate(sent).post(link.qp);
                          }
                          for (uint32_t sent = 0; sent < kMessages; ++sent) link.expect_completion();
                        },
                        [&, size = size](Side& side) {
                          side.cq = side.new_cq(kMessages);
                          const Link link = link_up(side, options, 2);
                          for (uint32_t posted = 0; posted < kMessages; ++posted)
                            receive(link.qp, {link.local.sge(0, header + size)});
                          side.tell(getpid());
                          for (uint32_t come = 0; come < kMessages; ++come)
                            ASSERT_EQ(link.expect_completion().imm_data, come);
                          EXPECT_TRUE(holds(link.local.bytes.subspan(header, size), pattern(1, size)));
                        }});
  }
}

TEST(Load, DatagramsCompleteAlthoughTheirReceiverStaysStopped) {
  run_link(
      {.type = IBV_QPT_UD},
      [](Link& link) {
        const Undo resume = stop_process(link.hear<pid_t>());
        for (int sent = 0; sent < 2000; ++sent) {
          link.datagram({link.local.sge(0, 1000)}).post(link.qp);
          link.expect_completion();
        }
        resume();
      },
      [](Link& link) { link.tell(getpid()); });
}

long count_threads() { return std::distance(std::filesystem::directory_iterator{"/proc/self/task"}, {}); }

// The target calls nothing, so its own threads serve them.
TEST(Load, QpsOfDifferentCqsAreServedByDifferentThreadsWhichEndWithTheDevice) {
  constexpr size_t kSize = 256 << 10;
  constexpr size_t kLinks = 4;
  const auto body = [](bool posts) {
    return [posts](Side& side) {
      const long threads_before = count_threads();
      std::vector<Link> links;
      for (uint64_t seed = 0; seed < kLinks; ++seed) {
        side.cq = side.new_cq();
        links.push_back(link_up(side, {}, posts ? seed : kLinks, kSize));
      }
      cpu_set_t cpus{};
      MUST(sched_getaffinity(0, sizeof cpus, &cpus));
      EXPECT_EQ(count_threads() - threads_before, std::min<long>(kLinks, CPU_COUNT(&cpus)) - 1);
      std::vector<std::jthread> posters;
      for (const Link& link : std::span{links}.first(posts ? kLinks : 0)) {
        posters.emplace_back([&link] {
          for (int round = 0; round < 100; ++round) {
            Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kSize)}, link.remote}.post(link.qp);
            link.expect_completion();
          }
        });
      }
      posters.clear();
      side.meet();
      for (uint64_t seed = 0; seed < kLinks; ++seed) EXPECT_TRUE(holds(links[seed].local.bytes, pattern(seed, kSize)));
      MUST(ibv_close_device(side.context));
      EXPECT_TRUE(eventually([&] { return count_threads() == threads_before - 1; }));
    };
  };
  run_sides({body(true), body(false)});
}

TEST(Load, TrafficFlowsWhereTheKernelCannotSteerPackets) {
  constexpr size_t kSize = 1 << 20;
  const auto body = [](Side& side) {
    for (int shard = 0; shard < 2; ++shard) {
      side.cq = side.new_cq();
      const Link link = link_up(side, {}, getpid(), 2 * kSize);
      Request{IBV_WR_RDMA_READ, {link.local.sge(kSize, kSize)}, link.remote}.post(link.qp);
      link.expect_completion();
      EXPECT_TRUE(holds(link.local.bytes.subspan(kSize), pattern(side.swap(getpid()), kSize)));
    }
  };
  kill_port_holders();
  run_after([] { answer_socket_option(SO_ATTACH_REUSEPORT_CBPF, ENOPROTOOPT); }, {body, body});
  kill_port_holders();
}

TEST(Load, StartingThePortsHolderSendsNoSignalAndLeavesNoChild) {
  kill_port_holders();
  const auto body = [](Side& side) {
    link_up(side, {}, 1);
    sigset_t pending{};
    sigpending(&pending);
    EXPECT_EQ(sigismember(&pending, SIGCHLD), 0);
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG | __WALL), -1);
  };
  run_after(
      [] {
        sigset_t blocked{};
        sigaddset(&blocked, SIGCHLD);
        MUST(sigprocmask(SIG_BLOCK, &blocked, nullptr));
      },
      {body, body});
}

}  // namespace
}  // namespace uroce::test
