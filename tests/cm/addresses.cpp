// Binding, resolving, options, and the calls that need no connection.
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <rdma/rsocket.h>

#include <cstring>
#include <future>

#include "peer.h"

namespace uroce::test {
namespace {

int try_bind(rdma_cm_id* id, const std::string& address, uint16_t port) {
  return failure(rdma_bind_addr(id, Address{address, port}.get()));
}

rdma_cm_id* with_option(rdma_cm_id* id, int name, int value) {
  MUST(rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof value));
  return id;
}

TEST(Addresses, OnlyAnAddressOfADeviceGivesTheIdThatDevice) {
  run_peers({[](Peer& peer) {
    rdma_cm_id* anywhere = peer.new_id();
    EXPECT_EQ(try_bind(anywhere, "0.0.0.0", 0), 0);
    EXPECT_EQ(anywhere->verbs, nullptr);
    EXPECT_GE(ntohs(rdma_get_src_port(anywhere)), 32768);
    EXPECT_EQ(try_bind(anywhere, "0.0.0.0", 0), EINVAL);
    expect_cm_explained("cm-state", "the id is bound");

    rdma_cm_id* here = peer.new_id();
    EXPECT_EQ(try_bind(here, "198.51.100.7", 0), EADDRNOTAVAIL);
    expect_cm_explained("cm-address", "198.51.100.7");
    EXPECT_EQ(try_bind(here, server_address(), 0), 0);
    int count = 0;
    ibv_context** devices = MUST(rdma_get_devices(&count));
    EXPECT_EQ(count, 1);
    EXPECT_EQ(here->verbs, devices[0]);
    EXPECT_EQ(here->port_num, 1);
    EXPECT_EQ(here->pd->context, here->verbs);
    rdma_free_devices(devices);
  }});
}

TEST(Addresses, APortIsTakenInEveryProcessUntilItsHolderIsGone) {
  if (is_on_two_hosts()) GTEST_SKIP() << "each host has its own ports";
  run_peers({[](Peer& peer) {
               EXPECT_EQ(try_bind(peer.new_id(), server_address(), 7001), 0);
               EXPECT_EQ(try_bind(peer.new_id(), "::", 7002), 0);
               EXPECT_EQ(try_bind(peer.new_id(), "0.0.0.0", 7001), EADDRINUSE);
               peer.meet();
               peer.meet();
               raise(SIGKILL);
             },
             [](Peer& peer) {
               peer.meet();
               EXPECT_EQ(try_bind(peer.new_id(), server_address(), 7001), EADDRINUSE);
               expect_cm_explained("cm-port-taken", ":7001");
               EXPECT_EQ(try_bind(peer.new_id(), "0.0.0.0", 7001), EADDRINUSE);
               EXPECT_EQ(try_bind(peer.new_id(), server_address(), 7002), EADDRINUSE);
               EXPECT_EQ(try_bind(peer.new_id(RDMA_PS_UDP), server_address(), 7001), 0);
               EXPECT_EQ(try_bind(with_option(peer.new_id(), RDMA_OPTION_ID_AFONLY, 1), "::", 7001), 0);
               peer.meet();
               peer.await_end();
               rdma_cm_id* id = peer.new_id();
               EXPECT_TRUE(eventually([&] { return try_bind(id, server_address(), 7002) == 0; }));
             }});
}

TEST(Addresses, ReusersShareAPortUntilOneListens) {
  run_peers({[](Peer& peer) {
    rdma_cm_id* first = with_option(peer.new_id(), RDMA_OPTION_ID_REUSEADDR, 1);
    rdma_cm_id* second = with_option(peer.new_id(), RDMA_OPTION_ID_REUSEADDR, 1);
    EXPECT_EQ(try_bind(first, server_address(), 7003), 0);
    EXPECT_EQ(try_bind(second, server_address(), 7003), 0);
    EXPECT_EQ(try_bind(peer.new_id(), server_address(), 7003), EADDRINUSE);
    EXPECT_EQ(failure(rdma_listen(first, 1)), EADDRINUSE);
    MUST(rdma_destroy_id(second));
    EXPECT_EQ(failure(rdma_listen(first, 1)), 0);
    EXPECT_EQ(try_bind(with_option(peer.new_id(), RDMA_OPTION_ID_REUSEADDR, 1), server_address(), 7003), EADDRINUSE);
  }});
}

TEST(Addresses, ALowPortNeedsTheCapability) {
  if (!is_on_two_hosts()) GTEST_SKIP() << "only between hosts do the tests drop their capabilities";
  run_peers({[](Peer& peer) {
    EXPECT_EQ(try_bind(peer.new_id(), "0.0.0.0", 80), EACCES);
    expect_cm_explained("cm-port-reserved", "port 80");
  }});
}

TEST(Addresses, NoRouteIsAnEventAndTheIdCanTryAgain) {
  run_peers({[](Peer& peer) {
    rdma_cm_id* id = peer.new_id();
    MUST(rdma_resolve_addr(id, nullptr, Address{"198.51.100.7", 7000}.get(), 2000));
    peer.expect(RDMA_CM_EVENT_ADDR_ERROR, is_on_two_hosts() ? -ENETUNREACH : -ENODEV);
    expect_cm_explained(is_on_two_hosts() ? "wire-route" : "cm-no-route", "198.51.100.7");
    EXPECT_EQ(failure(rdma_resolve_route(id, 2000)), EINVAL);
    EXPECT_EQ(failure(rdma_resolve_addr(id, Address{"::1", 0}.get(), Address{server_address(), 7000}.get(), 2000)),
              EINVAL);
    MUST(rdma_resolve_addr(id, nullptr, Address{server_address(), 7000}.get(), 2000));
    peer.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    EXPECT_EQ(text_of(rdma_get_local_addr(id)), server_address());
    add_qp(id);
    EXPECT_EQ(failure(rdma_connect(id, nullptr)), EINVAL);
    expect_cm_explained("cm-state", "without a route");
  }});
}

TEST(Addresses, OutgoingPortsDifferAndCostNoDescriptor) {
  run_peers({[](Peer& peer) {
    std::set<uint16_t> ports{rdma_get_src_port(peer.resolved(7000))};
    const int next_descriptor = dup(0);
    close(next_descriptor);
    for (int count = 1; count < 3000; ++count) ports.insert(rdma_get_src_port(peer.resolved(7000)));
    EXPECT_EQ(ports.size(), 3000U);
    EXPECT_EQ(dup(0), next_descriptor);
  }});
}

TEST(Addresses, OptionsAreChecked) {
  run_peers({[](Peer& peer) {
    int value = 1;
    EXPECT_EQ(failure(rdma_set_option(peer.new_id(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, sizeof value)),
              EINVAL);
    EXPECT_EQ(failure(rdma_set_option(peer.new_id(), RDMA_OPTION_ID, 99, &value, sizeof value)), ENOSYS);
    expect_cm_explained("cm-option", "99");
    EXPECT_EQ(failure(rdma_set_option(peer.new_id(RDMA_PS_UDP), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &value, 1)),
              EINVAL);
  }});
}

TEST(Addresses, NamesResolve) {
  run_peers({[](Peer& /*peer*/) {
    rdma_addrinfo hints{.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_UDP};
    rdma_addrinfo* found = nullptr;
    MUST(rdma_getaddrinfo(nullptr, "7000", &hints, &found));
    EXPECT_EQ(std::tuple(found->ai_flags, found->ai_qp_type, found->ai_dst_len),
              std::tuple(RAI_PASSIVE, IBV_QPT_UD, 0U));
    rdma_freeaddrinfo(found);
    MUST(rdma_getaddrinfo("2001:db8::9", "7000", nullptr, &found));
    EXPECT_EQ(std::tuple(found->ai_port_space, text_of(found->ai_dst_addr)), std::tuple(RDMA_PS_TCP, "2001:db8::9"));
    rdma_freeaddrinfo(found);
    hints = {.ai_flags = RAI_NUMERICHOST};
    EXPECT_EQ(rdma_getaddrinfo("no number", "7000", &hints, &found), EAI_NONAME);
    expect_cm_explained("cm-name", "'no number'");
  }});
}

TEST(Channels, NeverBlockWhenToldAndLoseTheEventsOfADestroyedId) {
  run_peers({[](Peer& peer) {
    fcntl(peer.channel->fd, F_SETFL, O_NONBLOCK);
    rdma_cm_id* id = peer.new_id();
    MUST(rdma_resolve_addr(id, nullptr, Address{server_address(), 7000}.get(), 2000));
    ASSERT_TRUE(is_readable(peer.channel->fd, kPatience));
    MUST(rdma_destroy_id(id));
    peer.expect_quiet();
    rdma_cm_event* event = nullptr;
    EXPECT_EQ(failure(rdma_get_cm_event(peer.channel, &event)), EAGAIN);
  }});
}

TEST(Channels, EventsMoveWithTheirId) {
  run_peers({[](Peer& peer) {
    rdma_cm_id* id = peer.new_id();
    MUST(rdma_resolve_addr(id, nullptr, Address{server_address(), 7000}.get(), 2000));
    ASSERT_TRUE(is_readable(peer.channel->fd, kPatience));
    const Peer fresh{static_cast<const Lines&>(peer)};
    MUST(rdma_migrate_id(id, fresh.channel));
    peer.expect_quiet();
    EXPECT_EQ(fresh.expect(RDMA_CM_EVENT_ADDR_RESOLVED).id, id);
    MUST(rdma_migrate_id(id, nullptr));
    MUST(rdma_resolve_route(id, 2000));
    EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
  }});
}

TEST(Channels, DestroyingAnIdWaitsForItsEventToBeAcknowledged) {
  run_peers({[](Peer& peer) {
    rdma_cm_id* id = peer.new_id();
    MUST(rdma_resolve_addr(id, nullptr, Address{server_address(), 7000}.get(), 2000));
    rdma_cm_event* event = nullptr;
    MUST(rdma_get_cm_event(peer.channel, &event));
    auto destroyed = std::async(std::launch::async, rdma_destroy_id, id);
    EXPECT_EQ(destroyed.wait_for(kQuietTime), std::future_status::timeout);
    MUST(rdma_ack_cm_event(event));
    EXPECT_EQ(destroyed.get(), 0);
  }});
}

TEST(Channels, AWaitingThreadCanBeCancelled) {
  run_peers({[](Peer& peer) {
    const auto wait = [](void* channel) -> void* {
      rdma_cm_event* event = nullptr;
      rdma_get_cm_event(static_cast<rdma_event_channel*>(channel), &event);
      return nullptr;
    };
    pthread_t thread{};
    MUST(pthread_create(&thread, nullptr, wait, peer.channel));
    peer.expect_quiet();
    pthread_cancel(thread);
    void* result = nullptr;
    pthread_join(thread, &result);
    EXPECT_EQ(result, PTHREAD_CANCELED);  // NOLINT(performance-no-int-to-ptr)
    peer.resolved(7000);
  }});
}

// Debian 12's library lacks these, so they cannot be linked to.
TEST(Newer, UserEventsAndLookUpsComeThroughTheChannel) {
  run_peers({[](Peer& peer) {
    const auto newer = [](const char* name) { return MUST(dlvsym(RTLD_DEFAULT, name, "RDMACM_1.4")); };
    const auto next_event = [&] {
      rdma_cm_event* event = nullptr;
      MUST(rdma_get_cm_event(peer.channel, &event));
      std::pair<int, uint64_t> seen;
      std::memcpy(&seen.first, &event->event, sizeof seen.first);
      std::memcpy(&seen.second, &event->param, sizeof seen.second);
      MUST(rdma_ack_cm_event(event));
      return seen;
    };
    rdma_cm_id* id = peer.new_id();
    MUST(reinterpret_cast<int (*)(rdma_cm_id*, int, int, uint64_t)>(newer("rdma_write_cm_event"))(id, 18, 0, 1234));
    EXPECT_EQ(next_event(), std::pair(18, uint64_t{1234}));
    MUST(reinterpret_cast<int (*)(rdma_cm_id*, const char*, const char*, void*)>(newer("rdma_resolve_addrinfo"))(
        id, "192.0.2.9", "7000", nullptr));
    EXPECT_EQ(next_event().first, 16);
    rdma_addrinfo* found = nullptr;
    MUST(reinterpret_cast<int (*)(rdma_cm_id*, rdma_addrinfo**)>(newer("rdma_query_addrinfo"))(id, &found));
    EXPECT_EQ(text_of(found->ai_dst_addr), "192.0.2.9");
  }});
}

TEST(Rsockets, AreRefusedButOrdinaryDescriptorsCanBePolled) {
  run_peers({[](Peer& peer) {
    EXPECT_EQ(failure(rsocket(AF_INET, SOCK_STREAM, 0)), EOPNOTSUPP);
    expect_cm_explained("unsupported", "rsocket");
    pollfd entry{peer.channel->fd, POLLIN, 0};
    EXPECT_EQ(rpoll(&entry, 1, 0), 0);
    MUST(rdma_resolve_addr(peer.new_id(), nullptr, Address{server_address(), 7000}.get(), 2000));
    EXPECT_EQ(rpoll(&entry, 1, 2000), 1);
  }});
}

}  // namespace
}  // namespace uroce::test
