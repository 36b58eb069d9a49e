#include "cli/manual.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

namespace uroce::cli {
namespace {

constexpr const char* kUsageExamples = R"(Examples:
  uroce run -- ibv_devinfo                   # see the device
  uroce run --require-traffic -- make test   # fail unless the tests used it
  uroce run --profile mlx5 -- ./program      # with a ConnectX's limits
  uroce run --netdev eth0 -- ib_write_bw     # reachable from other hosts
  uroce COMMAND --help                       # the options of a command)";

constexpr const char* kManualEnd = R"(.SH EXIT STATUS
.B uroce run
gives its program's status, or 3 if the program passed and a check that was asked for did not.
It gives 125 for an error of its own, 126 if the program cannot run, and 127 if it is not found.
.SH SEE ALSO
.BR ibv_devinfo (1),
.BR rdma_cm (7),
and the pages in
.I share/doc/uroce/docs
of the installation.
)";

std::string as_roff(std::string_view text) {
  std::string roff;
  for (const char c : text) {
    if ((c == '.' || c == '\'') && (roff.empty() || roff.back() == '\n')) roff += "\\&";
    roff += c == '\\' ? "\\e" : (c == '-' ? "\\-" : std::string{c});
  }
  return roff;
}

void print_verbatim(const std::string& text) {
  if (!text.empty()) fmt::print(".PP\n.nf\n{}\n.fi\n", as_roff(text));
}

// `described` holds the options of earlier commands, which are only named again.
void print_options(const CLI::App& command, std::set<std::string>& described) {
  std::vector<std::string> repeated;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group().empty() || option == command.get_help_ptr()) continue;
    const std::string name = as_roff(option->get_name());
    if (!option->get_positional() && !described.insert(name + option->get_description()).second) {
      repeated.push_back(name);
      continue;
    }
    const bool takes_value = !option->get_positional() && option->get_items_expected_min() > 0;
    fmt::print(".TP\n\\fB{}\\fR \\fI{}\\fR\n{}\n", name, takes_value ? as_roff(option->get_type_name()) : "",
               as_roff(option->get_description()));
  }
  if (!repeated.empty()) fmt::print(".PP\nAs above: {}.\n", fmt::join(repeated, ", "));
}

void print_commands(const CLI::App& parent, const std::string& path, std::set<std::string>& described) {
  for (const CLI::App* command : parent.get_subcommands({})) {
    if (command->get_group().empty()) continue;
    const std::string name = fmt::format("{} {}", path, command->get_name());
    fmt::print(".SS {}\n{}.\n", name, as_roff(command->get_description()));
    print_options(*command, described);
    print_verbatim(command->get_footer() == parent.get_footer() ? "" : command->get_footer());
    print_commands(*command, name, described);
  }
}

void print_manual(const CLI::App& app) {
  fmt::print(".TH UROCE 1 \"\" \"uroce {}\"\n.nh\n.ad l\n.SH NAME\nuroce \\- a software RDMA NIC in user space\n",
             UROCE_VERSION);
  fmt::print(".SH SYNOPSIS\n\\fBuroce\\fR \\fICOMMAND\\fR [\\fIOPTIONS\\fR] [\\fB\\-\\-\\fR \\fIPROGRAM\\fR...]\n");
  fmt::print(".SH DESCRIPTION\n{}\n", as_roff(app.get_description()));
  std::set<std::string> described;
  print_options(app, described);
  print_verbatim(app.get_footer());
  fmt::print(".SH COMMANDS\n");
  print_commands(app, app.get_name(), described);
  fmt::print("{}", kManualEnd);
}

}  // namespace

void add_manual(CLI::App& app) {
  app.add_subcommand("manual")->group("")->callback([&app] { print_manual(app); });
  app.footer(kUsageExamples);  // Last, or the commands would inherit it.
}

}  // namespace uroce::cli
