// What the kernel holds for a file of ours that a program has open, or is in.
//
// Its name says which path it stands for. So there is no table to keep, and it stays right across dup, fork, exec and
// the passing of a descriptor. An open file or folder is a memfd. A working directory is a folder that was deleted.
#pragma once

#include <sys/stat.h>

#include <array>
#include <cerrno>

#include "inspect/device/sysfs.h"

namespace uroce::interposer {

class ErrnoKept {
 public:
  ErrnoKept() = default;
  ErrnoKept(const ErrnoKept&) = delete;
  ErrnoKept& operator=(const ErrnoKept&) = delete;
  ~ErrnoKept() { errno = error_; }

 private:
  int error_ = errno;
};

// Room for any path of ours, and little enough for a signal handler's stack. What does not fit is cut off.
struct ShortPath {
  std::array<char, 512> letters{};
  size_t size = 0;
  bool is_ours = false;

  std::string_view text() const { return {letters.data(), size}; }
  void append(std::string_view more) { size += more.copy(letters.data() + size, letters.size() - size); }
};

// Of an open file, or for AT_FDCWD of the working directory. Empty if it is unknown or too long.
ShortPath path_of(int descriptor);

// Each of these sets errno if it fails.
int open_stand_in(const verbs::SysfsEntry& entry, bool close_on_exec);
int enter_stand_in(const verbs::SysfsEntry& folder);

// False while the working directory is known to be real.
bool may_be_in_stand_in();

// Tells a stand-in's mode from that of nearly every other file, with no system call.
bool is_mode_of_stand_in(mode_t mode, nlink_t links);
mode_t mode_of(verbs::SysfsEntry::Kind kind);
ino_t inode_of(std::string_view path);

}  // namespace uroce::interposer
