// --isolate: the processes of one command have names, ports of the connection manager and a UDP port of their own.
#pragma once

#include <sys/types.h>

#include <string>

#include "base/system.h"

namespace uroce::shm {

// Between the launcher and the library only.
inline constexpr const char* kIsolationVariable = "UROCE_ISOLATION";

// The connection manager's ports tell users apart by this.
inline constexpr uint16_t kUserSlots = 4093;
constexpr uint16_t slot_of_user(uid_t user) { return user % kUserSlots; }

struct Isolation {
  static constexpr uint16_t kFirstNumber = 3000;
  static constexpr uint16_t kNumbers = 1000;

  // 0 for none. No other running command has it. It stands for the user among the connection manager's ports.
  uint16_t number = 0;
  // Goes before each name of a socket. It is more than the number, since a process may outlive its command.
  std::string prefix;

  uint16_t udp_port() const;
};

// This process's. The first call reads the environment.
const Isolation& isolation();

// Holds a number for as long as it lives.
class IsolationLease {
 public:
  IsolationLease();
  const std::string& variable() const { return variable_; }

 private:
  Fd name_;
  std::string variable_;
};

}  // namespace uroce::shm
