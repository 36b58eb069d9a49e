#include <fmt/core.h>

#include <regex>

#include "cli/commands.h"
#include "cli/environment.h"
#include "profile/profile.h"

namespace uroce::cli {
namespace {

std::string line_for(const std::string& format, const std::string& name, const std::string& value) {
  if (format == "shell")
    return fmt::format("export {}='{}'\n", name, std::regex_replace(value, std::regex{"'"}, R"('\'')"));
  if (value.find_first_of("\r\n") != std::string::npos)
    throw SettingError(fmt::format("{} holds a line break, which the {} format cannot", name, format));
  if (format == "docker")
    return fmt::format("ENV {}=\"{}\"\n", name, std::regex_replace(value, std::regex{R"(["\\$])"}, R"(\$&)"));
  return fmt::format("{}={}\n", name, value);
}

}  // namespace

void add_env(CLI::App& app) {
  auto options = std::make_shared<DeviceOptions>();
  auto format = std::make_shared<std::string>("shell");
  CLI::App* env = app.add_subcommand("env", "Print the environment that `run` would set");
  add_device_options(*env, *options);
  env->add_option("--format", *format, "shell: for eval; github: for $GITHUB_ENV; docker: for a Dockerfile")
      ->check(CLI::IsMember({"shell", "github", "docker"}));
  env->footer("Example:\n  eval \"$(uroce env)\"");
  env->callback([options, format] {
    std::string text;
    for (const auto& [name, value] : environment_for(*options)) text += line_for(*format, name, value);
    fmt::print("{}", text);
  });
}

}  // namespace uroce::cli
