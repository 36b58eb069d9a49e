#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support/side.h"
#include "support/surroundings.h"

namespace uroce::test {

// `make soak` asks for the long forms.
inline bool is_soaking() { return std::getenv("TEST_SOAK") != nullptr; }

inline int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// Both ends call it. Each kind of request, on whole and partial pages, with its bytes checked.
inline void expect_working(const Link& link) {
  constexpr size_t kHalf = kLinkBytes / 2;
  const uint64_t own_seed = link.local.mr->rkey;
  const uint64_t peers_seed = link.remote.rkey;
  link.local.put(0, pattern(own_seed, kHalf));
  receive(link.qp, {link.local.sge(kHalf, kHalf)});
  link.meet();
  Request{IBV_WR_SEND, {link.local.sge(0, kHalf)}}.post(link.qp);
  link.expect_completion(), link.expect_completion();
  EXPECT_TRUE(holds(link.local.bytes.subspan(kHalf), pattern(peers_seed, kHalf)));
  link.local.put(kHalf, Bytes(kHalf));
  Request{IBV_WR_RDMA_READ, {link.local.sge(kHalf, kHalf)}, link.remote}.post(link.qp);
  link.expect_completion();
  EXPECT_TRUE(holds(link.local.bytes.subspan(kHalf), pattern(peers_seed, kHalf)));
  link.meet();
  link.local.word(0) = 40;
  link.meet();
  Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {link.local.sge(kHalf, 8)}, link.remote}.operands(2).post(link.qp);
  link.expect_completion();
  link.meet();
  EXPECT_EQ(link.local.word(0), 42U);
}

inline void link_and_work(Side& side) { expect_working(link_up(side, {}, 1)); }

// `prepare` runs before the device is opened.
inline std::function<void(const Lines&)> working_after(const std::function<void()>& prepare) {
  return [prepare](const Lines& lines) {
    prepare();
    Side side{lines};
    link_and_work(side);
    side.part();
  };
}

}  // namespace uroce::test
