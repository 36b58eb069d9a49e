// The same calls on a real device, with all QPs in one process or the odd ones in another.
#pragma once

#include "reliability/model.h"
#include "support/habits.h"

namespace uroce::test::model {

// The QPs of one process. Arguments and results are plain data, so that the other process can call it too.
class Host {
 public:
  struct Contact {
    QpAddress address;
    Remote memory;
  };
  struct Connection {
    size_t qp;
    Contact peer;
    uint32_t psn;
  };
  struct Calls {
    std::array<Call, kLongestBatch> list;
    size_t count;
    bool as_chain;
    uint64_t first_id;
  };
  // A completion or an event.
  struct News {
    size_t qp;
    std::optional<ibv_wc> completion;
    ibv_event_type event;
  };
  using Image = std::array<uint8_t, kBytes>;

  Host(const Side& side, const Service& service, Habit habit) : side(side), waiter(side, habit), service_(service) {}

  const Side& side;
  Waiter waiter;

  // Fills the memory of the even or the odd QPs afresh. Only a new SRQ is empty, and it needs new QPs.
  bool renew(const size_t& parity) {
    ibv_srq* old = std::exchange(srqs_.at(parity), service_.has_srqs ? side.new_srq(kReceiveDepth) : nullptr);
    for (size_t index = parity; index < kQps; index += 2) {
      End& end = ends_.at(index);
      if (end.qp == nullptr) end.memory = side.buffer(kBytes);
      if (old != nullptr) MUST(ibv_destroy_qp(std::exchange(end.qp, nullptr)));
      if (end.qp == nullptr) end.qp = side.new_qp({.type = service_.type, .cap = kHasty.cap, .srq = srqs_.at(parity)});
      end.memory.put(0, pattern(index, kBytes));
    }
    if (old != nullptr) MUST(ibv_destroy_srq(old));
    return true;
  }

  Contact reset(const size_t& index) {
    const End& end = ends_.at(index);
    MUST(move_to(end.qp, IBV_QPS_RESET));
    return {side.address_of(end.qp), end.memory.remote()};
  }

  bool connect(const Connection& connection) {
    End& end = ends_.at(connection.qp);
    QpOptions options = kHasty;
    if (!side.is_uroce()) options.timeout = 15;  // It may be emulated.
    end.peer = connection.peer;
    end.peer.address.psn = options.psn = connection.psn;
    side.connect(end.qp, end.peer.address, options);
    if (service_.type == IBV_QPT_UD && end.ah == nullptr) end.ah = side.new_ah(end.peer.address.gid);
    return true;
  }

  // Gives the number that were accepted.
  size_t make(const Calls& calls) {
    const Call& first = calls.list.front();
    ibv_qp* qp = ends_.at(first.qp).qp;
    if (first.verb == Verb::kFail) return move_to(qp, IBV_QPS_ERR) == 0 ? 1 : 0;
    if (first.verb == Verb::kReceive) {
      const uint64_t id = calls.first_id | kReceiveMark;
      const int error =
          qp->srq != nullptr ? try_receive(qp->srq, {sge_of(first)}, id) : try_receive(qp, {sge_of(first)}, id);
      return error == 0 ? 1 : 0;
    }
    std::vector<Request> requests;
    for (size_t index = 0; index < calls.count; ++index) {
      // With no fence, a request may overtake the READ or atomic before it.
      const bool fenced = index > 0 && calls.list.at(index - 1).fetches();
      const Call& call = calls.list.at(index);
      requests.push_back(request_of(call)
                             .id(calls.first_id + index)
                             .flags((call.signalled ? IBV_SEND_SIGNALED : 0) | (fenced ? IBV_SEND_FENCE : 0)));
    }
    if (calls.as_chain) return post_chain(qp, requests).second;
    size_t accepted = 0;
    while (accepted < requests.size() && requests[accepted].try_post(qp) == 0) ++accepted;
    return accepted;
  }

  std::optional<News> next_news(const size_t& /*parity*/) {
    if (const auto wc = waiter.try_completion()) return News{index_of(wc->qp_num), wc, {}};
    if (!is_readable(side.context->async_fd, 0ms)) return std::nullopt;
    ibv_async_event event{};
    MUST(ibv_get_async_event(side.context, &event));
    ibv_ack_async_event(&event);
    return News{static_cast<size_t>(std::ranges::find(ends_, event.element.qp, &End::qp) - ends_.begin()),
                {},
                event.event_type};
  }

  ibv_qp_state state(const size_t& index) { return state_of(ends_.at(index).qp); }

  Image image(const size_t& index) {
    Image bytes{};
    std::ranges::copy(ends_.at(index).memory.bytes, bytes.begin());
    return bytes;
  }

  static constexpr uint64_t kReceiveMark = uint64_t{1} << 32;

 private:
  struct End {
    ibv_qp* qp;
    Buffer memory;
    Contact peer;
    ibv_ah* ah;
  };

  size_t index_of(uint32_t qpn) const {
    return std::ranges::find_if(ends_, [&](const End& end) { return end.qp != nullptr && end.qp->qp_num == qpn; }) -
           ends_.begin();
  }

  ibv_sge sge_of(const Call& call) const {
    ibv_sge sge = ends_.at(call.qp).memory.sge(call.local, call.length);
    if (call.flaw == Flaw::kLocalKey) sge.lkey ^= 0x55;
    return sge;
  }

  Request request_of(const Call& call) const {
    constexpr auto kOpcodes =
        std::to_array({IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD});
    const End& end = ends_.at(call.qp);
    const uint32_t spoiled = call.flaw == Flaw::kRemoteKey ? 0x55 : 0;
    Request request{kOpcodes.at(static_cast<size_t>(call.verb) - static_cast<size_t>(Verb::kSend)),
                    std::vector(call.length == 0 ? 0 : 1, sge_of(call)),
                    {end.peer.memory.address + call.remote, end.peer.memory.rkey ^ spoiled}};
    if (call.verb == Verb::kFetchAdd) request.operands(call.local);
    if (service_.type == IBV_QPT_UD) request.to(end.ah, end.peer.address.qpn, kQkey ^ spoiled);
    return request;
  }

  Service service_;
  std::array<End, kQps> ends_{};
  std::array<ibv_srq*, 2> srqs_{};
};

// Both processes are forks of one, so a function has the same address in each.
using Job = void (*)(Host&);

// The second process. It waits by that habit, until the first has no more jobs.
inline void host_odd_qps(const Side& side, const Service& service, Habit habit) {
  Host host{side, service, habit};
  while (const Job job = host.waiter.hear<Job>()) job(host);
}

class Device {
 public:
  explicit Device(const Side& side, const Service& service = {}, bool has_second_process = false)
      : service_(service), has_second_process_(has_second_process), host_(side, service, Habit::kPolls) {}

 private:
  template <auto kMethod, class Argument>
  auto at_host_of(size_t qp, const Argument& argument) {
    if (!has_second_process_ || qp % 2 == 0) return (host_.*kMethod)(argument);
    host_.side.tell<Job>([](Host& host) { host.side.tell((host.*kMethod)(host.side.hear<Argument>())); });
    host_.side.tell(argument);
    return host_.waiter.hear<decltype((host_.*kMethod)(argument))>();
  }

 public:
  // Gives the model of what it then is.
  Model start_over() {
    Model model;
    model.service = service_;
    for (const size_t parity : {0, 1}) at_host_of<&Host::renew>(parity, parity);
    for (size_t index = 0; index < kQps; ++index) {
      if (index % 2 == 0) reconnect(index);
      model.qps.at(index).memory = pattern(index, kBytes);
    }
    Outcome left_over;
    collect(left_over);
    return model;
  }

  // Waits for as much as is expected, but no longer than `patience`.
  Outcome apply(const Batch& batch, uint64_t id, const Outcome& expected,
                std::chrono::milliseconds patience = kPatience) {
    Outcome outcome{.accepted = make(batch, id)};
    const auto deadline = std::chrono::steady_clock::now() + patience;
    eventually([&] {
      collect(outcome);
      return (outcome.count() >= expected.count() && outcome.events.size() >= expected.events.size()) ||
             std::chrono::steady_clock::now() > deadline;
    });
    return outcome;
  }

  void collect(Outcome& outcome) {
    for (const size_t parity : {0, 1}) {
      while (const auto news = at_host_of<&Host::next_news>(parity, parity)) note(*news, outcome);
    }
  }

  // The QPs whose memory is not as in the model, which first takes its undefined bytes from ours.
  std::set<size_t> wrong_memories(Model& model) {
    std::set<size_t> wrong;
    for (size_t index = 0; index < kQps; ++index) {
      const Host::Image image = at_host_of<&Host::image>(index, index);
      Bytes& expected = model.qps.at(index).memory;
      for (const auto& [qp, offset, length] : model.undefined) {
        if (qp == index) std::copy_n(&image.at(offset), length, &expected[offset]);
      }
      if (std::memcmp(image.data(), expected.data(), kBytes) != 0) wrong.insert(index);
    }
    model.undefined.clear();
    return wrong;
  }

  // Anything more is a surprise.
  bool is_quiet() {
    Outcome more;
    collect(more);
    return more.count() == 0 && more.events.empty();
  }
  ibv_qp_state state(size_t index) { return at_host_of<&Host::state>(index, index); }

 private:
  void reconnect(size_t one) {
    const std::array contacts{at_host_of<&Host::reset>(one, one), at_host_of<&Host::reset>(one ^ 1, one ^ 1)};
    psn_ += 0x10000;  // Or a late packet of the last connection could pass for a new one.
    for (const size_t end : {0, 1})
      at_host_of<&Host::connect>(one ^ end, Host::Connection{one ^ end, contacts.at(1 - end), psn_ & 0xff'ffff});
  }

  size_t make(const Batch& batch, uint64_t id) {
    const Call& first = batch.calls.front();
    if (first.verb == Verb::kReconnect) return reconnect(first.qp), 1;
    Host::Calls calls{{}, batch.calls.size(), batch.as_chain, id};
    std::ranges::copy(batch.calls, calls.list.begin());
    return at_host_of<&Host::make>(first.qp, calls);
  }

  static void note(const Host::News& news, Outcome& outcome) {
    if (!news.completion) return void(outcome.events.emplace(news.qp, news.event));
    const ibv_wc& wc = *news.completion;
    const bool of_receive = (wc.wr_id & Host::kReceiveMark) != 0;
    outcome.completions[{news.qp, of_receive}].emplace_back(
        wc.wr_id & ~Host::kReceiveMark, wc.status, of_receive && wc.status == IBV_WC_SUCCESS ? wc.byte_len : 0);
  }

  Service service_;
  bool has_second_process_;
  Host host_;
  uint32_t psn_ = 0;
};

}  // namespace uroce::test::model
