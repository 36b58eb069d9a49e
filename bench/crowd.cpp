// crowd WHAT AMOUNT: measurements that take several processes. Prints a name and a figure on each line.
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <map>
#include <numeric>
#include <span>
#include <thread>
#include <vector>

#include "ranks.h"

using namespace rig;

namespace {

constexpr uint32_t kMessageBytes = 65536;

void all_to_all(size_t count) {
  constexpr int kRounds = 200;
  const auto began = Clock::now();
  run_ranks(count, [&](size_t rank, Board& board) {
    const Device device;
    const ibv_mr* region = device.region(2 * kPage);
    ibv_cq* cq = device.cq(4 * kMostProcesses);
    const auto qps = connect_to(count, rank, board, device, cq, region);
    const auto connected = Clock::now();
    if (rank == 0) report("connect_milliseconds", seconds_since(began) * 1e3);
    for (int round = 0; round < kRounds; ++round) {
      for (const auto& [peer, qp] : qps) post_receive(qp, part_of(region, kPage + peer * 8, 8));
      board.meet();
      for (const auto& [peer, qp] : qps) post(qp, IBV_WR_SEND, part_of(region, 0, 8), {});
      board.meet();
      for (size_t left = 2 * qps.size(); left > 0; --left) await(cq);
    }
    board.meet();
    if (rank != 0) return;
    report("messages_a_second", static_cast<double>(count * qps.size()) * kRounds / seconds_since(connected));
    report("descriptors", static_cast<double>(std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {})));
  });
}

// Under scripts/two-hosts. The senders are on host B.
void into_one(size_t senders) {
  constexpr std::chrono::milliseconds kTime{1000};
  constexpr int kInFlight = 16;
  run_ranks(senders + 1, [&](size_t rank, Board& board) {
    if (rank != 0) move_to_other_host();
    const Device device;
    const ibv_mr* region = device.region(kMessageBytes);
    ibv_cq* cq = device.cq();
    const auto qps = connect_to(rank == 0 ? senders + 1 : 1, rank, board, device, cq, region);
    if (rank == 0) {
      std::this_thread::sleep_for(kTime / 4);
      const uint64_t before = board.bytes;
      const auto began = Clock::now();
      std::this_thread::sleep_for(kTime);
      report("bytes_a_second", static_cast<double>(board.bytes - before) / seconds_since(began));
      board.over = true;
      return;
    }
    const auto write = [&] {
      post(qps.at(0), IBV_WR_RDMA_WRITE, part_of(region, 0, kMessageBytes), board.cards[0][rank]);
    };
    for (int posted = 0; posted < kInFlight; ++posted) write();
    for (; !board.over; board.bytes += kMessageBytes) await(cq), write();
    for (int left = kInFlight; left > 0; --left) await(cq);
  });
}

// WRITEs from host B on that many QPs, which between them always have at least 16 posted.
void on_many_qps(size_t count) {
  constexpr std::chrono::milliseconds kTime{1500};
  run_ranks(2, [&](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    if (rank != 0) move_to_other_host();
    const Device device;
    const ibv_mr* region = device.region(kMessageBytes);
    const size_t posted = std::max<size_t>(count, 16);
    ibv_cq* cq = device.cq(static_cast<int>(posted));
    std::map<uint32_t, ibv_qp*> qps;
    while (qps.size() < count) {
      ibv_qp* qp = connect_to(2, rank, board, device, cq, region).begin()->second;
      qps[qp->qp_num] = qp;
    }
    if (rank == 0) return;
    const auto write = [&](ibv_qp* qp) {
      post(qp, IBV_WR_RDMA_WRITE, part_of(region, 0, kMessageBytes), board.cards[0][1]);
    };
    const auto began = Clock::now();
    size_t messages = 0;
    while (messages < posted) {
      for (const auto& [number, qp] : qps) write(qp), ++messages;
    }
    size_t left = messages;
    for (; Clock::now() < began + kTime; ++messages) write(qps.at(await(cq).qp_num));
    for (; left > 0; --left) await(cq);
    report("bytes_a_second", static_cast<double>(messages * kMessageBytes) / seconds_since(began));
  });
}

// SENDs to a receiver that adds up every byte before it posts the buffer again.
void to_a_reader(size_t messages) {
  constexpr size_t kBuffers = 8;
  run_ranks(2, [&](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    const Device device;
    const ibv_mr* region = device.region(kBuffers * kMessageBytes);
    ibv_cq* cq = device.cq();
    ibv_qp* qp = connect_to(2, rank, board, device, cq, region).begin()->second;
    if (rank == 1) {
      for (size_t sent = 0; sent < messages; ++sent)
        post(qp, IBV_WR_SEND, part_of(region, 0, kMessageBytes), {}), await(cq);
      return;
    }
    const auto offer = [&](size_t buffer) {
      post_receive(qp, part_of(region, buffer * kMessageBytes, kMessageBytes), buffer);
    };
    const auto began = Clock::now();
    for (size_t buffer = 0; buffer < kBuffers; ++buffer) offer(buffer);
    for (size_t received = 0; received < messages; ++received) {
      constexpr size_t kWords = kMessageBytes / sizeof(uint64_t);
      const size_t buffer = await(cq).wr_id;
      const std::span words{static_cast<const uint64_t*>(region->addr) + buffer * kWords, kWords};
      check(std::reduce(words.begin(), words.end()) == 0x0101'0101'0101'0101 * kWords, "the message's sum");
      offer(buffer);
    }
    report("bytes_a_second", static_cast<double>(messages * kMessageBytes) / seconds_since(began));
  });
}

// A correct program, so that --strict has nothing to say: each SEND in flight and each receive has a page of its own.
void with_full_queue(size_t messages) {
  run_ranks(2, [&](size_t rank, Board& board) {
    pin_to_nth_cpu(rank);
    const Device device;
    const ibv_mr* region = device.region(kDepth * kPage);
    ibv_cq* cq = device.cq();
    ibv_qp* qp = connect_to(2, rank, board, device, cq, region).begin()->second;
    const auto began = Clock::now();
    for (size_t count = 0; count < messages + kDepth; ++count) {
      if (count >= kDepth) await(cq);
      const ibv_sge page = part_of(region, count % kDepth * kPage, kPage);
      if (count < messages) rank == 0 ? post_receive(qp, page, count) : post(qp, IBV_WR_SEND, page, {});
    }
    if (rank == 0) report("bytes_a_second", static_cast<double>(messages * kPage) / seconds_since(began));
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(size_t)> measurements{{"mesh", all_to_all},
                                                             {"incast", into_one},
                                                             {"qps", on_many_qps},
                                                             {"reader", to_a_reader},
                                                             {"sends", with_full_queue}};
  if (argc != 3 || !measurements.contains(argv[1]))
    throw std::runtime_error("usage: crowd mesh|incast|qps|reader|sends AMOUNT");
  alarm(100);
  measurements.at(argv[1])(std::stoul(argv[2]));
} catch (const std::exception& error) {
  std::cerr << "crowd: " << error.what() << '\n';
  return 1;
}
