// Two ends of the connection protocol, over a network that loses, repeats and reorders.
#include <gtest/gtest.h>

#include <random>

#include "cm/protocol.h"

namespace uroce::cm {
namespace {

using namespace std::chrono_literals;
using proto::CmKind;
using proto::CmMessage;

class World;

// A program that takes its time over each step, and may give up at any.
struct Program final : Party {
  enum class View : uint8_t { kAsked, kConnecting, kAnswered, kConnected, kEnded, kGone };
  Exchange* exchange = nullptr;
  View view = View::kConnecting;
  bool was_connected = false;
  int endings = 0;

  void notice(Notice notice, const CmMessage& /*cause*/) override {
    if (notice == Notice::kTimeWaitOver) return;
    if (notice == Notice::kReply) {
      view = View::kAnswered;
    } else if (notice == Notice::kEstablished) {
      EXPECT_FALSE(std::exchange(was_connected, true));
      view = View::kConnected;
    } else {
      EXPECT_EQ(++endings, 1);
      view = View::kEnded;
    }
  }
};

class End final : public Protocol::Host {
 public:
  End(World& world, uint8_t number) : world_(world), protocol(*this, PeerId{number}, 0, 100ms) {
    path.route.header.destination.bytes[0] = 3 - number;
  }

 private:
  World& world_;
  Admission admit(Exchange& exchange) override {
    Program& program = programs.emplace_back();
    program.exchange = &exchange;
    program.view = Program::View::kAsked;
    exchange.party = &program;
    return Admission::kAdmitted;
  }
  void send(const cm::CmPath& /*path*/, const CmMessage& message) override;
  void send_at_death(const cm::CmPath& /*path*/, proto::CommId key,
                     const std::optional<CmMessage>& mad_at_death) override {
    mad_at_death ? void(mads_at_death.insert(key)) : void(mads_at_death.erase(key));
  }
  void on_unexpected(const CmMessage& /*message*/) override {}

 public:
  Protocol protocol;
  cm::CmPath path{};
  std::deque<Program> programs;
  std::set<proto::CommId> mads_at_death;
};

class World {
 public:
  // Programs that are not fickle neither refuse nor leave.
  World(uint64_t seed, bool fickle) : random_(seed), fickle_(fickle) {
    Program& program = client.programs.emplace_back();
    const CmMessage request{.kind = CmKind::kReq,
                            .qpn = 7,
                            .receivers_timeout = 18,
                            .senders_timeout = 18,
                            .max_retries = 15,
                            .ack_timeout = 17};
    program.exchange = &client.protocol.request(program, client.path, request, now_);
  }

  void carry(const End& from, const CmMessage& message) {
    const int copies = chance(25) ? 0 : (chance(25) ? 3 : 1);
    ++fates[{message.kind, copies}];
    for (int copy = 0; copy < copies; ++copy) {
      const Duration delay = chance(25) ? static_cast<int>(random_() % 3000) * 1ms : 1ms;
      flying_.emplace(now_ + delay, std::pair{&from == &client ? &server : &client, proto::encode(message)});
    }
  }

  // Until no message is under way, no timer runs, and no program has anything left to do.
  void settle() {
    for (int step = 0; step < 100'000; ++step) {
      bool busy = !flying_.empty();
      for (End* end : {&client, &server}) {
        for (Program& program : end->programs) busy = act(*end, program) || busy;
        end->protocol.run_timers(now_);
        busy = busy || end->protocol.next_deadline() != kNever;
      }
      if (!busy) return;
      now_ += 100ms;
      while (!flying_.empty() && flying_.begin()->first <= now_) {
        const auto [to, mad] = flying_.extract(flying_.begin()).mapped();
        proto::Packet packet = proto::qp1_packet(Psn{0});
        packet.payload = mad;
        to->protocol.receive(parse_cm(packet).value_or(CmMessage{}), to->path, now_);
      }
    }
    FAIL() << "the exchange never ends";
  }

  void leave(End& end, Program& program) {
    if (std::exchange(program.view, Program::View::kGone) != Program::View::kGone)
      end.protocol.release(*program.exchange, now_);
  }

  static inline std::map<std::pair<CmKind, int>, int> fates;
  End client{*this, 1};
  End server{*this, 2};

 private:
  bool chance(int percent) { return static_cast<int>(random_() % 100) < percent; }

  bool act(End& end, Program& program) {
    using enum Program::View;
    if (program.view == kGone) return false;
    Exchange& exchange = *program.exchange;
    if (fickle_ && chance(2)) {
      chance(50) ? leave(end, program) : end.protocol.disconnect(exchange, now_);
      return true;
    }
    if (program.view == kConnecting || program.view == kConnected) return false;
    if (!chance(10)) return true;
    if (program.view == kEnded || (fickle_ && chance(10))) {
      if (program.view != kEnded) end.protocol.refuse(exchange, {.reason = proto::CmReason::kConsumer}, now_);
      leave(end, program);
    } else if (program.view == kAsked) {
      EXPECT_TRUE(end.protocol.reply(exchange, {.qpn = static_cast<uint32_t>(100 + end.programs.size())}, now_));
      program.view = kConnecting;
    } else {
      EXPECT_TRUE(end.protocol.confirm(exchange, now_));
      program.notice(Notice::kEstablished, {});
    }
    return true;
  }

  std::mt19937_64 random_;
  bool fickle_;
  Instant now_{};
  std::multimap<Instant, std::pair<End*, proto::Mad>> flying_;
};

void End::send(const cm::CmPath& /*path*/, const CmMessage& message) { world_.carry(*this, message); }

// Both ends' names for each connection that a program takes to be up.
auto connections_of(const End& end) {
  std::set<std::set<proto::CommId>> connections;
  for (const Program& program : end.programs) {
    EXPECT_TRUE(program.view == Program::View::kConnected || program.view == Program::View::kGone);
    if (program.view == Program::View::kConnected)
      connections.insert({program.exchange->id, program.exchange->peers_id});
  }
  return connections;
}

TEST(CmSimulation, BothSidesAlwaysAgreeAndNothingIsLeft) {
  int connected = 0;
  constexpr int kSeeds = 6000;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const bool fickle = seed % 2 == 1;
    World world{static_cast<uint64_t>(seed), fickle};
    world.settle();
    EXPECT_EQ(connections_of(world.client), connections_of(world.server));
    if (!fickle) connected += static_cast<int>(connections_of(world.client).size());
    world.leave(world.client, world.client.programs.front());
    world.settle();
    EXPECT_TRUE(connections_of(world.server).empty());
    EXPECT_EQ(world.client.protocol.size() + world.server.protocol.size(), 0U);
    EXPECT_EQ(world.client.mads_at_death.size() + world.server.mads_at_death.size(), 0U);
  }
  EXPECT_EQ(connected, kSeeds / 2);
  using enum CmKind;
  for (const CmKind kind : {kReq, kMra, kRej, kRep, kRtu, kDreq, kDrep}) {
    EXPECT_GT(World::fates[std::pair(kind, 0)], 100) << name_of(kind) << " was hardly ever lost";
    EXPECT_GT(World::fates[std::pair(kind, 3)], 100) << name_of(kind) << " was hardly ever repeated";
  }
}

// A server that starts to listen at a given time, behind a network that takes none.
class LateServer final : public Protocol::Host {
 public:
  explicit LateServer(Duration listens_after) : listens_at_(now_ + listens_after) {}

  // When the client's requests arrived, up to the one that was heard or the last.
  std::vector<Duration> requests_of_a_client(Duration listener_wait) {
    Protocol protocol{*this, PeerId{1}, 0, listener_wait};
    protocol.request(client, {}, {.kind = CmKind::kReq, .receivers_timeout = 18, .max_retries = 15}, now_);
    while (rejection_) {
      protocol.receive(*std::exchange(rejection_, std::nullopt), {}, now_);
      if (client.view == Program::View::kEnded) break;
      protocol.run_timers(now_ = protocol.next_deadline());
    }
    return requests_;
  }

  Program client;

 private:
  Admission admit(Exchange& /*exchange*/) override { return Admission::kNoListener; }
  void send(const CmPath& /*path*/, const CmMessage& message) override {
    requests_.push_back(now_ - Instant{});
    if (now_ < listens_at_) rejection_ = proto::answer_for_nobody(message);
  }
  void send_at_death(const CmPath& /*path*/, proto::CommId /*key*/, const std::optional<CmMessage>& /*mad*/) override {}
  void on_unexpected(const CmMessage& message) override { ADD_FAILURE() << name_of(message.kind); }

  Instant now_{};
  Instant listens_at_;
  std::vector<Duration> requests_;
  std::optional<CmMessage> rejection_;
};

TEST(CmSimulation, OnlyTheListenerWaitSavesAClientThatIsAMillisecondEarly) {
  LateServer patient{1ms};
  EXPECT_EQ(patient.requests_of_a_client(100ms), (std::vector<Duration>{0ms, 5ms}));
  EXPECT_EQ(patient.client.view, Program::View::kConnecting);
  LateServer exposed{1ms};
  EXPECT_EQ(exposed.requests_of_a_client(0ms), std::vector<Duration>{0ms});
  EXPECT_EQ(exposed.client.view, Program::View::kEnded);
  LateServer too_late{1s};
  EXPECT_EQ(too_late.requests_of_a_client(100ms), (std::vector<Duration>{0ms, 5ms, 105ms}));
  EXPECT_EQ(too_late.client.view, Program::View::kEnded);
}

}  // namespace
}  // namespace uroce::cm
