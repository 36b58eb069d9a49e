// _exit runs no exit handlers, and servers that fork call it straight after their last receive.
#include <sys/syscall.h>
#include <unistd.h>

extern "C" void uroce_before_exit() noexcept;

extern "C" [[gnu::visibility("default")]] void _exit(int status) {
  uroce_before_exit();
  for (;;) syscall(SYS_exit_group, status);
}
