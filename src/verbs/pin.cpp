#include "verbs/pin.h"

namespace uroce::verbs {

Pin::Pin(engine::Engine& engine, mem::Range range, const mem::Areas& areas)
    : engine_(engine), is_shared_(engine.pages().arena() != nullptr || std::ranges::any_of(areas, &mem::Area::shared)) {
  if (!is_shared_ || engine.options().memory == MemoryChoice::kCopy) return;
  try {
    mem::Areas programs_own = areas;
    if (const mem::Arena* arena = engine.pages().arena())
      std::erase_if(programs_own, [&](const mem::Area& area) { return arena->holds(area); });
    moved_ = engine.pages().share(range, areas);
    in_files_ = engine.files().share(range, programs_own);
    if (span_count() == 0) return;
    std::vector<mem::Span> spans;
    const auto start = [](const mem::Span& span) { return span.range.begin; };
    std::ranges::merge(moved_, in_files_, std::back_inserter(spans), {}, start, start);
    published_ = engine.heap().allocate(spans.size() * sizeof(shm::Sealed<mem::Span>));
    for (auto* place = published_.as<shm::Sealed<mem::Span>>(); const mem::Span& span : spans) place++->write(span);
  } catch (...) {
    release();
    throw;
  }
}

uint64_t Pin::mappable_bytes() const {
  uint64_t bytes = 0;
  for (const auto* spans : {&moved_, &in_files_}) {
    for (const mem::Span& span : *spans) bytes += span.range.size();
  }
  return bytes;
}

void Pin::release() {
  engine_.files().release(in_files_);
  engine_.pages().release(moved_);
}

}  // namespace uroce::verbs
