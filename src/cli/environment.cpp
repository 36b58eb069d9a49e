#include "cli/environment.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "base/system.h"
#include "profile/files.h"
#include "profile/settings.h"
#include "proto/pcap.h"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;
using Environment = std::map<std::string, std::string>;

// Each is a link to a library, under a name that no other package has.
constexpr std::array kPreloaded{UROCE_PRELOADED};
constexpr const char* kStrictLibrary = "liburoce-strict.so";

// Keeps what the user had, behind ours. Running under uroce twice adds nothing.
void prepend(Environment& environment, const char* name, const std::string& value) {
  const char* before = std::getenv(name);
  const std::string_view old{before == nullptr ? "" : before};
  if (old.find(value) != std::string_view::npos) {
    environment[name] = old;
  } else {
    environment[name] = old.empty() ? value : fmt::format("{}:{}", value, old);
  }
}

void add_libraries(Environment& environment, bool is_strict) {
  const fs::path folder = library_folder();
  if (folder.string().find_first_of(":;") != std::string::npos) {
    throw SettingError(
        fmt::format("the dynamic loader cannot use a path with ':' or ';' in it; move {}", folder.string()));
  }
  // LD_PRELOAD is split at spaces as well, and LD_LIBRARY_PATH is not.
  const bool has_space = folder.string().find(' ') != std::string::npos;
  // glibc replaces $LIB, and the path then leads back to the folder. musl does not, and so skips libraries that would
  // keep its programs from starting.
  const fs::path links = folder.string() + "-preload";
  const fs::path for_glibc = links / "$LIB/uroce";
  std::vector<std::string> libraries;
  for (const char* name : kPreloaded) {
    for (const fs::path& needed : {folder / name, links / "lib/uroce" / name}) {
      if (!fs::exists(needed)) throw SettingError(fmt::format("{} is missing; install uroce again", needed.string()));
    }
    libraries.push_back(has_space ? name : (for_glibc / fs::read_symlink(folder / name)).string());
  }
  if (has_space) prepend(environment, "LD_LIBRARY_PATH", for_glibc);
  prepend(environment, "LD_PRELOAD", fmt::format("{}", fmt::join(libraries, ":")));
  if (is_strict) {
    // In front of the interposer, whose madvise it calls.
    const std::string strict = has_space ? kStrictLibrary : (for_glibc / kStrictLibrary).string();
    std::string& preloaded = environment["LD_PRELOAD"];
    if (preloaded.find(strict) == std::string::npos) preloaded.insert(preloaded.find(libraries.back()), strict + ":");
  }
  prepend(environment, "ASAN_OPTIONS", "verify_asan_link_order=0");
  const char quote = folder.string().find('"') == std::string::npos ? '"' : '\'';
  prepend(environment, "TSAN_OPTIONS", fmt::format("suppressions={0}{1}{0}", quote, (folder / "tsan.supp").string()));
}

void start_capture(const std::string& path) {
  const Fd file = open_for_writing(path, O_TRUNC);
  const proto::PcapFileHeader header;
  checked(write(file.get(), &header, sizeof header), path.c_str());
}

// Each process reads the profile again, perhaps in another directory. A pipe can be read only once, so its text goes.
std::string lasting_form(const std::string& profile, Words& notes) {
  std::error_code unreadable;
  if (is_builtin(profile) || !fs::exists(profile, unreadable)) return profile;
  if (fs::is_regular_file(profile)) return fs::canonical(profile);
  Description description = load_description(profile, &notes);
  description.settle();
  return to_toml(description.statements());
}

// Behind what a launcher around us has put there.
void add_to_list(Environment& environment, const char* name, char separator, const std::string& item) {
  const char* inherited = std::getenv(name);
  std::string& list = environment.try_emplace(name, inherited == nullptr ? "" : inherited).first->second;
  if (!list.empty()) list += separator;
  list += item;
}

std::string lasting_path_of_suppressions(const std::string& file) {
  if (std::error_code unreadable; !fs::is_regular_file(file, unreadable))
    throw SettingError(fmt::format("--suppressions: '{}' is no file; each process reads it again", file));
  std::string path = fs::canonical(file);
  if (path.find(':') != std::string::npos)
    throw SettingError(fmt::format("--suppressions cannot take a path with ':' in it; move {}", path));
  return path;
}

}  // namespace

fs::path library_folder() {
  return (fs::read_symlink("/proc/self/exe").parent_path() / UROCE_LIBRARIES_FROM_BIN).lexically_normal();
}

Settings settings_under(const Environment& environment) {
  return read_settings([&](const char* name) {
    const auto chosen = environment.find(name);
    return chosen == environment.end() ? std::getenv(name) : chosen->second.c_str();
  });
}

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) fmt::print(stderr, "uroce: note: {}\n", printable(note));
}

Environment environment_for(const DeviceOptions& options) {
  Environment environment = options.variables;
  if (!options.overrides.empty()) environment[variable::kSet] = fmt::format("{}", fmt::join(options.overrides, ","));
  if (!options.faults.empty()) environment[variable::kFault] = fmt::format("{}", fmt::join(options.faults, ";"));
  Words notes;
  if (const char* inherited = std::getenv(variable::kProfile); inherited != nullptr && *inherited != '\0')
    environment.try_emplace(variable::kProfile, inherited);
  if (const auto chosen = environment.find(variable::kProfile); chosen != environment.end())
    chosen->second = lasting_form(chosen->second, notes);
  if (options.quiet) environment[variable::kQuiet] = "1";
  if (!options.log.empty())
    environment[variable::kLog] = fs::absolute(options.log);  // The program may change directory.
  if (!options.capture.empty()) environment[variable::kPcap] = fs::absolute(options.capture);
  if (options.strict) environment[variable::kStrict] = "1";
  if (options.chaos) environment[variable::kChaos] = "1";
  if (options.backtrace) environment[variable::kBacktrace] = "1";
  if (!options.break_on.empty()) environment[variable::kBreakOn] = fmt::format("{}", fmt::join(options.break_on, ","));
  for (const std::string& id : options.allowed) add_to_list(environment, variable::kAllow, ',', id);
  for (const std::string& file : options.suppression_files)
    add_to_list(environment, variable::kSuppressions, ':', lasting_path_of_suppressions(file));
  const Settings settings = settings_under(environment);
  if (!settings.seed && (settings.chaos || fault::depends_on_seed(settings.faults))) {
    const std::string& seed = environment[variable::kSeed] = std::to_string(static_cast<uint32_t>(random_bits()));
    fmt::print(stderr, "uroce: to repeat these {}, add --seed {}\n", settings.chaos ? "choices" : "faults", seed);
  }
  add_libraries(environment, settings.strict);
  if (!settings.explanations.quiet) print_notes(notes.empty() ? settings.notes : notes);
  if (!settings.explanations.log.empty()) open_for_writing(settings.explanations.log, O_APPEND);
  if (!options.capture.empty()) start_capture(settings.wire.capture);
  return environment;
}

}  // namespace uroce::cli
