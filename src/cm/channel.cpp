#include "cm/channel.h"

#include <cstring>
#include <unordered_map>

#include "diag/explain.h"

namespace uroce::cm {
namespace {

// Unlike ids, channels outlive a fork: programs make one early, and use it only in a child.
auto& open_channels() {
  static auto* const all = new std::unordered_map<const rdma_event_channel*, std::shared_ptr<Channel>>;
  return *all;
}

constinit std::atomic<uint64_t> channels_closed = 0;

}  // namespace

// The newer types are outside the range of the older header's enum, so they are stored as bytes.
Event::Event(rdma_cm_id* subject, int type, int outcome) : rdma_cm_event{subject, nullptr, {}, outcome, {}} {
  std::memset(&param, 0, sizeof param);
  std::memcpy(&event, &type, sizeof event);
}

int Event::type() const {
  int type = 0;
  std::memcpy(&type, &event, sizeof type);
  return type;
}

void Event::carry(std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, private_data.begin());
  param.conn.private_data = private_data.data();
  param.conn.private_data_len = static_cast<uint8_t>(bytes.size());
}

Channel::Channel() : rdma_event_channel{-1} { fd = counter_.descriptor(); }

Channel& Channel::open() {
  const auto channel = std::make_shared<Channel>();
  return *(open_channels()[channel.get()] = channel);
}

Channel& Channel::find(const rdma_event_channel* pointer) {
  const auto found = open_channels().find(pointer);
  if (found == open_channels().end())
    refuse(rule::kStaleObject, "there is no event channel at {}", static_cast<const void*>(pointer));
  return *found->second;
}

uint64_t Channel::closings() { return channels_closed; }

bool Channel::was_closed_since(uint64_t earlier_closings, const rdma_event_channel* pointer) {
  return channels_closed != earlier_closings && !open_channels().contains(pointer);
}

void Channel::close() {
  ++channels_closed;
  pending_.clear();
  counter_.close();
  fd = -1;
  open_channels().erase(this);
}

void Channel::push(std::unique_ptr<Event> event) {
  if (counter_.descriptor() < 0) return;
  pending_.push_back(std::move(event));
  counter_.add();
}

std::unique_ptr<Event> Channel::pop() {
  if (pending_.empty()) return nullptr;
  std::unique_ptr<Event> first = std::move(pending_.front());
  pending_.pop_front();
  return first;
}

Channel::Events Channel::withdraw(const std::function<bool(const Event&)>& chosen) {
  Events withdrawn;
  for (std::unique_ptr<Event>& event : pending_) {
    if (!chosen(*event)) continue;
    withdrawn.push_back(std::move(event));
    counter_.take_back();
  }
  std::erase(pending_, nullptr);
  return withdrawn;
}

}  // namespace uroce::cm
