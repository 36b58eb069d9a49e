// The options that every command with a program shares.
#include <CLI/CLI.hpp>

#include "cli/environment.h"

namespace uroce::cli {

void add_device_options(CLI::App& command, DeviceOptions& options) {
  const auto add = [&](const char* option, const char* variable, const char* value_name, const char* help) {
    const auto store = [&options, option, variable](const std::string& value) {
      if (value.empty()) throw CLI::ValidationError(option, "the value is empty");
      options.variables[variable] = value;
    };
    command.add_option_function<std::string>(option, store, help)->type_name(value_name)->take_last();
  };
  add("--profile", variable::kProfile, "NAME|FILE",
      "The NIC to behave like: see `uroce profile list` (default: generic)");
  command.add_option("--set", options.overrides, "Override one value of the profile, as in max_sge=4")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command.add_option("--fault", options.faults, "Inject a fault, as in drop:rate=1% or port-down:after=2s; repeatable")
      ->type_name("SPEC")
      ->allow_extra_args(false);
  add("--seed", variable::kSeed, "N",
      "Decides what --chaos does, and what a fault's rate hits (default: a new one, which is printed)");
  command.add_flag("--strict", options.strict, "Also report what hardware lets pass by luck");
  command.add_flag("--chaos", options.chaos,
                   "Take every freedom of timing and order that the specification gives a NIC");
  const auto add_list = [&](const char* option, Words& values, const char* value_name, const char* help) {
    return command.add_option(option, values, help)->type_name(value_name)->allow_extra_args(false);
  };
  add_list("--allow", options.allowed, "RULE", "Neither print nor fail on this rule's findings; repeatable");
  add_list("--suppressions", options.suppression_files, "FILE",
           "The same for the findings that FILE describes; repeatable");
  add_list("--break-on", options.break_on, "RULE", "Raise SIGTRAP when this rule, or `any`, is broken; repeatable");
  command.add_flag("--backtrace", options.backtrace, "Print the whole stack with each explanation");
  add("--memlock", variable::kMemlock, "SIZE|ulimit", "Limit the memory that a process may register");
  add("--device-name", variable::kDeviceName, "NAME", "The first device's name (default: uroce0)");
  add("--devices", variable::kDevices, "N", "The number of devices (default: 1)");
  add("--memory", variable::kMemory, "auto|copy|share", "How peers reach registered memory (default: auto)");
  add("--netdev", variable::kNetdev, "IF", "Reach other hosts through this network interface");
  add("--vlan", variable::kVlan, "ID", "Add GIDs whose frames carry this VLAN tag");
  add("--cm-roce", variable::kCmRoce, "v2|v1", "The kind of GID that librdmacm connects from (default: v2)");
  add("--transport", variable::kTransport, "auto|wire", "With wire, send real packets even on one host");
  add("--gso", variable::kGso, "on|off", "With off, send each packet singly and with no UDP checksum");
  command.add_option("--pcap", options.capture, "Capture all packets in FILE; implies --transport wire")
      ->type_name("FILE");
  command.add_option("--log", options.log, "Append explanations to FILE instead of standard error")->type_name("FILE");
  command.add_flag("--quiet", options.quiet, "Print no explanations on standard error");
}

}  // namespace uroce::cli
