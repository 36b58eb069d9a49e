#include "profile/derive.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <climits>

#include "profile/keys.h"

namespace uroce {
namespace {

class Derivation {
 public:
  Derivation(Profile& profile, const Description& description) : p_(profile), description_(description) {}

  void fit_to_hardware() {
    if (p_.max_sq_id != 0) lower(p_.max_qp, p_.max_sq_id + 1);
    if (p_.max_rq_id != 0) lower(p_.max_qp, p_.max_rq_id + 1);
    if (p_.max_cq_id != 0) lower(p_.max_cq, p_.max_cq_id + 1);
    if (p_.max_send_wqe_size != 0) {
      const uint32_t room = room_in(p_.max_send_wqe_size, "max_send_wqe_size", p_.send_wqe_header, "send_wqe_header");
      lower(p_.max_send_sge, room / kSgeBytes);
      lower(p_.max_sge_rd, room / kSgeBytes);
      lower(p_.max_inline_data, room);
      lower(p_.min_inline_data, room);
    }
    if (p_.max_recv_wqe_size != 0) {
      const uint32_t room = room_in(p_.max_recv_wqe_size, "max_recv_wqe_size", p_.recv_wqe_header, "recv_wqe_header");
      lower(p_.max_recv_sge, room / kSgeBytes);
      lower(p_.max_srq_sge, room / kSgeBytes);
    }
    fit(p_.max_send_wr, p_.max_requester_sq_size, "max_requester_sq_size", p_.max_send_wqe_size, "max_send_wqe_size");
    // The responder's send queue holds the answers to READs.
    fit(p_.max_qp_rd_atom, p_.max_responder_sq_size, "max_responder_sq_size", p_.max_send_wqe_size,
        "max_send_wqe_size");
    fit(p_.max_recv_wr, p_.max_requester_rq_size, "max_requester_rq_size", p_.max_recv_wqe_size, "max_recv_wqe_size");
    fit(p_.max_recv_wr, p_.max_responder_rq_size, "max_responder_rq_size", p_.max_recv_wqe_size, "max_recv_wqe_size");
  }

  void order_limits() {
    keep_within(p_.max_sge_rd, "max_sge_rd", p_.max_send_sge, "max_send_sge");
    keep_within(p_.min_inline_data, "min_inline_data", p_.max_inline_data, "max_inline_data");
    keep_within(p_.active_mtu, "active_mtu", p_.max_mtu, "max_mtu");
    keep_within(p_.pkey_tbl_len, "pkey_tbl_len", p_.max_pkeys, "max_pkeys");
    auto gids = static_cast<uint32_t>(p_.gid_table.size());
    keep_within(gids, "gid_table", p_.gid_tbl_len, "gid_tbl_len");
    p_.gid_table.resize(gids);
    p_.max_qp_wr = std::min(p_.max_send_wr, p_.max_recv_wr);
    p_.max_sge = std::min(p_.max_send_sge, p_.max_recv_sge);
    total(p_.max_res_rd_atom, "max_res_rd_atom", p_.max_qp_rd_atom, p_.max_qp);
    total(p_.max_total_mcast_qp_attach, "max_total_mcast_qp_attach", p_.max_mcast_grp, p_.max_mcast_qp_attach);
  }

  void check_kinds() const {
    if (p_.transport == Fabric::kIwarp && p_.link_layer == LinkLayer::kInfiniBand)
      at_odds("transport", "link_layer", "iWARP runs on Ethernet");
    if (p_.send_queue_rounding == Rounding::kBlocks && p_.max_send_wqe_size == 0)
      at_odds("send_queue_rounding", "max_send_wqe_size", "blocks need the size of a WQE");
  }

 private:
  static void lower(uint32_t& limit, uint32_t most) { limit = std::min(limit, most); }

  // A key that follows another is named as that one, which is what the user wrote.
  std::string cite(std::string_view key) const {
    const Statement* statement = description_.find(key);
    if (statement == nullptr) return fmt::format("{}, which is not stated", key);
    const std::string_view written = description_.statements().contains(key) ? key : find_key(key)->follows;
    return fmt::format("{} = {} ({})", written, text_of(key, statement->value), statement->origin);
  }

  [[noreturn]] void at_odds(std::string_view key, std::string_view other, std::string_view why) const {
    throw SettingError(fmt::format("{} is at odds with {}: {}", cite(key), cite(other), why));
  }

  uint32_t room_in(uint32_t wqe, std::string_view wqe_key, uint32_t header, std::string_view header_key) const {
    if (wqe < header + kSgeBytes) at_odds(wqe_key, header_key, "there is no room for one SGE of 16 bytes");
    return wqe - header;
  }

  void fit(uint32_t& entries, uint32_t bytes, std::string_view key, uint32_t wqe, std::string_view wqe_key) const {
    if (bytes == 0) return;
    if (wqe == 0 || bytes < wqe) at_odds(key, wqe_key, "the queue must hold at least one WQE of a known size");
    lower(entries, bytes / wqe);
  }

  // An inherited value gives way to a later limit.
  void keep_within(uint32_t& value, std::string_view key, uint32_t limit, std::string_view limit_key) const {
    if (value <= limit) return;
    if (description_.find(key)->layer >= description_.find(limit_key)->layer)
      at_odds(key, limit_key, "the first cannot exceed the second");
    value = limit;
  }

  void total(uint32_t& value, std::string_view key, uint64_t each, uint64_t count) const {
    if (description_.find(key) == nullptr) value = static_cast<uint32_t>(std::min<uint64_t>(each * count, INT_MAX));
  }

  Profile& p_;
  const Description& description_;
};

// Verbs defines both operations, on 8 bytes, with the answer in the host's order. Linux reports less as none.
bool has_standard_atomics(const Profile& profile) {
  constexpr uint32_t kEightBytes = 1 << 3;
  return std::popcount(profile.atomic_operations) == 2 && (profile.atomic_sizes & kEightBytes) != 0 &&
         (!profile.atomics_reply_big_endian || std::endian::native == std::endian::big);
}

}  // namespace

void derive(Profile& profile, const Description& description) {
  Derivation derivation{profile, description};
  derivation.check_kinds();
  derivation.fit_to_hardware();
  derivation.order_limits();
  profile.atomics = profile.atomics && has_standard_atomics(profile);
}

}  // namespace uroce
