// Calls, valid and not, on two RC connections, and a model of what they lead to that shares no code with uroce.
#pragma once

#include <rapidcheck.h>

#include <cstring>
#include <deque>
#include <map>

#include "support/side.h"

namespace uroce::test::model {

inline constexpr size_t kQps = 4;  // Each is connected to the one whose index differs in the lowest bit.
inline constexpr size_t kBytes = 3 * kPage;
inline constexpr uint32_t kReceiveDepth = 4;
// A request that finds no receive, or no peer, fails soon.
inline constexpr QpOptions kHasty{.cap = {16, kReceiveDepth, 1, 1, 0}, .timeout = 13, .retries = 2, .rnr_retries = 0};

enum class Verb : uint8_t { kReceive, kSend, kWrite, kRead, kFetchAdd, kFail, kReconnect };
enum class Flaw : uint8_t { kNone, kLocalKey, kRemoteKey, kRemoteRange };

struct Call {
  Verb verb;
  size_t qp;
  size_t local, remote, length;
  Flaw flaw;
  bool signalled;
};

inline std::ostream& operator<<(std::ostream& out, const Call& call) {
  constexpr auto kVerbs = std::to_array({"receive", "send", "write", "read", "fetch-add", "fail", "reconnect"});
  constexpr auto kFlaws = std::to_array({"", " bad-lkey", " bad-rkey", " past-the-end"});
  return out << kVerbs.at(static_cast<size_t>(call.verb)) << " qp" << call.qp << " local " << call.local << " remote "
             << call.remote << " length " << call.length << kFlaws.at(static_cast<size_t>(call.flaw))
             << (call.signalled ? " signalled" : "");
}

inline rc::Gen<Call> any_call() {
  using namespace rc::gen;
  const auto below = [](size_t limit) { return resize(rc::kNominalSize, inRange<size_t>(0, limit)); };
  return construct<Call>(
      weightedElement<Verb>({{12, Verb::kReceive},
                             {5, Verb::kSend},
                             {5, Verb::kWrite},
                             {5, Verb::kRead},
                             {2, Verb::kFetchAdd},
                             {1, Verb::kFail},
                             {4, Verb::kReconnect}}),
      below(kQps), below(kBytes / 2), below(kBytes / 2), oneOf(below(64), below(kBytes / 2)),
      weightedElement<Flaw>({{30, Flaw::kNone}, {1, Flaw::kLocalKey}, {1, Flaw::kRemoteKey}, {1, Flaw::kRemoteRange}}),
      arbitrary<bool>());
}

// Requests are never empty, since an empty one needs no valid key. An atomic's place is aligned.
inline Call tidied(Call call) {
  call.length = call.verb == Verb::kFetchAdd ? 8 : call.length + 1;
  if (call.verb == Verb::kFetchAdd) call.remote -= call.remote % 8;
  if (call.flaw == Flaw::kRemoteRange) call.remote = call.verb == Verb::kFetchAdd ? kBytes : kBytes - call.length + 1;
  return call;
}

// What a call leads to. Completions are by QP and by queue, since no order holds between those.
struct Outcome {
  using Completion = std::tuple<uint64_t, int, size_t>;  // wr_id, status, and the length of a successful receive.
  bool accepted = true;
  std::map<std::pair<size_t, bool>, std::vector<Completion>> completions;
  std::vector<size_t> access_errors;  // The QPs that get that event.

  size_t count() const {
    size_t sum = 0;
    for (const auto& [queue, list] : completions) sum += list.size();
    return sum;
  }
};

inline constexpr bool kOfReceive = true;

class Model {
 public:
  struct Qp {
    bool failed = false;
    uint32_t slots_taken = 0;
    std::deque<std::pair<uint64_t, Call>> receives;
    Bytes memory;
  };
  std::array<Qp, kQps> qps;

  Outcome apply(const Call& call, uint64_t id) {
    outcome_ = {};
    Qp& qp = qps.at(call.qp);
    if (call.verb == Verb::kFail) {
      fail(call.qp);
    } else if (call.verb == Verb::kReconnect) {
      for (Qp* end : {&qp, &qps.at(call.qp ^ 1)}) *end = {.memory = end->memory};
    } else if (call.verb == Verb::kReceive) {
      outcome_.accepted = qp.receives.size() < kReceiveDepth;
      if (outcome_.accepted) qp.receives.emplace_back(id, call);
      if (qp.failed) fail(call.qp);
    } else if (outcome_.accepted = qp.slots_taken < kHasty.cap.max_send_wr; outcome_.accepted) {
      const ibv_wc_status status = qp.failed ? IBV_WC_WR_FLUSH_ERR : carry_out(call);
      const bool completes = call.signalled || status != IBV_WC_SUCCESS;
      qp.slots_taken = completes ? 0 : qp.slots_taken + 1;
      if (completes) outcome_.completions[{call.qp, !kOfReceive}].emplace_back(id, status, 0);
      if (status != IBV_WC_SUCCESS) fail(call.qp);
    }
    return outcome_;
  }

 private:
  void finish_receive(size_t index, ibv_wc_status status, size_t length = 0) {
    outcome_.completions[{index, kOfReceive}].emplace_back(qps.at(index).receives.front().first, status, length);
    qps.at(index).receives.pop_front();
  }

  void fail(size_t index) {
    qps.at(index).failed = true;
    while (!qps.at(index).receives.empty()) finish_receive(index, IBV_WC_WR_FLUSH_ERR);
  }

  ibv_wc_status carry_out(const Call& call) {
    const size_t other = call.qp ^ 1;
    Qp& peer = qps.at(other);
    uint8_t* local = &qps.at(call.qp).memory[call.local];
    const bool fetches = call.verb == Verb::kRead || call.verb == Verb::kFetchAdd;
    if (call.flaw == Flaw::kLocalKey && !fetches) return IBV_WC_LOC_PROT_ERR;
    if (peer.failed) return IBV_WC_RETRY_EXC_ERR;
    if (call.verb == Verb::kSend) return deliver(other, {local, call.length});
    if (call.flaw == Flaw::kRemoteKey || call.flaw == Flaw::kRemoteRange) {
      outcome_.access_errors.push_back(other);
      fail(other);
      return IBV_WC_REM_ACCESS_ERR;
    }
    uint8_t* remote = &peer.memory[call.remote];
    if (call.verb == Verb::kWrite) std::memcpy(remote, local, call.length);
    if (fetches && call.flaw != Flaw::kLocalKey) std::memcpy(local, remote, call.length);
    if (call.verb == Verb::kFetchAdd) {
      uint64_t word = 0;
      std::memcpy(&word, remote, 8);
      word += call.local;
      std::memcpy(remote, &word, 8);
    }
    return call.flaw == Flaw::kLocalKey ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS;
  }

  ibv_wc_status deliver(size_t index, std::span<const uint8_t> message) {
    Qp& qp = qps.at(index);
    if (qp.receives.empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
    const Call receive = qp.receives.front().second;
    if (message.size() <= receive.length && receive.flaw != Flaw::kLocalKey) {
      std::ranges::copy(message, &qp.memory[receive.local]);
      finish_receive(index, IBV_WC_SUCCESS, message.size());
      return IBV_WC_SUCCESS;
    }
    // Packets arrive one by one, so a bad key shows first if the first packet fits.
    const bool too_long =
        (receive.flaw == Flaw::kLocalKey ? std::min<size_t>(message.size(), 1024) : message.size()) > receive.length;
    finish_receive(index, too_long ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR);
    fail(index);
    undefined = receive;
    return too_long ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
  }

  Outcome outcome_;

 public:
  std::optional<Call> undefined;  // A receive that failed, and may hold a part of the message.
};

}  // namespace uroce::test::model
