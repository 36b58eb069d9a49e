// Calls, valid and not, on two connections, and a model of what they lead to that shares no code with uroce.
#pragma once

#include <rapidcheck.h>

#include <cstring>
#include <deque>
#include <map>
#include <set>

#include "support/side.h"

namespace uroce::test::model {

inline constexpr size_t kQps = 4;  // Each is connected to the one whose index differs in the lowest bit.
inline constexpr size_t kBytes = 3 * kPage;
inline constexpr uint32_t kReceiveDepth = 4;
inline constexpr uint32_t kSendDepth = 16;
inline constexpr size_t kLongestBatch = kSendDepth + 2;
inline constexpr size_t kMtu = 1024;
// A request that finds no receive, or no peer, fails soon.
inline constexpr QpOptions kHasty{
    .cap = {kSendDepth, kReceiveDepth, 1, 1, 0}, .timeout = 13, .retries = 2, .rnr_retries = 0};

struct Service {
  ibv_qp_type type = IBV_QPT_RC;
  bool has_srqs = false;  // One for the even QPs, and one for the odd.
};

enum class Verb : uint8_t { kReceive, kSend, kWrite, kRead, kFetchAdd, kFail, kReconnect };
enum class Flaw : uint8_t { kNone, kLocalKey, kRemoteKey, kRemoteRange };

struct Call {
  Verb verb;
  size_t qp;
  size_t local, remote, length;
  Flaw flaw;
  bool signalled;

  bool is_request() const { return verb >= Verb::kSend && verb <= Verb::kFetchAdd; }
  bool fetches() const { return verb == Verb::kRead || verb == Verb::kFetchAdd; }
};

// One call of any kind, or requests on one QP with no poll between them.
struct Batch {
  std::vector<Call> calls;
  bool as_chain = false;
};

inline std::ostream& operator<<(std::ostream& out, const Call& call) {
  constexpr auto kVerbs = std::to_array({"receive", "send", "write", "read", "fetch-add", "fail", "reconnect"});
  constexpr auto kFlaws = std::to_array({"", " bad-lkey", " bad-rkey", " past-the-end"});
  return out << kVerbs.at(static_cast<size_t>(call.verb)) << " qp" << call.qp << " local " << call.local << " remote "
             << call.remote << " length " << call.length << kFlaws.at(static_cast<size_t>(call.flaw))
             << (call.signalled ? " signalled" : "");
}

inline std::ostream& operator<<(std::ostream& out, const Batch& batch) {
  out << (batch.as_chain ? "chain {" : "{");
  for (const Call& call : batch.calls) out << ' ' << call << ';';
  return out << " }";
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

// Not yet of one QP or of one service; see `fitted`.
inline rc::Gen<Batch> any_batch() {
  using namespace rc::gen;
  const auto lengths = weightedElement<size_t>({{8, 1}, {4, 3}, {3, 8}, {1, 3 * kLongestBatch}});
  return construct<Batch>(
      mapcat(lengths, [](size_t length) { return container<std::vector<Call>>(length, any_call()); }),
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
  size_t accepted = 0;                                   // How many calls of the batch.
  std::map<std::pair<size_t, bool>, std::vector<Completion>> completions;
  std::multiset<std::pair<size_t, int>> events;  // The QP and the type.

  size_t count() const {
    size_t sum = 0;
    for (const auto& [queue, list] : completions) sum += list.size();
    return sum;
  }
};

inline constexpr bool kOfReceive = true;

class Model {
 public:
  using Receives = std::deque<std::pair<uint64_t, Call>>;
  struct Qp {
    ibv_qp_state state = IBV_QPS_RTS;
    Receives receives;
    Bytes memory;

    bool failed() const { return state == IBV_QPS_ERR; }
  };
  // Bytes of a receive whose content nothing promises.
  struct Undefined {
    size_t qp, offset, length;
  };

  Service service;
  std::array<Qp, kQps> qps;
  std::vector<Undefined> undefined;
  bool unseen = false;      // The last message that went out left no trace, so it may still be on its way.
  bool unreported = false;  // The last request had no completion.

  // The calls are numbered from `id` on. Every earlier request has been reported.
  Outcome apply(std::span<const Call> calls, uint64_t id) {
    outcome_ = {};
    unseen = unreported = false;
    for (const Call& call : calls) {
      if (!accept(call, id++)) break;
      ++outcome_.accepted;
    }
    return outcome_;
  }

 private:
  bool accept(const Call& call, uint64_t id) {
    Qp& qp = qps.at(call.qp);
    if (call.verb == Verb::kFail) {
      fail(call.qp);
    } else if (call.verb == Verb::kReconnect) {
      for (Qp* end : {&qp, &qps.at(call.qp ^ 1)}) *end = {.memory = end->memory};
    } else if (call.verb == Verb::kReceive) {
      if (receives_of(call.qp).size() == kReceiveDepth) return false;
      receives_of(call.qp).emplace_back(id, call);
      if (qp.failed()) fail(call.qp);
    } else {
      if (outcome_.accepted == kSendDepth) return false;
      request(call, id);
    }
    return true;
  }

  Receives& receives_of(size_t index) { return service.has_srqs ? srqs_.at(index % 2) : qps.at(index).receives; }

  void finish_receive(size_t index, ibv_wc_status status, size_t length = 0) {
    outcome_.completions[{index, kOfReceive}].emplace_back(receives_of(index).front().first, status, length);
    receives_of(index).pop_front();
    unseen = false;
  }

  // An SRQ keeps its receives for the other QP.
  void fail(size_t index) {
    Qp& qp = qps.at(index);
    if (service.has_srqs && !qp.failed()) outcome_.events.emplace(index, IBV_EVENT_QP_LAST_WQE_REACHED);
    qp.state = IBV_QPS_ERR;
    while (!qp.receives.empty()) finish_receive(index, IBV_WC_WR_FLUSH_ERR);
  }

  void request(const Call& call, uint64_t id) {
    Qp& qp = qps.at(call.qp);
    const bool reliable = service.type == IBV_QPT_RC;
    ibv_wc_status status = IBV_WC_WR_FLUSH_ERR;
    if (qp.state == IBV_QPS_RTS && call.flaw == Flaw::kLocalKey && !call.fetches()) {
      status = IBV_WC_LOC_PROT_ERR;
    } else if (qp.state == IBV_QPS_RTS) {
      status = reliable ? carry_out(call) : (carry_out_unreliably(call), IBV_WC_SUCCESS);
    }
    unreported = !call.signalled && status == IBV_WC_SUCCESS;
    if (!unreported) outcome_.completions[{call.qp, !kOfReceive}].emplace_back(id, status, 0);
    if (status == IBV_WC_SUCCESS || qp.failed()) return;
    if (reliable) return fail(call.qp);
    qp.state = IBV_QPS_SQE;
  }

  static bool is_out_of_bounds(const Call& call) {
    return call.flaw == Flaw::kRemoteKey || call.flaw == Flaw::kRemoteRange;
  }

  ibv_wc_status carry_out(const Call& call) {
    const size_t other = call.qp ^ 1;
    Qp& peer = qps.at(other);
    uint8_t* local = &qps.at(call.qp).memory[call.local];
    if (peer.failed()) return IBV_WC_RETRY_EXC_ERR;
    if (call.verb == Verb::kSend) return deliver(other, {local, call.length});
    if (is_out_of_bounds(call)) {
      outcome_.events.emplace(other, IBV_EVENT_QP_ACCESS_ERR);
      fail(other);
      return IBV_WC_REM_ACCESS_ERR;
    }
    uint8_t* remote = &peer.memory[call.remote];
    if (call.verb == Verb::kWrite) std::memcpy(remote, local, call.length);
    if (call.fetches() && call.flaw != Flaw::kLocalKey) std::memcpy(local, remote, call.length);
    if (call.verb == Verb::kFetchAdd) {
      uint64_t word = 0;
      std::memcpy(&word, remote, 8);
      word += call.local;
      std::memcpy(remote, &word, 8);
    }
    return call.flaw == Flaw::kLocalKey ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS;
  }

  // What the responder cannot take, it drops. For a datagram, the remote key is the Q_Key.
  void carry_out_unreliably(const Call& call) {
    Qp& peer = qps.at(call.qp ^ 1);
    const std::span message{&qps.at(call.qp).memory[call.local], call.length};
    unseen = true;
    if (peer.failed() || (service.type == IBV_QPT_UD && call.flaw == Flaw::kRemoteKey)) return;
    if (call.verb == Verb::kSend) {
      deliver(call.qp ^ 1, message);
    } else if (!is_out_of_bounds(call)) {
      unseen = peer.memory[call.remote + call.length - 1] == message.back();
      std::ranges::copy(message, &peer.memory[call.remote]);
    }
  }

  ibv_wc_status deliver(size_t index, std::span<const uint8_t> message) {
    if (receives_of(index).empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
    const Call receive = receives_of(index).front().second;
    const size_t header = service.type == IBV_QPT_UD ? kGrhBytes : 0;
    if (header + message.size() <= receive.length && receive.flaw != Flaw::kLocalKey) {
      std::ranges::copy(message, &qps.at(receive.qp).memory[receive.local + header]);
      undefined.push_back({receive.qp, receive.local, header});
      finish_receive(index, IBV_WC_SUCCESS, header + message.size());
      return IBV_WC_SUCCESS;
    }
    // Packets arrive one by one, so a bad key shows first if the first packet fits.
    const bool too_long =
        header + (receive.flaw == Flaw::kLocalKey ? std::min(message.size(), kMtu) : message.size()) > receive.length;
    finish_receive(index, too_long ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR);
    fail(index);
    undefined.push_back({receive.qp, receive.local, receive.length});
    return too_long ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
  }

  std::array<Receives, 2> srqs_;
  Outcome outcome_;
};

// The nearest call that the service has. Most receives are long enough, so that connections last.
inline Call fitted(Call call, const Service& service) {
  if (service.type == IBV_QPT_UC && call.fetches()) call.verb = call.verb == Verb::kRead ? Verb::kSend : Verb::kWrite;
  if (service.type == IBV_QPT_UD && call.is_request()) call.verb = Verb::kSend, call.length %= kMtu;
  if (call.verb == Verb::kReceive && call.remote % 4 != 0) call.length = kBytes / 2 - 1;
  return tidied(call);
}

// The nearest batch whose end a test can see.
inline Batch fitted(const Batch& wanted, const Model& model) {
  const Call& first = wanted.calls.front();
  if (!first.is_request()) return {{fitted(first, model.service)}};
  Batch reconnection{{{Verb::kReconnect, first.qp}}};
  // Requests of a failed QP are all alike, and those to one take long.
  if ((model.qps.at(first.qp).state != IBV_QPS_RTS && first.local % 2 != 0) ||
      (model.qps.at(first.qp).state == IBV_QPS_RTS && model.qps.at(first.qp ^ 1).failed() && first.local % 16 != 0))
    return reconnection;

  Batch batch{{}, wanted.as_chain};
  // A long batch is to fill the queue, which it would seldom do before an error.
  const bool is_long = wanted.calls.size() > kLongestBatch;
  for (Call call : wanted.calls) {
    if (!call.is_request() || batch.calls.size() == kLongestBatch) continue;
    call.qp = first.qp;
    if (is_long && call.verb == Verb::kSend) call.verb = Verb::kWrite;
    if (is_long) call.flaw = Flaw::kNone;
    // Or a full queue would stay so.
    call.signalled = call.signalled || batch.calls.size() + 1 == kSendDepth;
    batch.calls.push_back(fitted(call, model.service));
  }
  if (model.service.type == IBV_QPT_RC) return batch;
  for (; !batch.calls.empty(); batch.calls.pop_back()) {
    batch.calls.back().signalled = true;
    Model trial = model;
    trial.apply(batch.calls, 0);
    if (!trial.unseen) return batch;
  }
  if (model.qps.at(first.qp ^ 1).failed()) return reconnection;
  return {{fitted(Call{Verb::kReceive, first.qp ^ 1, first.remote, 1}, model.service)}};
}

}  // namespace uroce::test::model
