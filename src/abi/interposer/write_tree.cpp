// For --mount-sysfs, from the same description as the interposer's.
//   uroce-write-tree list    prints the real folders of /sys that have entries of ours, each before those inside it
//   uroce-write-tree write   writes our entries, once those folders are writable
#include <filesystem>
#include <fstream>
#include <iostream>
#include <vector>

#include "abi/ibverbs/hooks.h"

namespace {

namespace fs = std::filesystem;
using uroce::verbs::SysfsEntry;

SysfsEntry entry_at(const fs::path& path) {
  SysfsEntry entry;
  if (!uroce_find_path(path.c_str(), false, &entry)) throw std::runtime_error("cannot describe " + path.string());
  return entry;
}

// All of them before any is written, since a folder that has been written counts as real.
std::vector<SysfsEntry> entries_of_sys() {
  std::vector entries{entry_at("/sys")};
  for (size_t index = 0; index < entries.size(); ++index) {
    const SysfsEntry folder = entries[index];
    for (const auto& child : folder.children) entries.push_back(entry_at(fs::path{folder.path} / child.first));
  }
  return entries;
}

void list_folders(const std::vector<SysfsEntry>& entries) {
  fs::path listed;
  for (const SysfsEntry& entry : entries) {
    const fs::path folder = fs::path{entry.path}.parent_path();
    if (entry.kind == SysfsEntry::Kind::kMerged || folder == listed) continue;
    if (entry_at(folder).kind == SysfsEntry::Kind::kMerged) std::cout << (listed = folder).string() << '\n';
  }
}

void write_entry(const SysfsEntry& entry) {
  const fs::path path = "/proc/self/root" + entry.path;  // A path that the interposer does not take for its own.
  if (entry.kind == SysfsEntry::Kind::kDirectory) fs::create_directory(path);
  if (entry.kind == SysfsEntry::Kind::kLink) {
    fs::remove(path);  // It is there if the caller is under --mount-sysfs already.
    fs::create_symlink(entry.text, path);
  }
  if (entry.kind == SysfsEntry::Kind::kFile && !(std::ofstream{path} << entry.text << std::flush))
    throw std::runtime_error("cannot write " + entry.path);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view job{argc == 2 ? argv[1] : ""};
  if (job == "list") {
    list_folders(entries_of_sys());
  } else if (job == "write") {
    for (const SysfsEntry& entry : entries_of_sys()) write_entry(entry);
  } else {
    throw std::runtime_error("usage: uroce-write-tree list|write");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
