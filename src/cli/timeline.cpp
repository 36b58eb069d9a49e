#include "cli/timeline.h"

#include <fmt/format.h>

#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

namespace uroce::cli {
namespace {

using diag::TraceEvent;
using Json = nlohmann::ordered_json;

// From a post to its completion, or a wait.
struct Slice {
  const TraceEvent* begin;
  const TraceEvent* end = nullptr;  // Null if nothing ended it.
  std::string_view outcome = "no completion was polled";
  QpId qp = begin->qp;  // A receive of an SRQ gets its QP as it completes.
  int row = 0;
};

class Timeline {
 public:
  Timeline(const diag::TraceMemory& trace, const Words& device_names, const Fd& file, const std::string& path)
      : trace_(trace), device_names_(device_names), file_(file), path_(path) {}

  void write() {
    trace_.events.for_each([&](const TraceEvent& event) { events_.push_back(&event); });
    std::ranges::stable_sort(events_, {}, &TraceEvent::time);
    text_ = fmt::format(R"({{"displayTimeUnit":"ns","otherData":{{"events_dropped":{}}},"traceEvents":[)",
                        trace_.events.first() - 1);
    trace_.processes.for_each([&](const diag::TraceMemory::Process& process) {
      add({{"ph", "M"}, {"name", "process_name"}, {"pid", process.pid}, {"args", {{"name", process.name.view()}}}});
    });
    for (const TraceEvent* event : events_) follow(*event);
    for (Slice& slice : slices_) add_slice(slice);
    for (const auto& [send, receive] : messages_) add_arrow(*send, *receive);
    write_all(file_, text_ + "\n]}\n", path_);
  }

 private:
  using Kind = TraceEvent::Kind;
  using OfQp = std::pair<pid_t, QpId>;
  // Above every thread id.
  static constexpr int kFirstRow = 1 << 23;

  void follow(const TraceEvent& event) {
    const OfQp qp{event.process, event.qp};
    switch (event.kind) {
      case Kind::kSendPosted:
        sends_[qp].push_back(&slices_.emplace_back(Slice{&event}));
        if (event.meets_receive) unreceived_[{event.link, event.ordinal}].push_back(&slices_.back());
        return;
      case Kind::kReceivePosted:
        receives_[{event.process, event.receive_queue}].emplace(event.wr_id, &slices_.emplace_back(Slice{&event}));
        if (event.qp != QpId::kNone) own_receive_queues_[qp] = event.receive_queue;
        return;
      case Kind::kSendPolled: return finish_sends(sends_[qp], event);
      case Kind::kReceivePolled: return finish_receive(event);
      case Kind::kQueuesEmptied: return discard_requests(qp, event);
      case Kind::kWaitBegins:
        waits_[{event.process, event.thread}] = &slices_.emplace_back(Slice{&event, nullptr, "still waiting"});
        return;
      case Kind::kWaitEnds:
        if (auto wait = waits_.extract({event.process, event.thread}))
          *wait.mapped() = {wait.mapped()->begin, &event, "woken"};
        return;
      case Kind::kMark: return add_mark(event);
    }
  }

  // A completion also ends the unsignalled requests before it.
  static void finish_sends(std::deque<Slice*>& sends, const TraceEvent& completion) {
    const auto own = std::ranges::find_if(sends, [&](const Slice* send) {
      return send->begin->wr_id == completion.wr_id && (send->begin->signalled || completion.failed);
    });
    if (own == sends.end()) return;
    // On SRD, signalled ones before it may be outstanding still.
    const auto ended =
        std::stable_partition(sends.begin(), own, [](const Slice* send) { return send->begin->signalled; });
    for (auto send = ended; send <= own; ++send) {
      (*send)->end = &completion;
      (*send)->outcome = send == own ? completion.name.view() : "unsignalled";
    }
    sends.erase(ended, own + 1);
  }

  void finish_receive(const TraceEvent& completion) {
    auto& posted = receives_[{completion.process, completion.receive_queue}];
    const auto own = posted.lower_bound(completion.wr_id);
    if (own == posted.end() || own->first != completion.wr_id) return;
    Slice& receive = *posted.extract(own).mapped();
    receive = {receive.begin, &completion, completion.name.view(), completion.qp};
    const auto candidates =
        completion.meets_receive ? unreceived_.find({completion.link, completion.ordinal}) : unreceived_.end();
    if (candidates == unreceived_.end()) return;
    // Where messages can be lost, it is the oldest of that length. Else it is the one since the QPs were last reset.
    std::deque<Slice*>& sends = candidates->second;
    const auto send = completion.ordinal != 0 ? sends.end() - 1
                                              : std::ranges::find(sends, completion.length,
                                                                  [](const Slice* any) { return any->begin->length; });
    if (send == sends.end()) return;
    messages_.emplace_back(*send, &receive);
    sends.erase(sends.begin(), send + 1);
    if (sends.empty()) unreceived_.erase(candidates);
  }

  void discard_requests(const OfQp& qp, const TraceEvent& event) {
    const auto discard = [&](Slice* slice) { *slice = {slice->begin, &event, "discarded with its QP's queues"}; };
    std::ranges::for_each(std::exchange(sends_[qp], {}), discard);
    if (const auto queue = own_receive_queues_.extract(qp)) {
      for (const auto& [wr_id, slice] : std::exchange(receives_[{qp.first, queue.mapped()}], {})) discard(slice);
    }
  }

  // The slices of one row must not overlap, so a QP's track has as many rows as it had requests outstanding.
  int row_for(const TraceEvent& event, QpId qp, Instant until) {
    const bool is_receive = event.kind == Kind::kReceivePosted;
    if (qp == QpId::kNone && !is_receive) return event.thread;
    const auto [found, is_new] = tracks_.try_emplace({event.process, qp, is_receive});
    Track& track = found->second;
    const size_t order = qp_order_.try_emplace({event.process, qp}, qp_order_.size()).first->second;
    for (; !track.busy.empty() && track.busy.begin()->first <= event.time; track.busy.erase(track.busy.begin()))
      track.free.insert(track.busy.begin()->second);
    const bool is_mark = event.kind == Kind::kMark;
    if (is_new || (!is_mark && track.free.empty())) {
      std::string name = qp == QpId::kNone ? "SRQ" : fmt::format("QP {:#x}", qpn_of(qp).raw());
      if (device_names_.size() > std::max<size_t>(device_of(qp), 1) && qp != QpId::kNone)
        name += " on " + device_names_[device_of(qp)];
      name_row(event.process, next_row_, name + (is_receive ? " receives" : ""), order * 2 + (is_receive ? 1 : 0));
      if (is_new) track.first = next_row_;
      track.free.insert(next_row_++);
    }
    if (is_mark) return track.first;
    return track.busy.emplace(until, track.free.extract(track.free.begin()).value())->second;
  }

  void name_row(pid_t process, int row, const std::string& name, size_t order) {
    add({{"ph", "M"}, {"name", "thread_name"}, {"pid", process}, {"tid", row}, {"args", {{"name", name}}}});
    add({{"ph", "M"},
         {"name", "thread_sort_index"},
         {"pid", process},
         {"tid", row},
         {"args", {{"sort_index", order}}}});
  }

  Instant end_of(const Slice& slice) const { return slice.end != nullptr ? slice.end->time : events_.back()->time; }
  static double microseconds(Duration time) { return std::chrono::duration<double, std::micro>{time}.count(); }

  Json event_at(const char* phase, std::string_view name, const char* category, pid_t process, int row,
                Instant time) const {
    return {{"ph", phase},    {"name", name}, {"cat", category},
            {"pid", process}, {"tid", row},   {"ts", microseconds(time - events_.front()->time)}};
  }

  void add_mark(const TraceEvent& event) {
    Json mark =
        event_at("i", event.name.view(), "event", event.process, row_for(event, event.qp, event.time), event.time);
    mark["s"] = "t";
    if (const auto* detail = trace_.details.find(event.detail)) mark["args"] = {{"detail", detail->view()}};
    add(mark);
  }

  void add_slice(Slice& slice) {
    const TraceEvent& begin = *slice.begin;
    const bool is_wait = begin.kind == Kind::kWaitBegins;
    slice.row = row_for(begin, slice.qp, end_of(slice));
    Json complete =
        event_at("X", begin.name.view(), is_wait ? "wait" : "request", begin.process, slice.row, begin.time);
    complete["dur"] = microseconds(end_of(slice) - begin.time);
    complete["args"] = {{"status", slice.outcome}};
    if (!is_wait) {
      complete["args"]["wr_id"] = fmt::format("{:#x}", begin.wr_id);  // A number would lose its low bits in a browser.
      complete["args"]["bytes"] =
          begin.kind == Kind::kReceivePosted && slice.end != nullptr ? slice.end->length : begin.length;
    }
    add(complete);
  }

  // Each end of an arrow belongs to the slice that its time falls in.
  void add_arrow(const Slice& send, const Slice& receive) {
    constexpr Duration kInside{2};
    Json tail = event_at("s", "message", "message", send.begin->process, send.row, send.begin->time + kInside);
    Json head = event_at("f", "message", "message", receive.begin->process, receive.row, end_of(receive) - kInside);
    tail["id"] = head["id"] = ++arrows_;
    head["bp"] = "e";
    add(tail);
    add(head);
  }

  void add(const Json& event) {
    constexpr size_t kBytesPerWrite = 1 << 20;
    text_ += std::exchange(separator_, ",\n") + event.dump(-1, ' ', false, Json::error_handler_t::replace);
    if (text_.size() >= kBytesPerWrite) write_all(file_, std::exchange(text_, {}), path_);
  }

  struct Track {
    int first = 0;
    std::set<int> free;
    std::multimap<Instant, int> busy;
  };

  const diag::TraceMemory& trace_;
  const Words& device_names_;
  const Fd& file_;
  const std::string& path_;
  std::string text_;
  const char* separator_ = "\n";

  std::vector<const TraceEvent*> events_;
  std::deque<Slice> slices_;  // In the order of their beginnings.
  std::map<OfQp, std::deque<Slice*>> sends_;
  std::map<std::pair<pid_t, uint64_t>, std::multimap<uint64_t, Slice*>> receives_;
  std::map<OfQp, uint64_t> own_receive_queues_;
  std::map<std::pair<pid_t, pid_t>, Slice*> waits_;
  std::map<std::pair<uint64_t, uint32_t>, std::deque<Slice*>> unreceived_;
  std::vector<std::pair<const Slice*, const Slice*>> messages_;

  std::map<OfQp, size_t> qp_order_;
  std::map<std::tuple<pid_t, QpId, bool>, Track> tracks_;
  int next_row_ = kFirstRow;
  uint64_t arrows_ = 0;
};

}  // namespace

void write_timeline(const diag::TraceMemory& trace, const Words& device_names, const Fd& file,
                    const std::string& path) {
  Timeline{trace, device_names, file, path}.write();
  if (trace.events.first() > 1) {
    fmt::print(stderr, "uroce: note: {} holds the last {} of {} events\n", printable(path),
               diag::TraceMemory::kMostEvents, trace.events.last());
  }
}

}  // namespace uroce::cli
