// Random sequences of calls, valid and not, on two RC connections, against a model that shares no code with uroce.
// RC_PARAMS="seed=N max_success=M" tries others.
#include <rapidcheck.h>

#include <cstring>
#include <deque>
#include <map>

#include "reliability/common.h"

namespace uroce::test {
namespace {

constexpr size_t kQps = 4;  // Each is connected to the one whose index differs in the lowest bit.
constexpr size_t kBytes = 3 * kPage;
constexpr uint32_t kReceiveDepth = 4;
// A request that finds no receive, or no peer, fails soon.
constexpr QpOptions kHasty{.cap = {16, kReceiveDepth, 1, 1, 0}, .timeout = 12, .retries = 2, .rnr_retries = 0};

enum class Verb : uint8_t { kReceive, kSend, kWrite, kRead, kFetchAdd, kFail, kReconnect };
enum class Flaw : uint8_t { kNone, kLocalKey, kRemoteKey, kRemoteRange };

struct Call {
  Verb verb;
  size_t qp;
  size_t local, remote, length;
  Flaw flaw;
  bool signalled;
};

std::ostream& operator<<(std::ostream& out, const Call& call) {
  constexpr auto kVerbs = std::to_array({"receive", "send", "write", "read", "fetch-add", "fail", "reconnect"});
  constexpr auto kFlaws = std::to_array({"", " bad-lkey", " bad-rkey", " past-the-end"});
  return out << kVerbs.at(static_cast<size_t>(call.verb)) << " qp" << call.qp << " local " << call.local << " remote "
             << call.remote << " length " << call.length << kFlaws.at(static_cast<size_t>(call.flaw))
             << (call.signalled ? " signalled" : "");
}

rc::Gen<Call> any_call() {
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
Call tidied(Call call) {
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

constexpr bool kOfReceive = true;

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

class Device {
 public:
  explicit Device(const Side& side) : side_(side) {
    for (size_t index = 0; index < kQps; ++index)
      qps_.at(index) = side.new_qp(kHasty), memory.at(index) = side.buffer(kBytes);
  }

  std::array<Buffer, kQps> memory{};

  void reconnect(size_t one) {
    for (const size_t end : {one, one ^ 1}) MUST(move_to(qps_.at(end), IBV_QPS_RESET));
    QpOptions options = kHasty;
    options.psn = psn_ += 0x10000;  // Or a late packet of the last connection could pass for a new one.
    for (const size_t end : {one, one ^ 1})
      side_.connect(qps_.at(end), side_.address_of(qps_.at(end ^ 1), options), options);
  }

  Outcome apply(const Call& call, uint64_t id, const Outcome& expected) {
    Outcome outcome{.accepted = make(call, id) == 0};
    for (size_t left = expected.count(); left > 0; --left) note(side_.completion(), outcome);
    for (size_t left = expected.access_errors.size(); left > 0; --left)
      outcome.access_errors.push_back(index_of(side_.expect_event(IBV_EVENT_QP_ACCESS_ERR).element.qp->qp_num));
    return outcome;
  }

  // Anything more is a surprise.
  bool is_quiet() const {
    ibv_wc wc{};
    return ibv_poll_cq(side_.cq, 1, &wc) == 0 && !is_readable(side_.context->async_fd, 0ms);
  }
  bool has_failed(size_t index) const { return state_of(qps_.at(index)) == IBV_QPS_ERR; }

 private:
  static constexpr uint64_t kReceiveMark = uint64_t{1} << 32;

  size_t index_of(uint32_t qpn) const { return std::ranges::find(qps_, qpn, &ibv_qp::qp_num) - qps_.begin(); }

  void note(const ibv_wc& wc, Outcome& outcome) const {
    const bool of_receive = (wc.wr_id & kReceiveMark) != 0;
    outcome.completions[{index_of(wc.qp_num), of_receive}].emplace_back(
        wc.wr_id & ~kReceiveMark, wc.status, of_receive && wc.status == IBV_WC_SUCCESS ? wc.byte_len : 0);
  }

  int make(const Call& call, uint64_t id) {
    ibv_qp* qp = qps_.at(call.qp);
    if (call.verb == Verb::kFail) return move_to(qp, IBV_QPS_ERR);
    if (call.verb == Verb::kReconnect) return reconnect(call.qp), 0;
    ibv_sge sge = memory.at(call.qp).sge(call.local, call.length);
    Remote remote = memory.at(call.qp ^ 1).remote() + call.remote;
    if (call.flaw == Flaw::kLocalKey) sge.lkey ^= 0x55;
    if (call.flaw == Flaw::kRemoteKey) remote.rkey ^= 0x55;
    if (call.verb == Verb::kReceive) return try_receive(qp, {sge}, id | kReceiveMark);
    constexpr auto kOpcodes =
        std::to_array({IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD});
    Request request{kOpcodes.at(static_cast<size_t>(call.verb) - static_cast<size_t>(Verb::kSend)), {sge}, remote};
    if (call.verb == Verb::kFetchAdd) request.operands(call.local);
    return request.id(id).flags(call.signalled ? IBV_SEND_SIGNALED : 0).try_post(qp);
  }

  const Side& side_;
  std::array<ibv_qp*, kQps> qps_{};
  uint32_t psn_ = 0;
};

void compare(Device& device, const std::vector<Call>& calls) {
  Model model;
  for (size_t index = 0; index < kQps; ++index) {
    if (index % 2 == 0) device.reconnect(index);
    device.memory.at(index).put(0, model.qps.at(index).memory = pattern(index, kBytes));
  }
  uint64_t id = 0;
  for (const Call& untidy : calls) {
    Call call = tidied(untidy);
    // On the wire, nothing tells when an unsignalled request is over.
    call.signalled = call.signalled || is_on_wire();
    const Outcome expected = model.apply(call, ++id);
    const Outcome outcome = device.apply(call, id, expected);
    RC_ASSERT(outcome.accepted == expected.accepted);
    RC_ASSERT(outcome.completions == expected.completions);
    RC_ASSERT(outcome.access_errors == expected.access_errors);
    if (const auto failed = std::exchange(model.undefined, std::nullopt))
      std::ranges::copy(device.memory.at(failed->qp).copy(failed->local, failed->length),
                        &model.qps.at(failed->qp).memory[failed->local]);
    for (size_t index = 0; index < kQps; ++index) {
      RC_ASSERT(device.has_failed(index) == model.qps.at(index).failed);
      RC_ASSERT(static_cast<bool>(holds(device.memory.at(index).bytes, model.qps.at(index).memory)));
    }
    RC_ASSERT(device.is_quiet());
  }
}

TEST(Model, AgreesOnCompletionsEventsAndMemory) {
  alone([](Side& side) {
    setenv("RC_PARAMS", is_soaking() ? "seed=1 max_success=1000" : "seed=1 max_success=40 max_size=60", 0);
    Device device{side};
    EXPECT_TRUE(rc::check([&] { compare(device, *rc::gen::container<std::vector<Call>>(any_call())); }));
  });
}

TEST(Model, AgreesWhenAReceiveHasABadKeyAndIsAlsoTooShort) {
  alone([](Side& side) {
    Device device{side};
    for (const size_t room : {1000, 1023}) {
      const std::vector<Call> calls{{Verb::kReceive, 0, 0, 0, room, Flaw::kLocalKey, true},
                                    {Verb::kSend, 1, 0, 0, 1024, Flaw::kNone, true}};
      EXPECT_NO_THROW(compare(device, calls));
    }
  });
}

}  // namespace
}  // namespace uroce::test
