// packets MTU: the least that RoCE over UDP sockets must do, between the hosts of scripts/two-hosts. The sender stages
// each packet of a 64 KiB message and takes its CRC; the receiver checks that and copies it into place. There is no
// queue, key or header, and the window is kept in shared memory in place of ACKs. Prints bytes a second.
#include <arpa/inet.h>
#include <isa-l/crc.h>
#include <netinet/udp.h>

#include <iostream>
#include <vector>

#include "ranks.h"

using namespace rig;

namespace {

constexpr size_t kMessageBytes = 65536;
constexpr size_t kHeaderBytes = 12;
constexpr size_t kDatagramBytes = 65'487;
constexpr size_t kWindowBytes = 512 << 10;

uint32_t crc_of(const std::byte* packet, size_t payload_bytes) {
  return crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(packet), kHeaderBytes + payload_bytes);
}

int udp_socket(int option, int value) {
  const int made = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
  const int buffer = 4 << 20;
  for (const int which : {SO_RCVBUF, SO_SNDBUF}) setsockopt(made, SOL_SOCKET, which, &buffer, sizeof buffer);
  check(setsockopt(made, IPPROTO_UDP, option, &value, sizeof value) == 0, "setsockopt");
  return made;
}

void stream(size_t rank, Board& board, size_t mtu) {
  const size_t packet_bytes = kHeaderBytes + mtu + sizeof(uint32_t);
  const size_t train_bytes = kDatagramBytes / packet_bytes * packet_bytes;
  std::vector<std::byte> memory(kMessageBytes);
  std::vector<std::byte> train(train_bytes);
  const sockaddr_in address{AF_INET, htons(4791), {inet_addr("192.0.2.1")}, {}};
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const int own = rank == 0 ? udp_socket(UDP_GRO, 1) : udp_socket(UDP_SEGMENT, static_cast<int>(packet_bytes));
  check(rank != 0 || bind(own, generic, sizeof address) == 0, "bind");
  int buffer_bytes = 0;
  socklen_t size_of_option = sizeof buffer_bytes;
  check(getsockopt(own, SOL_SOCKET, SO_RCVBUF, &buffer_bytes, &size_of_option) == 0, "getsockopt");
  const size_t window = std::min<size_t>(kWindowBytes, buffer_bytes / 3);
  board.meet();
  const auto began = Clock::now();
  for (size_t done = 0; !board.over;) {
    if (rank == 0) {
      const ssize_t size = recv(own, train.data(), train.size(), 0);
      for (ssize_t at = 0; at < size; at += static_cast<ssize_t>(packet_bytes), done += mtu) {
        const uint32_t crc = crc_of(&train[at], mtu);
        check(std::memcmp(&crc, &train[at + kHeaderBytes + mtu], sizeof crc) == 0, "the CRC");
        std::memcpy(&memory[done % kMessageBytes], &train[at + kHeaderBytes], mtu);
      }
      board.bytes = done;
      board.over = seconds_since(began) > 1;
    } else if (done - board.bytes < window) {
      for (size_t at = 0; at < train.size(); at += packet_bytes, done += mtu) {
        std::memcpy(&train[at + kHeaderBytes], &memory[done % kMessageBytes], mtu);
        const uint32_t crc = crc_of(&train[at], mtu);
        std::memcpy(&train[at + kHeaderBytes + mtu], &crc, sizeof crc);
      }
      check(sendto(own, train.data(), train.size(), 0, generic, sizeof address) > 0, "sendto");
    }
  }
  if (rank == 0) report("bytes_a_second", static_cast<double>(board.bytes) / seconds_since(began));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: packets MTU");
  made(std::getenv("HOST_B"), "HOST_B");
  alarm(100);
  run_ranks(2, [mtu = std::stoul(argv[1])](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    if (rank != 0) move_to_other_host();
    stream(rank, board, mtu);
  });
} catch (const std::exception& error) {
  std::cerr << "packets: " << error.what() << '\n';
  return 1;
}
