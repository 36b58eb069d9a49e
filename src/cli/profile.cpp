#include <fmt/format.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/comparison.h"
#include "cli/environment.h"
#include "profile/files.h"
#include "profile/import.h"

namespace uroce::cli {
namespace {

Description load_checked(const std::string& source, const Words& overrides = {}) {
  Words notes;
  Description description = load_description(source, &notes);
  print_notes(notes);
  for (const std::string& assignment : overrides) description.override_value(assignment);
  description.settle();
  return description;
}

void list_profiles() {
  for (const std::string& name : builtin_names())
    fmt::print("{:9} {}\n", name, load_description(name).profile().summary);
}

void show_profile(const Description& description) {
  constexpr auto kAtomicCaps = std::to_array<std::string_view>({"NONE", "HCA", "GLOB"});
  fmt::print("# Each value was seen on a device, read in the driver, assumed, or given by you.\n");
  fmt::print("# The atomic_ keys make atomic_cap {}.\n",
             kAtomicCaps.at(static_cast<size_t>(description.profile().atomic_cap())));
  fmt::print("{}", to_toml(description.statements()));
}

void compare_builtins() {
  std::vector<Description> descriptions;
  for (const std::string& name : builtin_names()) descriptions.push_back(load_checked(name));
  print_table(descriptions);
}

void import_profile(const std::string& path, const std::string& device) {
  if (path == "-" && isatty(STDIN_FILENO) != 0)
    print_notes({"paste the output of `ibv_devinfo -v`, then press Ctrl-D"});
  const Import imported = import_devinfo(read_input(path), path == "-" ? "standard input" : path, device);
  print_notes(imported.notes);
  fmt::print("{}", to_toml(imported.statements, imported.base));
}

}  // namespace

void add_profile(CLI::App& app) {
  struct Arguments {
    std::string first, second, file = "-", device;
    Words overrides;
  };
  auto given = std::make_shared<Arguments>();
  CLI::App* profile = app.add_subcommand("profile", "List, show, compare and import the profiles of NICs");
  profile->require_subcommand(1);
  profile->add_subcommand("list", "List the built-in profiles")->callback(list_profiles);
  profile->add_subcommand("table", "Print how the built-in profiles differ, as Markdown")->callback(compare_builtins);

  CLI::App* show = profile->add_subcommand("show", "Print a profile as TOML that --profile accepts");
  show->add_option("NAME", given->first, "A built-in profile or a file")->required();
  show->add_option("--set", given->overrides, "Override one value")->type_name("KEY=VALUE")->allow_extra_args(false);
  show->callback([given] { show_profile(load_checked(given->first, given->overrides)); });

  CLI::App* diff = profile->add_subcommand("diff", "Print the values in which two profiles differ");
  diff->add_option("A", given->first, "A built-in profile or a file")->required();
  diff->add_option("B", given->second, "Another")->required();
  diff->callback([given] { diff_profiles({load_checked(given->first), load_checked(given->second)}); });

  CLI::App* paste = profile->add_subcommand("import", "Print a profile made from the output of `ibv_devinfo -v`");
  paste->add_option("FILE", given->file, "The pasted output (default: standard input)");
  paste->add_option("--device", given->device, "Which of several devices (default: the first)")->type_name("NAME");
  paste->callback([given] { import_profile(given->file, given->device); });
}

}  // namespace uroce::cli
