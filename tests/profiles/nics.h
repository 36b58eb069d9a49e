// What is known of each NIC apart from its profile, so that a wrong file fails a test.
#pragma once

#include "support/trials.h"

namespace uroce::test {

struct Nic {
  const char* name;
  uint32_t send_sges, inline_bytes;  // Which ibv_query_device does not give.
  int too_many_objects;
  int send_sge, send_inline, send_full, send_early, send_in_error, recv_sge, recv_full;  // 0 where it is accepted.
  int too_deep = EINVAL;
  bool ignores_sge_caps = false;
};

// clang-format off
inline constexpr auto kNics = std::to_array<Nic>({
    {"generic", 30, 1024, ENOMEM, EINVAL,  EINVAL,    ENOMEM,  EINVAL,  0,       EINVAL,  ENOMEM},
    {"mlx5",    30, 828,  ENOMEM, ENOMEM,  ENOMEM,    ENOMEM,  ENOMEM,  0,       EINVAL,  ENOMEM},
    {"mlx5-ib", 30, 828,  ENOMEM, ENOMEM,  ENOMEM,    ENOMEM,  ENOMEM,  0,       EINVAL,  ENOMEM},
    {"mana",    30, 480,  ENOMEM, 0,       0,         ENOMEM,  EINVAL,  EINVAL,  EINVAL,  ENOMEM},
    {"cxgb4",   17, 280,  ENOMEM, -EINVAL, -EMSGSIZE, -ENOMEM, 0,       -EINVAL, -EINVAL, -ENOMEM, E2BIG,  true},
    {"qedr",    4,  256,  ENOMEM, -EINVAL, -EINVAL,   -ENOMEM, -EINVAL, 0,       -ENOMEM, -ENOMEM},
    {"hfi1",    96, 0,    ENOMEM, EINVAL,  0,         ENOMEM,  EINVAL,  0,       EINVAL,  ENOMEM},
    {"irdma",   13, 101,  ENOMEM, EINVAL,  EINVAL,    ENOMEM,  0,       0,       EINVAL,  ENOMEM},
    {"rxe",     32, 512,  EINVAL, EINVAL,  EINVAL,    ENOMEM,  EINVAL,  0,       EINVAL,  ENOMEM},
    {"bnxt_re", 6,  96,   ENOMEM, ENOMEM,  ENOMEM,    ENOMEM,  0,       0,       ENOMEM,  ENOMEM},
    {"erdma",   6,  96,   ENOMEM, -EINVAL, -EINVAL,   -ENOMEM, 0,       -EIO,    -EINVAL, -ENOMEM, EINVAL, true},
    {"ionic",   8,  224,  ENOMEM, EINVAL,  EINVAL,    ENOMEM,  EINVAL,  0,       EINVAL,  ENOMEM},
});
// clang-format on

class EachNic : public testing::TestWithParam<Nic> {};
inline void PrintTo(const Nic& nic, std::ostream* out) { *out << nic.name; }

}  // namespace uroce::test
