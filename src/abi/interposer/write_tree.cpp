// uroce-write-tree FOLDER PREFIX: writes those of the device's files whose paths begin with PREFIX below FOLDER.
// The build makes the tree beside the libraries with it, and --mount-sysfs fills its mounts.
#include <filesystem>
#include <fstream>
#include <iostream>

#include "abi/ibverbs/hooks.h"

namespace {

namespace fs = std::filesystem;
using uroce::verbs::SysfsEntry;

void write_all(const fs::path& tree, const fs::path& root) {
  for (std::vector pending{root}; !pending.empty();) {
    const fs::path path = std::move(pending.back());
    pending.pop_back();
    SysfsEntry entry{};
    if (!uroce_find_path(path.c_str(), false, &entry)) throw std::runtime_error("there is no " + path.string());
    const fs::path target = tree / path.relative_path();
    switch (entry.kind) {
      case SysfsEntry::Kind::kDirectory: fs::create_directories(target); break;
      case SysfsEntry::Kind::kFile: std::ofstream{target} << entry.text; break;
      case SysfsEntry::Kind::kLink: fs::create_symlink(entry.text, target); break;
      case SysfsEntry::Kind::kCharacterDevice: fs::create_symlink("/dev/null", target); break;
    }
    for (const std::string& child : entry.children) pending.push_back(path / child);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: uroce-write-tree FOLDER PREFIX");
  for (const std::string_view root : uroce::verbs::kSysfsRoots) {
    if (root.starts_with(argv[2])) write_all(argv[1], root);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
