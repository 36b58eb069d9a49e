// Uses the device's files in each way that the C library offers, and prints what comes of it. The kernel must give
// the same under --mount-sysfs. The first device is nic7.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void show(const char* what, const char* path, long result) {
  printf("%s %s: %s\n", what, path, result < 0 ? strerror(errno) : "done");
}

static void show_status(int folder, const char* path, int flags) {
  struct stat status;
  struct statx extended;
  const int result = fstatat(folder, path, &status, flags);
  show("stat", path, result);
  if (result != 0 || statx(folder, path, flags, STATX_BASIC_STATS, &extended) != 0) return;
  printf("type of %s: %o, and statx agrees: %d\n", path, status.st_mode & S_IFMT,
         extended.stx_ino == status.st_ino && extended.stx_mode == status.st_mode);
}

static void show_opened(int folder, const char* path, int flags) {
  char text[64] = "";
  struct stat by_name;
  struct stat by_descriptor;
  const int file = openat(folder, path, flags);
  show("open", path, file);
  if (file < 0) return;
  fstat(file, &by_descriptor);
  fstatat(folder, path, &by_name, (flags & O_NOFOLLOW) != 0 ? AT_SYMLINK_NOFOLLOW : 0);
  printf("%s is the file that was opened: %d\n", path, by_name.st_ino == by_descriptor.st_ino);
  if (S_ISREG(by_descriptor.st_mode) && (flags & O_PATH) == 0 && read(file, text, sizeof text - 1) >= 0)
    printf("%s holds %s", path, text);
  if (S_ISLNK(by_descriptor.st_mode) && readlinkat(file, "", text, sizeof text - 1) >= 0)
    printf("%s leads to %s\n", path, text);
  close(file);
}

static void try_path(int folder, const char* path) {
  char text[PATH_MAX] = "";
  show_status(folder, path, 0);
  show_status(folder, path, AT_SYMLINK_NOFOLLOW);
  const int flags[] = {O_RDONLY, O_DIRECTORY, O_NOFOLLOW, O_PATH | O_NOFOLLOW};
  for (size_t index = 0; index < sizeof flags / sizeof *flags; ++index) show_opened(folder, path, flags[index]);
  show("access", path, faccessat(folder, path, R_OK, 0));
  show("readlink", path, readlinkat(folder, path, text, sizeof text - 1));
  printf("link %s: %s\n", path, text);
  if (folder == AT_FDCWD) printf("realpath %s: %s\n", path, realpath(path, text) != NULL ? text : strerror(errno));
  struct dirent** names = NULL;
  const int count = scandirat(folder, path, &names, NULL, alphasort);
  show("scandir", path, count);
  for (int index = 0; index < count; ++index) printf("%s has %s\n", path, names[index]->d_name);
}

static void try_paths_from(int folder) {
  const char* const paths[] = {".",
                               "..",
                               "../..",
                               "ports/1/state",
                               "ports/1/state/",
                               "ports/1/state/..",
                               "ports/9",
                               "ports/9/..",
                               "device",
                               "device/",
                               "device/..",
                               "device/net",
                               "subsystem/nic8/node_guid",
                               "subsystem/../net/lo/address",
                               "nic8",
                               "nic8/../nic8/ports/./1//rate",
                               "infiniband/nic7",
                               "infiniband_verbs/uverbs1/ibdev",
                               "infiniband_mad",
                               "pci_bus",
                               "net/lo/../../../../class/infiniband/nic8/node_type"};
  for (size_t index = 0; index < sizeof paths / sizeof *paths; ++index) try_path(folder, paths[index]);
}

static void try_stream(int folder) {
  DIR* stream = fdopendir(dup(folder));
  long entries = 0;
  (void)readdir(stream);
  const long second = telldir(stream);
  while (readdir(stream) != NULL) ++entries;
  seekdir(stream, second);
  for (const struct dirent* entry = NULL; (entry = readdir(stream)) != NULL; --entries) {
    struct stat status;
    fstatat(dirfd(stream), entry->d_name, &status, AT_SYMLINK_NOFOLLOW);
    if (entry->d_type != IFTODT(status.st_mode)) printf("%s has the wrong d_type\n", entry->d_name);
  }
  printf("seekdir is off by %ld\n", entries);
  closedir(stream);
}

static int show_visit(const char* path, const struct stat* status, int type, struct FTW* place) {
  printf("nftw %s: %d %o %d %s\n", path, type, status->st_mode & S_IFMT, place->level, path + place->base);
  return strcmp(path + place->base, "gids") == 0 ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
}

static void try_glob(const char* pattern) {
  glob_t found = {0};
  printf("glob %s: %d\n", pattern, glob(pattern, GLOB_MARK, NULL, &found));
  for (size_t index = 0; index < found.gl_pathc; ++index) printf("matches %s\n", found.gl_pathv[index]);
}

int main(void) {
  const char* const places[] = {"/sys/class", "/sys/class/infiniband", "//sys/./class/infiniband/nic7",
                                "/sys/class/infiniband/nic8/../.."};
  for (size_t index = 0; index < sizeof places / sizeof *places; ++index) {
    char here[PATH_MAX];
    const int folder = open(places[index], O_RDONLY | O_DIRECTORY);
    try_path(AT_FDCWD, places[index]);
    try_paths_from(folder);
    try_stream(folder);
    show("chdir", places[index], index % 2 == 0 ? fchdir(folder) : chdir(places[index]));
    printf("getcwd: %s\n", getcwd(here, sizeof here));
    try_paths_from(AT_FDCWD);
    try_glob("*/ports/*/state");
  }
  try_glob("/sys/*/infini*/*/device/numa_node");
  nftw("/sys/class/infiniband/nic8/ports", show_visit, 8, FTW_PHYS | FTW_ACTIONRETVAL);
  nftw("/sys/class/infiniband", show_visit, 8, FTW_PHYS | FTW_DEPTH | FTW_CHDIR);
  char line[64] = "";
  FILE* file = freopen("/sys/class/infiniband/nic8/node_type", "r", stdin);
  printf("freopen: %s", file != NULL && fgets(line, sizeof line, file) != NULL ? line : "failed\n");
  return 0;
}
