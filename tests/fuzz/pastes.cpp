// The importer of `ibv_devinfo -v`.
#include "fuzz/input.h"
#include "profile/import.h"

void uroce::fuzz::run(Input input) try { import_devinfo(input.text(), "paste", ""); } catch (const SettingError&) {
  // The one way to refuse.
}
