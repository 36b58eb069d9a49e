#include "profile/derive.h"

#include <fmt/format.h>
#include <infiniband/verbs.h>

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
    fit_count(p_.max_qp, "max_qp", p_.max_sq_id, "max_sq_id");
    fit_count(p_.max_qp, "max_qp", p_.max_rq_id, "max_rq_id");
    fit_count(p_.max_cq, "max_cq", p_.max_cq_id, "max_cq_id");

    const Wqe send{p_.max_send_wqe_size, "max_send_wqe_size", p_.send_wqe_header, "send_wqe_header"};
    const Wqe receive{p_.max_recv_wqe_size, "max_recv_wqe_size", p_.recv_wqe_header, "recv_wqe_header"};
    fit_contents(p_.max_send_sge, "max_send_sge", kSgeBytes, send);
    fit_contents(p_.max_inline_data, "max_inline_data", 1, send);
    fit_contents(p_.max_recv_sge, "max_recv_sge", kSgeBytes, receive);
    fit_contents(p_.max_srq_sge, "max_srq_sge", kSgeBytes, receive);

    fit_depth(p_.max_send_wr, "max_send_wr", p_.max_requester_sq_size, "max_requester_sq_size", send);
    // The responder's send queue holds the answers to READs.
    fit_depth(p_.max_qp_rd_atom, "max_qp_rd_atom", p_.max_responder_sq_size, "max_responder_sq_size", send);
    fit_depth(p_.max_recv_wr, "max_recv_wr", p_.max_requester_rq_size, "max_requester_rq_size", receive);
    fit_depth(p_.max_recv_wr, "max_recv_wr", p_.max_responder_rq_size, "max_responder_rq_size", receive);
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
    if (p_.is_efa() != (p_.link_layer == LinkLayer::kUnspecified))
      at_odds("transport", "link_layer", "EFA's link layer is Unspecified, and no other's is");
    if (p_.is_efa()) check_efa();
    if (p_.send_queue_rounding == Rounding::kBlocks && p_.max_send_wqe_size == 0)
      at_odds("send_queue_rounding", "max_send_wqe_size", "blocks need the size of a WQE");
  }

 private:
  struct Wqe {
    uint32_t& size;
    std::string_view key;
    uint32_t header;
    std::string_view header_key;
  };

  // These follow from the formats of its rings.
  void check_efa() const {
    const auto at_most = [&](uint32_t value, std::string_view key, uint32_t limit) {
      if (value > limit) at_odds(key, "transport", fmt::format("EFA has room for {}", limit));
    };
    at_most(p_.phys_port_cnt, "phys_port_cnt", 1);
    at_most(p_.max_msg_sz, "max_msg_sz", UINT16_MAX - 40);
    at_most(p_.max_send_sge, "max_send_sge", 2);
    at_most(p_.max_inline_data, "max_inline_data", 80);
    at_most(p_.max_send_wr, "max_send_wr", 1 << 15);
    at_most(p_.max_recv_wr, "max_recv_wr", 1 << 15);
  }

  bool is_later(std::string_view key, std::string_view other) const {
    return description_.find(key)->layer > description_.find(other)->layer;
  }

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

  // In these three the hardware lowers the limit, unless the limit was stated later: then the hardware gives way.

  void fit_count(uint32_t& count, std::string_view key, uint32_t& highest_id, std::string_view id_key) const {
    if (highest_id == 0 || count <= highest_id + 1) return;
    if (is_later(key, id_key))
      highest_id = 0;
    else
      count = highest_id + 1;
  }

  void fit_contents(uint32_t& items, std::string_view key, uint32_t item_bytes, const Wqe& wqe) const {
    if (wqe.size == 0) return;
    if (wqe.size < wqe.header + kSgeBytes) at_odds(wqe.key, wqe.header_key, "there is no room for one SGE of 16 bytes");
    if (is_later(key, wqe.key)) wqe.size = std::max(wqe.size, wqe.header + items * item_bytes);
    items = std::min(items, (wqe.size - wqe.header) / item_bytes);
  }

  void fit_depth(uint32_t& depth, std::string_view key, uint32_t& bytes, std::string_view bytes_key,
                 const Wqe& wqe) const {
    if (bytes == 0) return;
    if (wqe.size == 0 || bytes < wqe.size)
      at_odds(bytes_key, wqe.key, "the queue must hold at least one WQE of a known size");
    if (depth <= bytes / wqe.size) return;
    if (is_later(key, bytes_key))
      bytes = 0;
    else
      depth = bytes / wqe.size;
  }

  // An inherited value gives way to a later limit.
  void keep_within(uint32_t& value, std::string_view key, uint32_t limit, std::string_view limit_key) const {
    if (value <= limit) return;
    const Statement& stated_limit = *description_.find(limit_key);
    const bool only_hardware_is_lower = std::get<uint64_t>(stated_limit.value) >= value;
    if (!is_later(limit_key, key) && !only_hardware_is_lower)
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
  if (!profile.rdma_read) profile.opcodes &= ~(1U << IBV_WR_RDMA_READ);
  if (!profile.rdma_write) profile.opcodes &= ~(1U << IBV_WR_RDMA_WRITE | 1U << IBV_WR_RDMA_WRITE_WITH_IMM);
  profile.unsolicited_write_recv = profile.unsolicited_write_recv && profile.rdma_write;
}

}  // namespace uroce
