// Where EFA's verbs differ from other NICs', beyond what a profile can say.
#pragma once

#include <infiniband/verbs.h>

#include "profile/profile.h"
#include "proto/gid.h"

namespace uroce::verbs {

class Runtime;

// Of a send queue's entry, in the format of its ring.
inline constexpr uint32_t kNarrowEntryBytes = 64;
inline constexpr uint32_t kInlineOfNarrowEntry = 32;
constexpr uint32_t send_entry_bytes(uint32_t max_inline_data, bool inline_writes) {
  return max_inline_data > kInlineOfNarrowEntry || inline_writes ? 2 * kNarrowEntryBytes : kNarrowEntryBytes;
}
// The card has room for so many bytes of them.
uint32_t deepest_send_queue(const Profile& profile, uint32_t entry_bytes);

// Of ibv_modify_qp and ibv_query_qp.
void check_efa_mask(int mask, bool is_query);
// The attributes that EFA has no way to set. The first gives them their values, and the second hides them.
void fix_efa_attributes(ibv_qp_attr& attr);
void hide_efa_attributes(ibv_qp_attr& attr);

// Turns one of the engine's completions into EFA's.
void report_as_efa(ibv_wc& wc) noexcept;
// These two tell what only the engine's holds. The first is empty if the receiver has an AH for the sender.
std::optional<proto::Gid> unknown_sender_of(Runtime& runtime, const ibv_wc& wc) noexcept;
bool is_unsolicited(const ibv_wc& wc) noexcept;

}  // namespace uroce::verbs
