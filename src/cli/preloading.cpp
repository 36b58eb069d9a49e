#include "cli/preloading.h"

#include <elf.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "cli/environment.h"

namespace uroce::cli {
namespace {

// Empty if there is none.
std::filesystem::path find_executable(const std::string& program) {
  if (program.find('/') != std::string::npos) return program;
  const char* search_path = std::getenv("PATH");
  std::istringstream folders{search_path != nullptr ? search_path : "/bin:/usr/bin"};
  for (std::string folder; std::getline(folders, folder, ':');) {
    auto candidate = std::filesystem::path{folder} / program;
    std::error_code unreadable;
    if (access(candidate.c_str(), X_OK) == 0 && is_regular_file(candidate, unreadable)) return candidate;
  }
  return {};
}

// Null if starting it changes no privileges.
const char* privilege_gained(const std::filesystem::path& path, const struct stat& status) {
  struct statvfs mount {};
  if (statvfs(path.c_str(), &mount) == 0 && (mount.f_flag & ST_NOSUID) != 0) return nullptr;
  if ((status.st_mode & S_ISUID) != 0 && status.st_uid != getuid()) return "is setuid";
  if ((status.st_mode & S_ISGID) != 0 && status.st_gid != getgid()) return "is setgid";
  const bool capable = getuid() != 0 && getxattr(path.c_str(), "security.capability", nullptr, 0) > 0;
  return capable ? "has file capabilities" : nullptr;
}

bool is_statically_linked(const std::filesystem::path& path) {
  std::ifstream file{path, std::ios::binary};
  const auto read_at = [&](uint64_t offset, auto& record) {
    return file.seekg(static_cast<std::streamoff>(offset)).read(reinterpret_cast<char*>(&record), sizeof record).good();
  };
  Elf64_Ehdr header{};
  if (!read_at(0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64)
    return false;
  for (uint64_t index = 0; index < header.e_phnum; ++index) {
    Elf64_Phdr segment{};
    if (!read_at(header.e_phoff + index * header.e_phentsize, segment) || segment.p_type == PT_INTERP) return false;
  }
  return !path.filename().string().starts_with("ld-");  // The loader needs no loader, and preloads.
}

}  // namespace

void note_if_preloading_fails(const std::string& program) {
  const std::filesystem::path path = find_executable(program);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || access(path.c_str(), X_OK) != 0) return;
  const auto note = [&](const char* cause, const char* fix) {
    print_notes(
        {fmt::format("{} {}, so it ignores preloading and will find no device\n  fix: {}", path.string(), cause, fix)});
  };
  if (const char* cause = privilege_gained(path, status)) {
    note(cause, "gain the privileges first, as in: sudo uroce run -- PROGRAM");
  } else if (is_statically_linked(path)) {
    note("is statically linked", "link it dynamically; if it only reads /sys, add --mount-sysfs");
  }
}

}  // namespace uroce::cli
