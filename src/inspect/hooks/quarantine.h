// A destroyed object keeps its memory for a while, so that a use of it is seen and is no crash.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "diag/explain.h"

namespace uroce::inspect {

class Quarantine {
 public:
  void hold(const void* object, void* memory, std::string name, bool for_long) {
    const std::lock_guard lock{mutex_};
    held_.emplace_back(object, memory);
    names_[object] = std::move(name);
    if (held_.size() <= (for_long ? kMostHeldWhenStrict : kMostHeld)) return;
    names_.erase(held_.front().first);
    ::operator delete(held_.front().second);
    held_.pop_front();
  }

  Status check_alive(const void* object) {
    const std::lock_guard lock{mutex_};
    const auto found = names_.find(object);
    if (found == names_.end()) return {};
    return reject(rule::kStaleObject, "{} at {} was destroyed", std::string_view{found->second}, object);
  }

 private:
  static constexpr size_t kMostHeld = 64;
  static constexpr size_t kMostHeldWhenStrict = 4096;

  std::mutex mutex_;
  std::deque<std::pair<const void*, void*>> held_;
  std::unordered_map<const void*, std::string> names_;
};

}  // namespace uroce::inspect
