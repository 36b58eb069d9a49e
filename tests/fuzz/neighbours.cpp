// Messages from another process of this host, at each socket that a program or the holder of port 4791 listens on.
#include <fcntl.h>
#include <unistd.h>

#include "abi/rdmacm/calls.h"
#include "fuzz/input.h"
#include "inspect/admin/admin_socket.h"
#include "link/holder/holder.h"
#include "verbs/process.h"

namespace uroce::fuzz {
namespace {

using Message = std::vector<std::byte>;
constexpr uint16_t kPort = 7471;
constexpr proto::Gid kLoopback = proto::Gid::from_ipv4(std::array<uint8_t, 4>{127, 0, 0, 1});

void require(bool condition) {
  if (!condition) std::abort();
}

// Listens with librdmacm, and has a QP to tell of.
class Program {
 public:
  Program() {
    if (std::getenv("HOST_A") == nullptr)
      throw std::logic_error("it sends packets anywhere, so it needs scripts/two-hosts");
    setenv("UROCE_QUIET", "1", 1);
    channel_ = uroce_rdma_create_event_channel();
    fcntl(channel_->fd, F_SETFL, O_NONBLOCK);
    rdma_cm_id* listener = nullptr;
    link::SocketAddress address{kLoopback, kPort, 0};
    ibv_qp_init_attr queues{.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    require(uroce_rdma_create_id(channel_, &listener, nullptr, RDMA_PS_TCP) == 0 &&
            uroce_rdma_bind_addr(listener, address.get()) == 0 && uroce_rdma_listen(listener, 8) == 0 &&
            uroce_rdma_create_qp(listener, nullptr, &queues) == 0);
  }

  static std::string socket_named(std::string_view prefix) {
    return fmt::format("{}{}", prefix, index_of(verbs::current_runtime()->engine().self().peer_id()));
  }

  void turn_requests_down() {
    for (rdma_cm_event* event = nullptr; uroce_rdma_get_cm_event(channel_, &event) == 0;) {
      rdma_cm_id* request = event->listen_id != nullptr ? event->id : nullptr;
      uroce_rdma_ack_cm_event(event);
      if (request != nullptr) uroce_rdma_destroy_id(request);
    }
  }

 private:
  rdma_event_channel* channel_;
};

template <class T>
Message message_of(const T& value) {
  return {shm::bytes_of(value).begin(), shm::bytes_of(value).end()};
}

Message sound_mad() {
  proto::CmMessage request{.kind = proto::CmKind::kReq,
                           .service = RDMA_PS_TCP << 16 | kPort,
                           .mtu = IBV_MTU_1024,
                           .senders_gid = kLoopback,
                           .receivers_gid = kLoopback};
  write_ip_header({kLoopback, kLoopback, kPort + 1}, request);
  return message_of(cm::LocalMad{
      cm::LocalMad::Kind::kLocal, {}, 0, {{kLoopback, kLoopback}}, proto::kMadPacketBytes, encode(request, Psn{0})});
}

// Up to three messages, each a sound one with changes, and now and then of another length. The other side has acted
// on all of them once it hangs up.
Fd say(const std::string& socket_name, const Message& sound, Input& input, bool greets_first = false) {
  Fd socket = shm::dial(socket_name);
  require(socket && (!greets_first || shm::send_greeting(socket, make_process_id(PeerId{0xfe}, 0), {})));
  for (int left = 3; left > 0 && !input.empty(); --left) {
    Message message = sound;
    const uint8_t manner = input.byte();
    for (int changes = manner % 16; changes > 0; --changes) {
      const size_t place = (input.byte() + (manner & 16) * size_t{16}) % message.size();
      message[place] = std::byte{input.byte()};
    }
    if (manner >= 224) message.resize(size_t{input.byte()} * 2);
    shm::send_message(socket, message,
                      manner % 64 >= 56 ? std::vector<int>(manner % 4, STDIN_FILENO) : std::vector<int>{});
  }
  shutdown(socket.get(), SHUT_WR);
  return socket;
}

void await_hang_up(const Fd& socket) {
  pollfd hung_up{socket.get(), POLLRDHUP, 0};
  require(TEMP_FAILURE_RETRY(poll(&hung_up, 1, 5000)) == 1);  // libFuzzer's timer interrupts it.
}

void ask(std::string_view text) {
  std::array<char, admin::kLongestQuestion> question{};
  text.copy(question.data(), question.size());
  const Fd socket = shm::dial(Program::socket_named("admin-v2/"));
  require(shm::send_message(socket, shm::bytes_of(std::as_const(question))) && shm::becomes_readable(socket, 5000));
}

void tell_holder(const std::string& socket_name, const Message& sound, Input& input) {
  const Fd listener = shm::listen_as(link::kHolderName);
  link::Holder holder;
  const Fd socket = say(socket_name, sound, input);
  while (holder.serve(listener, 0)) {
  }
  await_hang_up(socket);
}

// What another user may send. It takes a second user to get this far through a socket.
void read_trains(Input& input) {
  link::TrainHeader header{};
  header.packet_bytes = input.byte() * 4;
  header.count = input.byte() % 8;
  Message message = input.byte() % 2 == 0 ? message_of(header) : Message{};
  while (!input.empty()) message.push_back(std::byte{input.byte()});
  link::read_trains(message, other_user(1), proto::kLongestRun, [&](link::Arrival& run) {
    require(run.packet.data() >= message.data() &&
            run.packet.data() + run.packet.size() <= message.data() + message.size());
    const auto packet = proto::parse_run(run.packet, run.count);
    if (!packet) return;
    const std::span last = packet->payload_of(packet->count - 1);
    require(last.data() + last.size() <= run.packet.data() + run.packet.size());
  });
}

}  // namespace

void run(Input input) {
  static Program program;
  switch (input.byte() % 8) {
    case 6: return read_trains(input);
    case 0: return ask(input.text());
    case 1:
      return await_hang_up(
          say(Program::socket_named(""), message_of(std::array<uint64_t, 2>{shm::kLayoutVersion, 0x8000'00fe}), input));
    case 2:
      await_hang_up(say(Program::socket_named("qp1-v2/"), sound_mad(), input));
      return program.turn_requests_down();
    case 4:
      return await_hang_up(
          say(Program::socket_named(""), message_of(shm::Note{shm::Note::Kind::kWantRing}), input, true));
    case 3: return tell_holder(link::kHolderName, message_of(link::LeaseRequest{kLoopback, 0, 1}), input);
    default: return tell_holder("qp1-v2/0", sound_mad(), input);
  }
}

}  // namespace uroce::fuzz
