#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "profile/profile.h"

namespace uroce::cli {

void add_run(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<DeviceOptions>();
  CLI::App* run = app.add_subcommand("run", "Run a program, and its children, with the device present");
  add_device_options(*run, *options);
  run->footer("The program and its arguments follow the options:\n  uroce run --set max_sge=4 -- ibv_devinfo -v");
  run->callback([options, &program] {
    if (program.empty()) throw SettingError("run needs a program, as in: uroce run -- ibv_devinfo");
    // The program takes this process's place, so signals and its exit status need no passing on.
    become(program, environment_for(*options));
  });
}

}  // namespace uroce::cli
