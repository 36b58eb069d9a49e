#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/preloading.h"
#include "cli/supervise.h"
#include "cli/sysfs_mount.h"
#include "profile/profile.h"

namespace uroce::cli {

void add_run(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<DeviceOptions>();
  CLI::App* run = app.add_subcommand("run", "Run a program, and its children, with the device present");
  add_device_options(*run, *options);
  auto verdicts = std::make_shared<Verdicts>();
  run->add_option("--report", verdicts->report, "Write the findings and counters of all its processes to FILE, as JSON")
      ->type_name("FILE");
  run->add_flag("--require-traffic", verdicts->require_traffic, "Exit 3 if it succeeds and no message has moved");
  const CLI::Option* mount =
      run->add_flag("--mount-sysfs")
          ->description("Mount the device's files in /sys, for programs that bypass libc, as Go's do");
  run->footer("The program and its arguments follow the options:\n  uroce run --set max_sge=4 -- ibv_devinfo -v");
  run->callback([options, verdicts, mount, &program] {
    if (program.empty()) throw SettingError("run needs a program, as in: uroce run -- ibv_devinfo");
    const auto environment = environment_for(*options);
    const Settings settings = settings_under(environment);
    if (*mount) {
      mount_sysfs(environment);
    } else if (!settings.quiet) {
      note_if_preloading_fails(program.front());
    }
    // What is only inherited is judged by the launcher that it came from.
    const bool judged = settings.report_memory.empty() ? settings.strict || !settings.faults.empty()
                                                       : options->strict || !options->faults.empty();
    if (!judged && verdicts->report.empty() && !verdicts->require_traffic) become(program, environment);
    if (const int status = supervise(program, environment, settings, *verdicts); status != 0)
      throw CLI::RuntimeError{status};
  });
}

}  // namespace uroce::cli
