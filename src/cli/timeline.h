// Makes a timeline of a trace, in Chrome's trace event format.
#pragma once

#include "base/system.h"
#include "base/words.h"
#include "diag/trace.h"

namespace uroce::cli {

void write_timeline(const diag::TraceMemory& trace, const Words& device_names, const Fd& file, const std::string& path);

}  // namespace uroce::cli
