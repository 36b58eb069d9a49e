// libmlx5's calls on a device.
#include "abi/mlx5/boundary.h"
#include "abi/mlx5/ucx_fallback.h"
#include "verbs/attributes.h"

using namespace uroce;
using namespace uroce::abi;
using namespace uroce::abi::mlx5;

namespace {

// The program's arithmetic must not overflow within half of the mask.
constexpr uint64_t kClockMask = (uint64_t{1} << 38) - 1;
constexpr uint32_t kClockShift = 23;
constexpr uint64_t kNanosecondsPerMillisecond = 1'000'000;

uint64_t kilohertz_of(const Profile& profile) {
  return profile.hca_core_clock != 0 ? profile.hca_core_clock : kNanosecondsPerMillisecond;
}

// Writes only the fields that are asked for, since the program's structure may end before the others.
void describe(const Profile& profile, mlx5dv::DeviceAttr& attr) {
  using enum mlx5dv::DeviceAttr::Mask;
  const uint64_t asked = std::exchange(attr.comp_mask, 0);
  const auto answer = [&](uint64_t bit, auto& field, uint64_t value) {
    if ((asked & bit) == 0) return;
    note_result(&field);
    field = value;
    attr.comp_mask |= bit;
  };
  attr.version = 0;
  attr.flags = 0;
  if (!profile.serves_libmlx5()) return;
  attr.flags = MLX5DV_CONTEXT_FLAGS_CQE_128B_PAD;
  answer(kClockInfoUpdate, attr.max_clock_info_update_nsec,
         kClockMask / 4 * kNanosecondsPerMillisecond / kilohertz_of(profile));
  answer(kDcOdpCaps, attr.dc_odp_caps, verbs::odp_caps(profile, engine::kDci));
  answer(kDciStreams, attr.max_log_num_concurent, kLogMostStreams);
  answer(kDciStreams, attr.max_log_num_errored, kLogMostStreams);
  answer(kMemcpyLength, attr.max_wr_memcpy_length, kLongestMemcpy);
  answer(kDcReadDepth, attr.max_dc_rd_atom, profile.max_qp_rd_atom);
  answer(kDcReadDepth, attr.max_dc_init_rd_atom, profile.max_qp_init_rd_atom);
}

// A number that no QP has, for librdmacm's connections to one DCT.
class ReservedQpn final : public verbs::Object {
 public:
  using Public = ReservedQpn;
  static constexpr std::string_view kName = "reserved QP number";

  explicit ReservedQpn(verbs::Context& context)
      : Object(context), id_(context.engine().qp_numbers().take(context.device().index(), 0)) {}
  ~ReservedQpn() override { owner().engine().qp_numbers().give_back(id_); }
  uint32_t number() const { return qpn_of(id_).raw(); }
  std::string label() const override { return fmt::format("{:#x}", number()); }

 private:
  QpId id_;
};

}  // namespace

int uroce_mlx5dv_refuse(const char* call) {
  if (!is_served()) return errno = EOPNOTSUPP;  // An answer.
  return failed(call,
                reject(rule::kUnsupported, "uroce's libmlx5 does not offer it, and no capability says that it does"));
}

bool uroce_mlx5dv_is_supported(ibv_device* /*device*/) {
  if (!is_served()) return false;
  cancel_ucx_atomic_offset();
  return true;
}

// UCX asks for DEVX at every start, and does without if this fails.
ibv_context* uroce_mlx5dv_open_device(ibv_device* device, mlx5dv_context_attr* attr) {
  return pointer_or_null_on_mlx5("mlx5dv_open_device", [&] {
    verbs::Device& found = find_device(device);
    if (attr != nullptr) {
      verbs::check_flags(attr->comp_mask, 0, "comp_mask");
      verbs::check_flags(attr->flags, MLX5DV_CONTEXT_FLAGS_DEVX, "flags");
      if (attr->flags != 0)
        refuse(rule::kUnsupported, "flags has MLX5DV_CONTEXT_FLAGS_DEVX, which uroce does not offer");
    }
    return &verbs::Context::open(found, operations()).context;
  });
}

// perftest calls it on any ConnectX without asking mlx5dv_is_supported first, and gives up if it fails.
int uroce_mlx5dv_query_device(ibv_context* context, mlx5dv_context* attr) {
  bool is_connectx = false;
  const int error = zero_or_errno("mlx5dv_query_device", [&] {
    const Profile& profile = verbs::Context::find(context).profile();
    is_connectx = profile.is_connectx();
    if (is_connectx) describe(profile, *reinterpret_cast<mlx5dv::DeviceAttr*>(attr));
  });
  if (error != 0 || is_connectx) return error;
  return EOPNOTSUPP;  // An answer.
}

// All that it can tell is of a port in a switchdev, so no flag is set.
int uroce__mlx5dv_query_port(ibv_context* context, uint32_t port, void* info,
                             size_t size) {  // NOLINT(bugprone-reserved-identifier)
  return zero_or_errno_on_mlx5("mlx5dv_query_port", [&] {
    verbs::Context::find(context).device().check_port(port);
    copy_out(info, size, uint64_t{0});
  });
}

int uroce_mlx5dv_get_clock_info(ibv_context* context, mlx5dv_clock_info* info) {
  return zero_or_errno_on_mlx5("mlx5dv_get_clock_info", [&] {
    const verbs::Device& device = verbs::Context::find(context).device();
    const uint64_t now = engine::device_time();
    const auto mult =
        static_cast<uint32_t>((kNanosecondsPerMillisecond << kClockShift) / kilohertz_of(device.profile()));
    copy_out(info, sizeof *info, mlx5dv_clock_info{now, device.ticks_at(now), 0, mult, kClockShift, kClockMask});
  });
}

int uroce_mlx5dv_reserved_qpn_alloc(ibv_context* context, uint32_t* qpn) {
  note_result(qpn);
  return zero_or_errno_on_mlx5("mlx5dv_reserved_qpn_alloc", [&] {
    verbs::Context& open = verbs::Context::find(context);
    *qpn = open.objects().create<ReservedQpn>(open)->number();
  });
}

int uroce_mlx5dv_reserved_qpn_dealloc(ibv_context* context, uint32_t qpn) {
  return zero_or_errno_on_mlx5("mlx5dv_reserved_qpn_dealloc", [&] {
    verbs::Context& open = verbs::Context::find(context);
    const ReservedQpn* found = nullptr;
    open.objects().for_each<ReservedQpn>([&](const ReservedQpn& reserved) {
      if (&reserved.owner() == &open && reserved.number() == qpn) found = &reserved;
    });
    if (found == nullptr) refuse(rule::kBadArgument, "this context has not reserved QP number {:#x}", qpn);
    open.objects().destroy<ReservedQpn>(found);
  });
}
