#include "cli/sysfs_mount.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>

#include "base/system.h"
#include "cli/child.h"
#include "cli/environment.h"
#include "cli/namespaces.h"
#include "profile/profile.h"

namespace uroce::cli {
namespace {

// Nothing can be made in sysfs, so a tmpfs covers the folder and gets its entries back, but for those of RDMA.
void make_writable(const std::filesystem::path& folder) {
  const Fd covered{checked(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), folder.c_str())};
  checked(mount("uroce", folder.c_str(), "tmpfs", MS_NOSUID | MS_NODEV, "mode=755"), folder.c_str());
  for (const auto& entry : std::filesystem::directory_iterator{fmt::format("/proc/self/fd/{}", covered.get())}) {
    if (entry.path().filename().string().starts_with("infiniband")) continue;
    const std::filesystem::path place = folder / entry.path().filename();
    if (entry.is_symlink()) {
      copy_symlink(entry, place);
      continue;
    }
    if (entry.is_directory()) {
      create_directory(place);
    } else {
      Fd{checked(creat(place.c_str(), 0444), place.c_str())};
    }
    checked(mount(entry.path().c_str(), place.c_str(), nullptr, MS_BIND | MS_REC, nullptr), place.c_str());
  }
}

}  // namespace

void mount_sysfs(const std::map<std::string, std::string>& environment) try {
  const auto write_tree = [&](const char* job) {
    const auto writer = library_folder() / "uroce-write-tree";
    const ChildResult result = run_child({{writer, job}, environment, std::chrono::minutes{1}});
    if (!result.passed()) throw SettingError(fmt::format("{} failed: {}", writer.string(), result.output));
    return result.output;
  };
  enter_namespaces(CLONE_NEWNS);
  checked(access("/sys/class", F_OK), "/sys/class");
  const Words folders = split_at('\n', write_tree("list"));
  for (const std::string& folder : folders) make_writable(folder);
  write_tree("write");
  for (const std::string& folder : folders) {
    checked(mount(nullptr, folder.c_str(), nullptr, MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV, nullptr),
            folder.c_str());
  }
} catch (const std::system_error& error) {
  throw SettingError(fmt::format("--mount-sysfs needs root or user namespaces, and a mounted /sys: {}", error.what()));
}

}  // namespace uroce::cli
