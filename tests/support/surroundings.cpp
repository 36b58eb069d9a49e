#include "support/surroundings.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "support/processes.h"

namespace uroce::test {
namespace {

int socket_at(uid_t user, const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = ("uroce/" + std::to_string(user) + "/" + name).copy(&address.sun_path[1], 100);
  MUST(attach(fd, reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length));
  return fd;
}

}  // namespace

std::pair<long, long> footprint() {
  std::ifstream maps{"/proc/self/maps"};
  long mappings = 0;
  for (std::string line; std::getline(maps, line);) mappings += line.find("memfd:uroce") != std::string::npos ? 1 : 0;
  return {std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {}), mappings};
}

void filter_calls(std::vector<sock_filter> code) {
  code.insert(code.begin(), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)));
  code.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
  const sock_fprog filter{static_cast<unsigned short>(code.size()), code.data()};
  MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

void answer_socket_option(uint32_t option, uint32_t error) {
  filter_calls({BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_setsockopt, 0, 5),
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
                BPF_JUMP(BPF_JMP | BPF_JEQ, SOL_SOCKET, 0, 3),
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
                BPF_JUMP(BPF_JMP | BPF_JEQ, option, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | error)});
}

void shell(const std::string& command) { MUST(std::system(command.c_str())); }

void forbid_reaching_other_processes() {
  std::vector<sock_filter> code;
  for (const uint32_t call : {SYS_process_vm_readv, SYS_process_vm_writev, SYS_userfaultfd, SYS_pidfd_getfd}) {
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1));
    code.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM));
  }
  filter_calls(code);
}

size_t kill_port_holders() {
  MUST(std::getenv("HOST_A"));
  size_t killed = 0;
  for (const auto& process : std::filesystem::directory_iterator{"/proc"}) {
    std::string name;
    std::ifstream{process.path() / "comm"} >> name;
    if (name.starts_with("uroce-port-hold") && kill(std::stoi(process.path().filename()), SIGKILL) == 0) ++killed;
  }
  return killed;
}

int call_socket(uid_t user, const std::string& name) { return socket_at(user, name, connect); }

int take_socket(uid_t user, const std::string& name) {
  const int listener = socket_at(user, name, bind);
  MUST(listen(listener, 256));
  return listener;
}

}  // namespace uroce::test
