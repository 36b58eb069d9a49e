#include "fuzz/input.h"
#include "inspect/fault/spec.h"

void uroce::fuzz::run(Input input) try {
  fault::check_targets(fault::parse_faults(input.text()), {"uroce0"}, 2);
} catch (const SettingError&) {
  // The one way to refuse.
}
