// Two processes with two connections between them, under --strict or --chaos.
#pragma once

#include "support/trials.h"

namespace uroce::test {

using Variables = std::vector<std::pair<const char*, const char*>>;
inline const Variables kStrict{{"UROCE_STRICT", "1"}};
inline const Variables kChaos{{"UROCE_CHAOS", "1"}, {"UROCE_SEED", "1"}};
inline const Variables kStrictChaos{{"UROCE_STRICT", "1"}, {"UROCE_CHAOS", "1"}, {"UROCE_SEED", "1"}};

inline constexpr size_t kPairBytes = 256 << 10;

struct Pair : Link {
  ibv_qp* other_qp;

  Request write(size_t from, size_t length, size_t to) const {
    return Request{IBV_WR_RDMA_WRITE, {local.sge(from, length)}, remote + to};
  }
  Request read(size_t to, size_t length, size_t from) const {
    return Request{IBV_WR_RDMA_READ, {local.sge(to, length)}, remote + from};
  }
  Request add(size_t to, size_t word) const {
    return Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {local.sge(to, 8)}, remote + word}.operands(1);
  }
  Request send(size_t from, size_t length) const { return Request{IBV_WR_SEND, {local.sge(from, length)}}; }
  void complete(int count = 1) const {
    while (count-- > 0) expect_completion();
  }
};
using PairBody = std::function<void(Pair&)>;

inline void run_pair(
    const Variables& variables, const PairBody& initiator, const PairBody& target = [](Pair&) {}) {
  const auto paired = [](uint64_t seed, const PairBody& body) {
    return [seed, &body](Side& side) {
      const QpOptions options{.cap = {64, 256, 4, 4, 64}};
      Pair pair{link_up(side, options, seed, kPairBytes), side.connected_qp(options)};
      body(pair);
    };
  };
  run_configured(variables, {paired(1, initiator), paired(2, target)});
}

inline bool was_said(const std::string& rule) { return explanations().find("[" + rule + "]") != std::string::npos; }
inline void expect_nothing_said() { EXPECT_EQ(explanations(), ""); }

// A request is held back only for a moment, and a thread that loses its core may miss that.
inline void expect_found(const std::string& rule, std::initializer_list<std::string> phrases,
                         const std::function<void()>& race) {
  for (int tries = 0; tries < 20 && !was_said(rule); ++tries) race();
  expect_said(rule, phrases);
}

}  // namespace uroce::test
