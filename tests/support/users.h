// Acting as several users of one host.
#pragma once

#include "support/side.h"

namespace uroce::test {

inline constexpr uid_t kOneUser = 60'001;
inline constexpr uid_t kAnotherUser = 60'002;
inline constexpr uid_t kThirdUser = 60'003;

class Users : public testing::Test {
  void SetUp() override {
    if (!prepare_for_users()) GTEST_SKIP() << kWhyNoUsers;
  }
};

inline std::function<void(const Lines&)> as_user(uid_t user, const SideBody& body) {
  return [=](const Lines& lines) {
    become(user);
    Side side{lines};
    body(side);
    side.part();
  };
}

}  // namespace uroce::test
