#include "diag/trace.h"

#include "base/threads.h"
#include "diag/report_memory.h"

namespace uroce::diag {

bool is_tracing() noexcept { return report_memory() != nullptr && report_memory()->wants.trace; }

void record(TraceEvent event, std::string_view name, std::string_view detail) noexcept {
  if (!is_tracing()) return;
  TraceMemory& trace = report_memory()->trace;
  event.time = Clock::now();
  event.process = getpid();
  event.thread = this_thread_id();
  event.name.assign(name);
  if (static constinit std::atomic<pid_t> named = 0; named != event.process) {
    named = event.process;
    TraceMemory::Process process{event.process, {}};
    process.name.assign(program_invocation_short_name);
    trace.processes.add(process);
  }
  if (!detail.empty()) {
    StoredText<504> text;
    text.assign(detail);
    event.detail = trace.details.add(text);
  }
  trace.events.add(event);
}

void mark(QpId qp, std::string_view name, std::string_view detail) noexcept {
  record({.kind = TraceEvent::Kind::kMark, .qp = qp}, name, detail);
}

}  // namespace uroce::diag
