// Files that are laid over the real file system, and the kernel's rules for following a path through both.
#pragma once

#include <fmt/format.h>

#include <filesystem>
#include <functional>

#include "inspect/device/sysfs.h"

namespace uroce::verbs {

// Contents are made only when visited, so 254 ports cost no more than one, and only reading a counter asks for it.
struct FileNode {
  using Children = std::map<std::string, FileNode>;
  SysfsEntry::Kind kind = SysfsEntry::Kind::kDirectory;
  std::function<std::string()> text;  // Of a link, its absolute target.
  std::function<Children()> children;

  static FileNode folder(std::function<Children()> make) { return {.children = std::move(make)}; }
  static FileNode folder(Children children) {
    return folder([children = std::move(children)] { return children; });
  }
  static FileNode bytes(std::string text) {
    return {SysfsEntry::Kind::kFile, [text = std::move(text)] { return text; }};
  }
  template <class Value>
  static FileNode line(const Value& value) {
    return bytes(fmt::format("{}\n", value));
  }
  static FileNode link(const std::filesystem::path& target) {
    return {SysfsEntry::Kind::kLink, [target] { return target.string(); }};
  }
  static FileNode character_device() { return {SysfsEntry::Kind::kCharacterDevice}; }
};

class FileTree {
 public:
  // The folders above it are implied. Those that the machine has are merged with ours.
  void add(const std::filesystem::path& path, FileNode node) { nodes_[path] = std::move(node); }
  // Also lists it in `group`, as the kernel lists a device in its class or on its bus.
  void add_listed(const std::filesystem::path& path, FileNode node, const std::filesystem::path& group) {
    add(path, std::move(node));
    add(group / path.filename(), FileNode::link(path));
  }

  SysfsEntry find(std::string_view path, bool follow) const;

 private:
  class Walk;
  FileNode::Children children_of(const std::string& path, const FileNode& folder) const;

  std::map<std::string, FileNode> nodes_;
};

}  // namespace uroce::verbs
