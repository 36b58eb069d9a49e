// CM messages from a stranger, between the steps of a program that listens and connects.
#include <deque>

#include "cm/protocol.h"
#include "fuzz/input.h"

namespace uroce::fuzz {
namespace {

class Program final : public cm::Protocol::Host, public cm::Party {
 public:
  std::deque<cm::Exchange*> exchanges;

  void notice(cm::Notice /*notice*/, const proto::CmMessage& /*cause*/) override {}

 private:
  Admission admit(cm::Exchange& exchange) override {
    if (exchanges.size() > 4) return Admission::kBacklogFull;
    exchange.party = this;
    exchanges.push_back(&exchange);
    proto::read_ip_header(exchange.request);
    return Admission::kAdmitted;
  }
  void send(const cm::CmPath& /*path*/, const proto::CmMessage& message) override { proto::encode(message); }
  void send_at_death(const cm::CmPath& /*path*/, proto::CommId /*key*/,
                     const std::optional<proto::CmMessage>& /*message*/) override {}
  void on_unexpected(const proto::CmMessage& /*message*/) override {}
};

}  // namespace

void run(Input input) {
  Program program;
  cm::Protocol protocol{program, PeerId{1}, 0, std::chrono::milliseconds{100}};
  Instant now{};
  while (!input.empty()) {
    const uint8_t step = input.byte();
    if (step % 16 == 0) {
      protocol.run_timers(now += std::chrono::milliseconds{1 << step / 16});
    } else if (step % 16 == 1) {
      const proto::CmMessage request{.kind = step < 128 ? proto::CmKind::kReq : proto::CmKind::kSidrReq,
                                     .qpn = step,
                                     .receivers_timeout = 18,
                                     .max_retries = 2};
      program.exchanges.push_back(&protocol.request(program, {}, request, now));
    } else if (step % 16 < 8 && !program.exchanges.empty()) {
      const auto chosen = program.exchanges.begin() + step / 16 % std::ssize(program.exchanges);
      cm::Exchange& exchange = **chosen;
      if (step % 16 == 2) protocol.reply(exchange, {.qpn = step}, now);
      if (step % 16 == 3) protocol.refuse(exchange, {}, now);
      if (step % 16 == 4) protocol.confirm(exchange, now);
      if (step % 16 == 5) protocol.assume_confirmed(exchange, now);
      if (step % 16 == 6) protocol.disconnect(exchange, now);
      if (step % 16 == 7) program.exchanges.erase(chosen), protocol.release(exchange, now);
    } else {
      // Changes to a sound message, since the bytes that matter are few.
      proto::Mad mad = proto::encode(proto::CmMessage{.kind = proto::CmKind::kReq});
      for (uint8_t left = input.byte() % 32; left > 0; --left) {
        const size_t place = input.byte();
        mad.at(place) = std::byte{input.byte()};
      }
      proto::Packet packet = proto::qp1_packet(Psn{0});
      packet.payload = mad;
      if (const auto message = proto::parse_cm(packet)) protocol.receive(*message, {}, now);
    }
  }
  // Whatever was said, all is forgotten in the end.
  for (cm::Exchange* exchange : program.exchanges) protocol.release(*exchange, now);
  for (int step = 0; step < 100'000 && protocol.next_deadline() != kNever; ++step)
    protocol.run_timers(now = std::max(now, protocol.next_deadline()));
  if (protocol.size() != 0) std::abort();
}

}  // namespace uroce::fuzz
