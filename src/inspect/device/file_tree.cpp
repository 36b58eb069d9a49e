#include "inspect/device/file_tree.h"

#include <deque>
#include <optional>

namespace uroce::verbs {

// See path_resolution(7). The interposer stands aside while the control lock is held, so std::filesystem sees the
// machine's own files.
class FileTree::Walk {
 public:
  using Kind = SysfsEntry::Kind;

  Walk(const FileTree& tree, std::string_view path, bool follow) : tree_(tree), follow_(follow) { go_on_with(path); }

  SysfsEntry finish() {
    while (!ahead_.empty()) {
      const std::string name = std::move(ahead_.front());
      ahead_.pop_front();
      if (auto end = step(name)) return std::move(*end);
    }
    return entry_here();
  }

 private:
  static constexpr unsigned kMostLinks = 40;

  struct Place {
    std::filesystem::path path;
    std::optional<FileNode> node;  // Empty for a real file.
  };

  static SysfsEntry failure(int error) { return {.kind = Kind::kError, .error = error}; }

  static bool is_merged(const Place& place) {
    std::error_code missing;
    return place.path.native().find(kHiddenPrefix) == std::string::npos && is_directory(place.path, missing);
  }

  void go_on_with(const std::filesystem::path& path) {
    if (path.is_absolute()) behind_.assign(1, {"/", FileNode{}});
    const std::filesystem::path names = path.relative_path();
    ahead_.insert(ahead_.begin(), names.begin(), names.end());  // A final slash gives an empty name.
  }

  // Empty to go on.
  std::optional<SysfsEntry> step(const std::string& name) {
    const Place& here = behind_.back();
    if (here.node && here.node->kind != Kind::kDirectory) return failure(ENOTDIR);
    if (name == ".." && behind_.size() > 1) behind_.pop_back();
    if (name.empty() || name == "." || name == "..") return std::nullopt;
    if (!here.node) return step_to_real(here.path / name);

    FileNode::Children children = tree_.children_of(here.path, *here.node);
    if (const auto child = children.find(name); child != children.end()) {
      if (child->second.kind == Kind::kLink && follows()) return follow_link(child->second.text());
      behind_.push_back({here.path / name, std::move(child->second)});
      return std::nullopt;
    }
    if (is_merged(here) && (here.path == "/" || !name.starts_with(kHiddenPrefix)))
      return step_to_real(here.path / name);
    return SysfsEntry{.kind = Kind::kError, .error = ENOENT, .last_name_is_missing = ahead_.empty()};
  }

  std::optional<SysfsEntry> step_to_real(std::filesystem::path path) {
    std::error_code error;
    const std::filesystem::file_status status = symlink_status(path, error);
    if (is_directory(status)) {
      behind_.push_back({std::move(path), std::nullopt});
      return std::nullopt;
    }
    // The links of /proc are not what they read as.
    if (is_symlink(status) && follows() && !path.native().starts_with("/proc/"))
      return follow_link(read_symlink(path, error));
    for (const std::string& name : ahead_) path /= name;
    return SysfsEntry{.kind = Kind::kReal, .path = path};
  }

  bool follows() const { return follow_ || !ahead_.empty(); }

  std::optional<SysfsEntry> follow_link(const std::filesystem::path& target) {
    if (++links_ > kMostLinks) return failure(ELOOP);
    go_on_with(target);
    return std::nullopt;
  }

  SysfsEntry entry_here() const {
    const auto& [path, node] = behind_.back();
    SysfsEntry entry{.kind = node ? node->kind : Kind::kReal, .path = path};
    if (entry.kind == Kind::kFile) entry.text = node->text();
    if (entry.kind == Kind::kLink) {
      // The kernel's links always end in their target's name, which programs read from them.
      const std::filesystem::path target = node->text();
      entry.text = (target.parent_path().lexically_relative(path.parent_path()) / target.filename()).lexically_normal();
    }
    if (entry.kind == Kind::kDirectory) {
      for (const auto& [name, child] : tree_.children_of(path, *node)) entry.children[name] = child.kind;
      if (is_merged(behind_.back())) entry.kind = Kind::kMerged;
    }
    return entry;
  }

  const FileTree& tree_;
  bool follow_;
  unsigned links_ = 0;
  std::vector<Place> behind_;
  std::deque<std::string> ahead_;
};

FileNode::Children FileTree::children_of(const std::string& path, const FileNode& folder) const {
  FileNode::Children children = folder.children ? folder.children() : FileNode::Children{};
  const std::string prefix = path == "/" ? path : path + '/';
  for (auto below = nodes_.lower_bound(prefix); below != nodes_.end() && below->first.starts_with(prefix); ++below) {
    const std::string rest = below->first.substr(prefix.size());
    const size_t slash = rest.find('/');
    children.try_emplace(rest.substr(0, slash), slash == std::string::npos ? below->second : FileNode{});
  }
  return children;
}

SysfsEntry FileTree::find(std::string_view path, bool follow) const { return Walk{*this, path, follow}.finish(); }

}  // namespace uroce::verbs
