#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/namespaces.h"
#include "cli/preloading.h"
#include "cli/supervise.h"
#include "cli/sysfs_mount.h"
#include "profile/profile.h"

namespace uroce::cli {

void add_run(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<DeviceOptions>();
  CLI::App* run = app.add_subcommand("run", "Run a program, and its children, with the device present");
  add_device_options(*run, *options);
  auto outputs = std::make_shared<Outputs>();
  run->add_option("--report", outputs->report, "Write the findings and counters of all its processes to FILE, as JSON")
      ->type_name("FILE");
  run->add_option("--trace", outputs->trace, "Write their requests and events to FILE, as a timeline for Perfetto")
      ->type_name("FILE");
  run->add_option("--write-suppressions", outputs->suppressions,
                  "Append the entries that would allow its findings to FILE; - prints them")
      ->type_name("FILE");
  auto trial = std::make_shared<TrialOptions>();
  add_trial_options(*run, *trial);
  const CLI::Option* mount =
      run->add_flag("--mount-sysfs")
          ->description("Mount the device's files in /sys, for programs that bypass libc, as Go's do");
  run->footer("The program and its arguments follow the options:\n  uroce run --set max_sge=4 -- ibv_devinfo -v");
  run->callback([options, outputs, trial, mount, &program] {
    if (program.empty()) throw SettingError("run needs a program, as in: uroce run -- ibv_devinfo");
    const auto environment = environment_for(*options);
    const Settings settings = settings_under(environment);
    check_trial_options(*trial, settings);
    if (trial->isolate_network) enter_private_network();
    if (*mount) {
      mount_sysfs(environment);
    } else if (!settings.explanations.quiet) {
      note_if_preloading_fails(program.front());
    }
    // What is only inherited is judged by the launcher that it came from.
    const bool judged = settings.report_memory.empty() ? settings.strict || settings.chaos || !settings.faults.empty()
                                                       : options->strict || options->chaos || !options->faults.empty();
    if (!judged && !outputs->any() && !trial->needs_traffic() && !trial->isolate) become(program, environment);
    if (const int status = supervise(program, environment, settings, *trial, *outputs); status != 0)
      throw CLI::RuntimeError{status};
  });
}

}  // namespace uroce::cli
