// scale WHAT AMOUNT: what one process pays for having many of something. Prints a name and a figure on each line.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "rig.h"

using namespace rig;

namespace {

double field_of(const std::filesystem::path& file, const std::string& name) {
  std::ifstream text{file};
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with(name)) return std::stod(line.substr(line.find(':') + 1));
  }
  throw std::runtime_error(file.string() + " has no " + name);
}

struct Footprint {
  double kib = field_of("/proc/self/smaps_rollup", "Rss:");
  long descriptors = std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
  long mappings = std::count(std::istreambuf_iterator<char>{std::ifstream{"/proc/self/maps"}.rdbuf()}, {}, '\n');

  void report_growth(double objects) const {
    const Footprint now;
    report("kib_each", (now.kib - kib) / objects);
    report("descriptors", static_cast<double>(now.descriptors - descriptors));
    report("mappings", static_cast<double>(now.mappings - mappings));
  }
};

// The best of several runs, since noise only ever adds time.
template <class Work>
double nanoseconds_each(int count, Work work) {
  double best = 1e9;
  for (int run = 0; run < 7; ++run) {
    const auto began = Clock::now();
    for (int done = 0; done < count; ++done) work();
    best = std::min(best, seconds_since(began));
  }
  return best * 1e9 / count;
}

void send_one(const Pair& pair, const ibv_mr* region) {
  post_receive(pair.far, part_of(region, kPage, 8));
  post(pair.near, IBV_WR_SEND, part_of(region, 0, 8), pair.target);
  await(pair.cq);
  await(pair.cq);
}

void many_qps(size_t count) {
  const Device device;
  const ibv_mr* region = device.region(2 * kPage);
  ibv_cq* cq = device.cq();
  const Pair busy{device, cq, region};
  const auto message_time = [&] { return nanoseconds_each(100'000, [&] { send_one(busy, region); }); };
  const auto poll_time = [&] {
    ibv_wc wc{};
    return nanoseconds_each(1'000'000, [&] { check(ibv_poll_cq(cq, 1, &wc) == 0, "an empty poll"); });
  };
  const double message_alone = message_time();
  const double poll_alone = poll_time();

  const Footprint before;
  std::vector<Pair> pairs;
  pairs.reserve(count / 2);
  const auto began = Clock::now();
  while (pairs.size() < count / 2) pairs.emplace_back(device, cq, region);
  report("microseconds_each", seconds_since(began) * 1e6 / static_cast<double>(count));
  // Every entry of every queue is used, so that all of them are resident.
  for (Pair& pair : pairs) {
    for (uint32_t message = 0; message < 4 * kDepth; ++message) {
      send_one(pair, region);
      std::swap(pair.near, pair.far);
    }
  }
  before.report_growth(static_cast<double>(count));
  report("message_ratio", message_time() / message_alone);
  report("poll_ratio", poll_time() / poll_alone);
}

void many_regions(size_t count) {
  constexpr size_t kInUse = 256;  // The same number at each size, so that the cache has the same work.
  const rlimit descriptors{1024, 1024};
  check(setrlimit(RLIMIT_NOFILE, &descriptors) == 0, "setrlimit");
  const Device device;
  const ibv_mr* source = device.region(kPage);
  const Pair pair{device, device.cq(), source};
  // With a gap after each, no two can share a mapping.
  std::byte* memory = pages(2 * count * kPage);
  const Footprint before;
  std::vector<Card> targets;
  const auto began = Clock::now();
  while (targets.size() < count)
    targets.push_back(device.card(pair.far, device.region(memory + 2 * kPage * targets.size(), kPage)));
  report("microseconds_each", seconds_since(began) * 1e6 / static_cast<double>(count));
  before.report_growth(static_cast<double>(count));

  // Only the source varies, so this times the look-up of a local key.
  std::shuffle(targets.begin(), targets.end(), std::mt19937{count});
  size_t next = 0;
  report("write_nanoseconds", nanoseconds_each(200'000, [&] {
           const Card& from = targets[next++ % kInUse];
           post(pair.near, IBV_WR_RDMA_WRITE, {from.address, 8, from.rkey}, pair.target);
           await(pair.cq);
         }));
}

void register_in_a_loop(size_t size) {
  constexpr int kRounds = 5000;
  const Device device;
  auto* memory = static_cast<std::byte*>(std::memset(pages(size), 1, size));
  const auto began = Clock::now();
  for (int round = 0; round < kRounds; ++round) check(ibv_dereg_mr(device.region(memory, size)) == 0, "ibv_dereg_mr");
  report("microseconds", seconds_since(began) * 1e6 / kRounds);
}

void register_untouched(size_t size) {
  const Device device;
  std::byte* memory = pages(size);
  const Footprint before;
  const auto began = Clock::now();
  device.region(memory, size);
  report("milliseconds", seconds_since(began) * 1e3);
  before.report_growth(1);
}

void many_threads(size_t count) {
  constexpr int kMessages = 500'000;
  const Device device;
  std::vector<std::pair<Pair, ibv_mr*>> lanes;
  while (lanes.size() < count) {
    ibv_mr* region = device.region(2 * kPage);
    lanes.emplace_back(Pair{device, device.cq(), region}, region);
  }
  const auto rate_of = [&](size_t threads) {
    return static_cast<double>(threads) / nanoseconds_each(1, [&] {
             std::vector<std::jthread> running;
             for (size_t index = 0; index < threads; ++index) {
               running.emplace_back([&lane = lanes[index]] {
                 for (int done = 0; done < kMessages; ++done) send_one(lane.first, lane.second);
               });
             }
           });
  };
  report("ratio", rate_of(count) / rate_of(1));
}

void stay_idle(size_t seconds) {
  const Device device;
  const ibv_mr* region = device.region(2 * kPage);
  const Pair pair{device, device.cq(), region};
  for (int done = 0; done < 1000; ++done) send_one(pair, region);
  const auto others = [] {
    std::array<double, 2> wakes_and_time{};
    for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
      if (task.path().filename() == std::to_string(gettid())) continue;
      double nanoseconds = 0;
      std::ifstream{task.path() / "schedstat"} >> nanoseconds;
      wakes_and_time[0] += field_of(task.path() / "status", "voluntary_ctxt_switches");
      wakes_and_time[1] += nanoseconds / 1e3;
    }
    return wakes_and_time;
  };
  std::this_thread::sleep_for(std::chrono::milliseconds{1500});  // Past the last request's ACK timeout.
  const auto before = others();
  std::this_thread::sleep_for(std::chrono::seconds{seconds});
  report("wakes", others()[0] - before[0]);
  report("microseconds", others()[1] - before[1]);
}

// `started` is CLOCK_MONOTONIC in nanoseconds.
void open_device(size_t started) {
  const Device device;
  report("milliseconds", seconds_since(Clock::time_point{std::chrono::nanoseconds{started}}) * 1e3);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(size_t)> measurements{{"qps", many_qps},
                                                             {"regions", many_regions},
                                                             {"loop", register_in_a_loop},
                                                             {"untouched", register_untouched},
                                                             {"threads", many_threads},
                                                             {"idle", stay_idle},
                                                             {"open", open_device}};
  if (argc != 3 || !measurements.contains(argv[1]))
    throw std::runtime_error("usage: scale qps|regions|loop|untouched|threads|idle|open AMOUNT");
  alarm(100);
  measurements.at(argv[1])(std::stoul(argv[2]));
} catch (const std::exception& error) {
  std::cerr << "scale: " << error.what() << '\n';
  return 1;
}
