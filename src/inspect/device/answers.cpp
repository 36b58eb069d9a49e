#include "inspect/device/answers.h"

#include "inspect/device/incidents.h"
#include "inspect/device/port_counters.h"
#include "inspect/device/stat.h"
#include "inspect/fault/injector.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

std::string inject(Runtime& runtime, std::string_view seed_and_faults) {
  const size_t space = seed_and_faults.find(' ');
  const std::vector<fault::Spec> specs = fault::parse_faults(seed_and_faults.substr(space + 1));
  Words names;
  for (const Device& device : devices()) names.emplace_back(device.name);
  fault::check_targets(specs, names, devices().front().profile().phys_port_cnt);
  fault::injector().add(specs, parse_unsigned(seed_and_faults.substr(0, space)).value_or(0), false);

  run_incidents(runtime);
  const bool needs_packets = std::ranges::any_of(specs, [](const fault::Spec& spec) {
    return spec.kind == fault::Kind::kDuplicate || spec.kind == fault::Kind::kReorder;
  });
  return needs_packets && !runtime.wire().active()
             ? "it has no packets to repeat or reorder; start it with --transport wire"
             : "done";
}

}  // namespace

std::string answer(Runtime& runtime, std::string_view question) {
  const Words words = split_words(question);
  try {
    if (question == admin::kStatQuestion) return describe_process(runtime);
    if (question.starts_with("inject ")) return inject(runtime, question.substr(question.find(' ') + 1));
    if (words.size() == 3 && words[0] == "port") {
      const Endpoint port{static_cast<uint8_t>(std::stoi(words[1])), static_cast<uint8_t>(std::stoi(words[2]))};
      return own_port_counters_text(runtime, port);
    }
    if (question != "clear") return "it runs an older uroce";
    fault::injector().clear();
    bring_ports_up(runtime);
    return "done";
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace uroce::verbs
