// Under --strict, a destroyed object keeps its memory for a while, so that a use of it is seen and is no crash.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_set>

#include "diag/explain.h"

namespace uroce::inspect {

class Quarantine {
 public:
  void bury(const void* object, void* memory) {
    const std::lock_guard lock{mutex_};
    held_.emplace_back(object, memory);
    dead_.insert(object);
    if (held_.size() <= kMostHeld) return;
    dead_.erase(held_.front().first);
    ::operator delete(held_.front().second);
    held_.pop_front();
  }

  Status check_alive(const void* object, std::string_view name) {
    const std::lock_guard lock{mutex_};
    return dead_.contains(object) ? reject(rule::kStaleObject, "the {} at {} was destroyed", name, object) : Status{};
  }

 private:
  static constexpr size_t kMostHeld = 4096;

  std::mutex mutex_;
  std::deque<std::pair<const void*, void*>> held_;
  std::unordered_set<const void*> dead_;
};

}  // namespace uroce::inspect
