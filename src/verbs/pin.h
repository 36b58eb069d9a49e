// A region's hold on those of its pages that peers can map, with their list where peers can read it.
#pragma once

#include "engine/engine.h"

namespace uroce::verbs {

// Needs the control lock.
class Pin : Immovable {
 public:
  Pin(engine::Engine& engine, mem::Range range, const mem::Areas& areas);
  Pin(engine::Engine& engine, mem::Range range) : Pin(engine, range, mem::areas_touching(range)) {}
  ~Pin() { release(); }

  shm::Offset spans() const { return published_.offset(); }
  uint32_t span_count() const { return static_cast<uint32_t>(moved_.size() + in_files_.size()); }
  uint64_t mappable_bytes() const;
  // Whether another process may have some of it mapped, now or later.
  bool is_shared() const { return is_shared_; }

 private:
  void release();

  engine::Engine& engine_;
  bool is_shared_;
  std::vector<mem::Span> moved_;
  std::vector<mem::Span> in_files_;
  shm::Heap::Block published_;
};

}  // namespace uroce::verbs
