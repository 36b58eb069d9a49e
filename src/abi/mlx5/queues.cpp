// libmlx5's calls that make CQs and QPs.
#include "abi/ibverbs/builders.h"
#include "abi/mlx5/boundary.h"
#include "verbs/mlx5.h"

using namespace uroce;
using namespace uroce::abi;
using namespace uroce::abi::mlx5;

namespace {

uint64_t offered_vendor_ops(ibv_qp_type type) {
  return engine::kWithRawWqe | (type == IBV_QPT_RC ? engine::kWithKeyConfiguration : 0) |
         (type == IBV_QPT_RC || type == engine::kDci ? engine::kWithMemcpy : 0);
}

// We never put data into a completion, which the card is free not to do either.
void check_create_flags(uint32_t flags) {
  constexpr uint32_t kOfScatter = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
  verbs::check_supported(flags, kOfScatter, "mlx5dv_qp_init_attr.create_flags");
  if (flags == kOfScatter) refuse(rule::kBadArgument, "create_flags both allows and disables scatter to CQE");
}

ibv_qp_type take_dc(const ibv_qp_init_attr_ex& attr, const mlx5dv_qp_init_attr& asked,
                    verbs::VendorQpOptions& options) {
  const mlx5dv_dc_init_attr& dc = asked.dc_init_attr;
  if (attr.qp_type != IBV_QPT_DRIVER)
    refuse(rule::kBadArgument, "qp_type is {}\n  fix: for DC, make it IBV_QPT_DRIVER", engine::name_of(attr.qp_type));
  if (dc.dc_type == MLX5DV_DCTYPE_DCT) {
    verbs::check_flags(attr.comp_mask, IBV_QP_INIT_ATTR_PD, "a DCT's comp_mask");
    verbs::check_flags(asked.comp_mask, MLX5DV_QP_INIT_ATTR_MASK_DC | MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                       "a DCT's mlx5dv_qp_init_attr.comp_mask");
    if (attr.srq == nullptr) refuse(rule::kBadArgument, "srq is NULL\n  fix: give the DCT an SRQ, even for RDMA alone");
    options.dc_key = dc.dct_access_key;
    return engine::kDct;
  }
  if (dc.dc_type != MLX5DV_DCTYPE_DCI)
    refuse(rule::kBadArgument, "dc_type is {}, not MLX5DV_DCTYPE_DCT or _DCI", static_cast<unsigned>(dc.dc_type));
  if ((asked.comp_mask & mlx5dv::kQpMaskDciStreams) != 0) {
    mlx5dv::DciStreams streams{};
    std::memcpy(&streams, &dc.dct_access_key, sizeof streams);
    if (std::max(streams.log_num_concurent, streams.log_num_errored) > kLogMostStreams)
      refuse(rule::kQueueCapacity, "dci_streams has {} and {}, and dci_streams_caps allows {} for each",
             streams.log_num_concurent, streams.log_num_errored, kLogMostStreams);
    options.streams_to_fail = 1U << streams.log_num_errored;
  }
  return engine::kDci;
}

}  // namespace

ibv_cq_ex* uroce_mlx5dv_create_cq(ibv_context* context, ibv_cq_init_attr_ex* attr, mlx5dv_cq_init_attr* mlx5_attr) {
  return pointer_or_null_on_mlx5("mlx5dv_create_cq", [&]() -> ibv_cq_ex* {
    verbs::Context& open = verbs::Context::find(context);
    const auto has = [&](uint64_t field) { return mlx5_attr != nullptr && (mlx5_attr->comp_mask & field) != 0; };
    if (has(MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE))
      refuse(rule::kBadArgument, "CQE compression is asked for, and cqe_comp_caps.max_num is 0");
    if (mlx5_attr != nullptr)
      verbs::check_flags(mlx5_attr->comp_mask, MLX5DV_CQ_INIT_ATTR_MASK_FLAGS | MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                         "mlx5dv_cq_init_attr.comp_mask");
    const uint16_t bytes = verbs::cqe_bytes(
        open.profile(), has(MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE) ? std::optional{mlx5_attr->cqe_size} : std::nullopt);
    const uint32_t flags = has(MLX5DV_CQ_INIT_ATTR_MASK_FLAGS) ? mlx5_attr->flags : 0;
    verbs::check_flags(flags, MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD, "mlx5dv_cq_init_attr.flags");
    if (flags != 0 && bytes == verbs::kCqeBytes)
      refuse(rule::kBadArgument, "flags has MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD, which needs CQEs of 128 bytes");
    return &create_cq(open, *attr, bytes);
  });
}

ibv_qp* uroce_mlx5dv_create_qp(ibv_context* context, ibv_qp_init_attr_ex* attr, mlx5dv_qp_init_attr* mlx5_attr) {
  return pointer_or_null_on_mlx5("mlx5dv_create_qp", [&] {
    const uint64_t mask = mlx5_attr != nullptr ? mlx5_attr->comp_mask : 0;
    verbs::check_flags(mask, 2 * mlx5dv::kQpMaskDciStreams - 1, "mlx5dv_qp_init_attr.comp_mask");
    if ((mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) != 0) check_create_flags(mlx5_attr->create_flags);
    ibv_qp_init_attr_ex own{};  // The program's may be of an older header, and so shorter.
    std::memcpy(&own, attr, offsetof(ibv_qp_init_attr_ex, max_tso_header));
    if ((attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) own.send_ops_flags = attr->send_ops_flags;
    verbs::VendorQpOptions options;
    if ((mask & MLX5DV_QP_INIT_ATTR_MASK_DC) != 0) {
      own.qp_type = take_dc(own, *mlx5_attr, options);
    } else if (own.qp_type > IBV_QPT_XRC_RECV) {
      refuse(rule::kBadArgument, "qp_type is {}, and comp_mask lacks MLX5DV_QP_INIT_ATTR_MASK_DC",
             static_cast<int>(own.qp_type));
    }
    if ((mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS) != 0) {
      verbs::check_supported(mlx5_attr->send_ops_flags, offered_vendor_ops(own.qp_type) >> engine::kVendorOpsShift,
                             "mlx5dv_qp_init_attr.send_ops_flags on this QP type");
      options.send_ops = mlx5_attr->send_ops_flags << engine::kVendorOpsShift;
    }
    ibv_qp* qp = verbs::create_qp(verbs::Context::find(context), own, kBuilders, options);
    if (own.qp_type != engine::kDct) attr->cap = own.cap;
    if (verbs::Qp* queues = find_with_queues(qp)) static_cast<mlx5dv::QpCalls&>(*queues) = kVendorBuilders;
    return qp;
  });
}

void* uroce_mlx5dv_qp_ex_from_ibv_qp_ex(ibv_qp_ex* qp) {
  return static_cast<mlx5dv::QpCalls*>(static_cast<verbs::Qp*>(qp));
}

int uroce_mlx5dv_dci_stream_id_reset(ibv_qp* qp, uint16_t stream) {
  return zero_or_errno_on_mlx5("mlx5dv_dci_stream_id_reset", [&] {
    verbs::Qp* queues = find_with_queues(qp);
    if (queues == nullptr || queues->sender().dci() == nullptr)
      refuse(rule::kBadArgument, "QP {:#x} is no DCI", qp->qp_num);
    queues->catch_up();
    const ScopedLock lock{queues->sender().lock()};
    queues->sender().run();
    if (const ibv_qp_state state = queues->qp_context().state; state != IBV_QPS_RTS)
      refuse(rule::kDcStream, "DCI {:#x} is in {}", qp->qp_num, engine::name_of(state));
    if (!queues->sender().dci()->reset_stream(stream))
      refuse(rule::kDcStream, "stream {} of DCI {:#x} has not failed", stream, qp->qp_num);
  });
}
