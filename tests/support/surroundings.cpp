#include "support/surroundings.h"

#include <netinet/in.h>
#include <netinet/udp.h>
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

// When each of those arguments, by its place, has that value.
void answer_call(uint32_t call, const std::vector<std::pair<uint32_t, uint32_t>>& arguments, uint32_t error) {
  auto to_the_end = static_cast<uint8_t>(2 * arguments.size() + 1);
  std::vector<sock_filter> code{BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, to_the_end)};
  for (const auto& [place, value] : arguments) {
    code.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<uint32_t>(offsetof(seccomp_data, args) + 8 * place)));
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, to_the_end -= 2));
  }
  code.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | error));
  filter_calls(code);
}

}  // namespace

std::pair<long, long> footprint() {
  std::ifstream maps{"/proc/self/maps"};
  long mappings = 0;
  for (std::string line; std::getline(maps, line);) mappings += line.find("memfd:uroce") != std::string::npos ? 1 : 0;
  return {std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {}), mappings};
}

testing::AssertionResult footprint_falls_to(std::pair<long, long> before) {
  std::pair<long, long> now;
  const bool has_fallen = eventually([&] {
    now = footprint();
    return now.first <= before.first && now.second <= before.second;
  });
  return testing::AssertionResult{has_fallen} << now.first << " descriptors and " << now.second << " mappings, after "
                                              << before.first << " and " << before.second;
}

void filter_calls(std::vector<sock_filter> code) {
  code.insert(code.begin(), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)));
  code.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
  const sock_fprog filter{static_cast<unsigned short>(code.size()), code.data()};
  MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

void answer_socket_option(uint32_t option, uint32_t error) {
  answer_call(SYS_setsockopt, {{1, SOL_SOCKET}, {2, option}}, error);
}

void refuse_all_that_is_optional() {
  constexpr uint32_t kPopulateRead = 22, kPopulateWrite = 23, kProcmapQuery = 0xc068'6611, kCloseRange = 436;
  forbid_reaching_other_processes();
  for (const uint32_t advice : {kPopulateRead, kPopulateWrite}) answer_call(SYS_madvise, {{2, advice}}, EINVAL);
  answer_call(SYS_ioctl, {{1, kProcmapQuery}}, ENOTTY);
  for (const uint32_t call : {kCloseRange, uint32_t{SYS_sched_setattr}}) answer_call(call, {}, ENOSYS);
  answer_call(SYS_preadv2, {}, EOPNOTSUPP);
  for (const uint32_t option : {UDP_SEGMENT, UDP_GRO})
    answer_call(SYS_setsockopt, {{1, IPPROTO_UDP}, {2, option}}, ENOPROTOOPT);
  answer_socket_option(SO_ATTACH_REUSEPORT_CBPF, ENOPROTOOPT);
  answer_call(SYS_getsockopt, {{1, SOL_SOCKET}, {2, SO_MEMINFO}}, ENOPROTOOPT);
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
