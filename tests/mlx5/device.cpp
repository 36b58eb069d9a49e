// What libmlx5 says of the device, and what it refuses.
#include <dlfcn.h>

#include "base/mlx5dv_abi.h"
#include "mlx5/card_rings.h"
#include "mlx5/dc.h"

namespace uroce::test {
namespace {

static_assert(sizeof(mlx5dv::QpCalls) == sizeof(mlx5dv_qp_ex));
static_assert(offsetof(mlx5dv::QpCalls, wr_memcpy) == offsetof(mlx5dv_qp_ex, wr_memcpy));

TEST(Device, ItOffersWhatWorksAndNoMore) {
  alone([](Side& side) {
    EXPECT_TRUE(mlx5dv_is_supported(side.context->device));
    mlx5dv_context caps{.comp_mask = UINT64_MAX};
    MUST(mlx5dv_query_device(side.context, &caps));
    EXPECT_EQ(caps.comp_mask & (MLX5DV_CONTEXT_MASK_CQE_COMPRESION | MLX5DV_CONTEXT_MASK_STRIDING_RQ |
                                MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS | MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD |
                                MLX5DV_CONTEXT_MASK_CRYPTO_OFFLOAD),
              0);
    EXPECT_EQ(std::tuple(caps.flags, caps.dci_streams_caps.max_log_num_errored, caps.max_wr_memcpy_length),
              std::tuple(MLX5DV_CONTEXT_FLAGS_CQE_128B_PAD, 8, 1 << 26));
    EXPECT_NE(caps.dc_odp_caps & IBV_ODP_SUPPORT_SRQ_RECV, 0);

    mlx5dv_context_attr attr{MLX5DV_CONTEXT_FLAGS_DEVX};
    EXPECT_EQ(refusal(mlx5dv_open_device(side.context->device, &attr)), EOPNOTSUPP);
    side.expect_explained("unsupported", "DEVX");
    EXPECT_EQ(refusal(mlx5dv_dr_domain_create(side.context, MLX5DV_DR_DOMAIN_TYPE_NIC_RX)), EOPNOTSUPP);
    side.expect_explained("unsupported", "mlx5dv_dr_domain_create");
    attr.flags = 0;
    MUST(ibv_close_device(must(mlx5dv_open_device(side.context->device, &attr), "mlx5dv_open_device")));
  });
}

TEST(Device, ItDeclinesOtherNicsInSilenceAndCanBeTurnedOff) {
  for (const auto& [profile, overrides, query] : {std::tuple{"generic", "", EOPNOTSUPP},
                                                  {"irdma", "vendor_verbs=true", EOPNOTSUPP},
                                                  {"mlx5", "vendor_verbs=false", 0}}) {
    under(profile, overrides, [query = query](Side& side) {
      mlx5dv_context caps{.comp_mask = UINT64_MAX};
      EXPECT_FALSE(mlx5dv_is_supported(side.context->device));
      EXPECT_EQ(mlx5dv_query_device(side.context, &caps), query);
      EXPECT_EQ(caps.comp_mask, query == 0 ? 0 : UINT64_MAX);
      EXPECT_EQ(refusal(mlx5dv_open_device(side.context->device, nullptr)), EOPNOTSUPP);
      EXPECT_EQ(refusal(mlx5dv_alloc_var(side.context, 0)), EOPNOTSUPP);
      EXPECT_FALSE(card::ring_of(side.cq));
      EXPECT_EQ(explanations(), "");
    });
  }
}

TEST(Device, EitherNameOpensItAndTheFirstInitObjIsThere) {
  alone([](Side& side) {
    for (const char* name : {"libmlx5.so", "libmlx5.so.1"}) {
      auto* first = reinterpret_cast<decltype(&mlx5dv_init_obj)>(
          dlvsym(must(dlopen(name, RTLD_NOW), name), "mlx5dv_init_obj", "MLX5_1.0"));
      mlx5dv_cq cq{};
      mlx5dv_obj objects{.cq = {side.cq, &cq}};
      MUST(must(first, "dlvsym")(&objects, MLX5DV_OBJ_CQ));
      EXPECT_EQ(*static_cast<void**>(cq.cq_uar), card::ring_of(side.cq).value().cq_uar);
    }
  });
}

TEST(Device, ItsClockInfoTurnsATimestampIntoTheTime) {
  alone([](Side& side) {
    mlx5dv_clock_info clock{};
    MUST(mlx5dv_get_clock_info(side.context, &clock));
    std::this_thread::sleep_for(20ms);
    const auto now = [] { return static_cast<uint64_t>(std::chrono::system_clock::now().time_since_epoch() / 1ns); };
    const uint64_t before = now();
    ibv_values_ex values{IBV_VALUES_MASK_RAW_CLOCK};
    MUST(ibv_query_rt_values_ex(side.context, &values));
    const uint64_t time = mlx5dv_ts_to_ns(&clock, values.raw_clock.tv_sec * 1'000'000'000 + values.raw_clock.tv_nsec);
    EXPECT_GE(time + 100, before);
    EXPECT_LE(time, now() + 100);
  });
}

TEST(Device, MemoryOnItCanBeWrittenInPlace) {
  alone([](Side& side) {
    ibv_alloc_dm_attr attr{.length = 256};
    ibv_dm* memory = must(ibv_alloc_dm(side.context, &attr), "ibv_alloc_dm");
    mlx5dv_dm shown{};
    mlx5dv_obj objects{.dm = {memory, &shown}};
    MUST(mlx5dv_init_obj(&objects, MLX5DV_OBJ_DM));
    EXPECT_EQ(shown.length, 256);
    std::ranges::copy(pattern(1, 256), static_cast<uint8_t*>(shown.buf));
    Bytes read(256);
    MUST(ibv_memcpy_from_dm(read.data(), memory, 0, read.size()));
    EXPECT_EQ(read, pattern(1, 256));
  });
}

}  // namespace
}  // namespace uroce::test
