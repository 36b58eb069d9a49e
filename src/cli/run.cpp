#include <fmt/core.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/environment.h"
#include "profile/profile.h"

namespace uroce::cli {
namespace {

constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

// The program takes this process's place, so signals and its exit status need no passing on.
[[noreturn]] void become(std::vector<std::string> command, const DeviceOptions& options) {
  if (command.empty()) throw SettingError("run needs a program, as in: uroce run -- ibv_devinfo");
  for (const auto& [name, value] : environment_for(options)) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments[0], arguments.data());
  const int error = errno;
  fmt::print(stderr, "uroce: cannot run '{}': {}\n", command[0], std::generic_category().message(error));
  std::exit(error == ENOENT ? kNotFound : kCannotRun);
}

}  // namespace

void add_run(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<DeviceOptions>();
  CLI::App* run = app.add_subcommand("run", "Run a program, and its children, with the device present");
  add_device_options(*run, *options);
  run->footer("The program and its arguments follow the options:\n  uroce run --set max_sge=4 -- ibv_devinfo -v");
  run->callback([options, &program] { become(program, *options); });
}

}  // namespace uroce::cli
