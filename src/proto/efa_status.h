// How EFA says that a request ended. Programs see it as vendor_err, and in the completions of its rings.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <utility>

#include "proto/packet.h"

namespace uroce::proto {

enum class EfaStatus : uint8_t {
  kOk = 0,
  kFlushed = 1,
  kInternalError = 2,
  kUnsupportedOperation = 3,
  kInvalidAh = 4,
  kInvalidLkey = 5,
  kBadLength = 6,
  kRemoteBadAddress = 7,
  kRemoteAbort = 8,
  kRemoteBadQp = 9,
  kRemoteNotReady = 10,
  kRemoteBadLength = 11,
  kRemoteBadStatus = 12,
  kUnresponsiveRemote = 13,
  kRemoteUnknownPeer = 14,
  kUnreachableRemote = 15,
  kRemoteFeatureMismatch = 18,
  kBusy = 0xff,  // Ours, and only in packets: send it again shortly, and spend no retry.
};

// Where several give one ibv_wc_status, the first is the usual one.
inline constexpr auto kEfaStatuses = std::to_array<std::pair<EfaStatus, ibv_wc_status>>({
    {EfaStatus::kOk, IBV_WC_SUCCESS},
    {EfaStatus::kFlushed, IBV_WC_WR_FLUSH_ERR},
    {EfaStatus::kInternalError, IBV_WC_LOC_QP_OP_ERR},
    {EfaStatus::kUnsupportedOperation, IBV_WC_LOC_QP_OP_ERR},
    {EfaStatus::kInvalidAh, IBV_WC_LOC_QP_OP_ERR},
    {EfaStatus::kInvalidLkey, IBV_WC_LOC_PROT_ERR},
    {EfaStatus::kBadLength, IBV_WC_LOC_LEN_ERR},
    {EfaStatus::kRemoteBadAddress, IBV_WC_REM_ACCESS_ERR},
    {EfaStatus::kRemoteAbort, IBV_WC_REM_ABORT_ERR},
    {EfaStatus::kRemoteBadQp, IBV_WC_REM_INV_RD_REQ_ERR},
    {EfaStatus::kRemoteNotReady, IBV_WC_RNR_RETRY_EXC_ERR},
    {EfaStatus::kRemoteBadLength, IBV_WC_REM_INV_REQ_ERR},
    {EfaStatus::kRemoteBadStatus, IBV_WC_BAD_RESP_ERR},
    {EfaStatus::kUnresponsiveRemote, IBV_WC_RESP_TIMEOUT_ERR},
    {EfaStatus::kRemoteUnknownPeer, IBV_WC_REM_OP_ERR},
    {EfaStatus::kUnreachableRemote, IBV_WC_RESP_TIMEOUT_ERR},
    {EfaStatus::kRemoteFeatureMismatch, IBV_WC_REM_INV_REQ_ERR},
});

constexpr ibv_wc_status wc_status_of(EfaStatus status) {
  const auto* row = std::ranges::find(kEfaStatuses, status, [](const auto& pair) { return pair.first; });
  return row != kEfaStatuses.end() ? row->second : IBV_WC_GENERAL_ERR;
}

// A fault may choose a status that EFA does not have.
constexpr EfaStatus efa_status_of(ibv_wc_status status) {
  if (status == IBV_WC_RETRY_EXC_ERR) return EfaStatus::kUnresponsiveRemote;
  const auto* row = std::ranges::find(kEfaStatuses, status, [](const auto& pair) { return pair.second; });
  return row != kEfaStatuses.end() ? row->first : EfaStatus::kInternalError;
}

// It lies with the peer or with the way there, and fails only its own request.
constexpr bool is_remote(EfaStatus status) { return status >= EfaStatus::kRemoteBadAddress; }

// `segments` is how many of the message's have been taken.
inline Packet srd_ack_for(const Packet& request, EfaStatus status, uint32_t segments) {
  Packet ack{.opcode = kSrdAckOpcode,
             .destination = request.source,
             .psn = request.psn,
             .source = request.destination,
             .syndrome = static_cast<AethSyndrome>(status),
             .srd = request.srd};
  ack.srd.segment = segments;
  return ack;
}

}  // namespace uroce::proto
