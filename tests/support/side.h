// One process's view of a device, through the public verbs API alone.
// TEST_DEVICE and TEST_GID choose the device and the GID; the defaults are the first device and GID 1.
#pragma once

#include <gmock/gmock.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <optional>
#include <span>

#include "support/processes.h"

namespace uroce::test {

inline constexpr unsigned kReadWrite = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
inline constexpr unsigned kAllRights = kReadWrite | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr uint32_t kQkey = 0x1234;
inline constexpr uint32_t kGrhBytes = 40;
inline constexpr size_t kPage = 4096;

bool is_on_wire();
inline bool is_on_two_hosts() { return std::getenv("HOST_B") != nullptr; }

using Bytes = std::vector<uint8_t>;
// Differs from seed to seed, and has no period that a misplaced copy could hide in.
Bytes pattern(uint64_t seed, size_t size);
std::span<uint8_t> map_pages(size_t size, int sharing = MAP_PRIVATE);

// A value that this process has in common with those that it forks later.
template <class T>
T& shared_with_children() {
  return *new (map_pages(sizeof(T), MAP_SHARED).data()) T{};
}

struct Remote {
  uint64_t address;
  uint32_t rkey;
  Remote operator+(uint64_t offset) const { return {address + offset, rkey}; }
};

struct Buffer {
  std::span<uint8_t> bytes;
  ibv_mr* mr;

  uint64_t address() const { return reinterpret_cast<uintptr_t>(bytes.data()); }
  ibv_sge sge(size_t offset, size_t length) const {
    return {address() + offset, static_cast<uint32_t>(length), mr->lkey};
  }
  Remote remote() const { return {address(), mr->rkey}; }
  Bytes copy(size_t offset, size_t length) const { return {bytes.data() + offset, bytes.data() + offset + length}; }
  void put(size_t offset, const Bytes& data) const { std::ranges::copy(data, bytes.data() + offset); }
  std::atomic_ref<uint64_t> word(size_t offset) const {
    return std::atomic_ref{*reinterpret_cast<uint64_t*>(&bytes[offset])};
  }
};

// Names the first byte that differs.
testing::AssertionResult holds(std::span<const uint8_t> actual, const Bytes& expected);

struct QpOptions {
  ibv_qp_type type = IBV_QPT_RC;
  ibv_qp_cap cap{64, 64, 4, 4, 64};
  bool signal_all = false;
  ibv_cq* cq = nullptr;  // The side's own if null.
  ibv_srq* srq = nullptr;
  ibv_pd* pd = nullptr;
  uint64_t send_ops = 0;
  unsigned rights = kAllRights;
  uint16_t pkey_index = 0;
  ibv_mtu mtu = IBV_MTU_1024;
  uint32_t psn = 0x100;
  uint8_t timeout = 14;
  uint8_t retries = 7;
  uint8_t rnr_retries = 7;
  uint8_t rnr_timer = 12;
  uint8_t read_depth = 8;
  uint8_t responder_depth = 8;
};

struct QpAddress {
  ibv_gid gid;
  uint32_t qpn;
  uint32_t psn;
};

class Side : public Lines {
 public:
  explicit Side(const Lines& lines);

  ibv_context* context;
  ibv_pd* pd;
  ibv_cq* cq;
  ibv_device_attr limits{};
  uint8_t port = 1;
  uint8_t gid_index = 1;
  uint8_t hop_limit = 64;

  bool is_uroce() const;
  void require(bool available, const char* feature) const;
  // On uroce, checks that this process was given that explanation.
  void expect_explained(const std::string& rule, const std::string& words = "") const;
  // At a requester that was refused under `rule`. On the wire it learns only that it was, and the responder says why.
  void expect_refusal_explained(const std::string& rule) const;

  // Begins and ends in the middle of a page, as heap memory does.
  Buffer buffer(size_t size, unsigned access = kAllRights, ibv_pd* domain = nullptr) const;
  Buffer registered(std::span<uint8_t> bytes, unsigned access = kAllRights) const;
  ibv_cq* new_cq(int entries = 1024, ibv_comp_channel* channel = nullptr) const;
  ibv_srq* new_srq(uint32_t max_wr, ibv_pd* domain = nullptr) const;

  ibv_qp* new_qp(const QpOptions& options = {}) const;
  QpAddress address_of(const ibv_qp* qp, const QpOptions& options = {}) const;
  ibv_ah_attr path_to(const ibv_gid& gid) const;
  ibv_ah* new_ah(const ibv_gid& gid) const;
  void to_init(ibv_qp* qp, const QpOptions& options = {}) const;
  void to_rtr(ibv_qp* qp, const QpAddress& peer, const QpOptions& options = {}) const;
  void connect(ibv_qp* qp, const QpAddress& peer, const QpOptions& options = {}) const;
  // Both sides call it, and both are in RTS when it returns.
  ibv_qp* connected_qp(const QpOptions& options = {}, size_t line = 0) const;

  ibv_wc completion(ibv_cq* from = nullptr) const;
  ibv_wc expect_completion(ibv_wc_status status = IBV_WC_SUCCESS, std::optional<uint64_t> wr_id = {}) const;
  void expect_no_completion(ibv_cq* from = nullptr) const;
  // Acknowledges it.
  ibv_async_event expect_event(ibv_event_type type) const;
  void expect_no_event() const;
};

ibv_wc next_completion(ibv_cq* cq);
void to_rts(ibv_qp* qp, const QpOptions& options = {});
int move_to(ibv_qp* qp, ibv_qp_state state);
ibv_qp_attr attributes_of(ibv_qp* qp);
inline ibv_qp_state state_of(ibv_qp* qp) { return attributes_of(qp).qp_state; }

// A send work request, signalled unless told otherwise.
class Request {
 public:
  explicit Request(ibv_wr_opcode opcode, std::vector<ibv_sge> sges = {}, Remote remote = {});
  Request& id(uint64_t wr_id);
  Request& flags(unsigned send_flags);
  Request& immediate(uint32_t value);
  Request& operands(uint64_t compare_or_add, uint64_t swap = 0);
  Request& to(ibv_ah* ah, uint32_t qpn, uint32_t qkey = kQkey);
  Request& via_srq(uint32_t number);
  Request& bind(ibv_mw* window, uint32_t rkey, const ibv_mw_bind_info& info);

  ibv_send_wr& wr();
  int try_post(ibv_qp* qp);
  void post(ibv_qp* qp) { must(try_post(qp), "ibv_post_send"); }

 private:
  ibv_send_wr wr_{};
  std::vector<ibv_sge> sges_;
};

// Gives the error, and the index of the refused request.
std::pair<int, size_t> post_chain(ibv_qp* qp, std::vector<Request> requests);

int try_receive(ibv_qp* qp, std::vector<ibv_sge> sges, uint64_t wr_id = 0);
int try_receive(ibv_srq* srq, std::vector<ibv_sge> sges, uint64_t wr_id = 0);
template <class Queue>
void receive(Queue* queue, std::vector<ibv_sge> sges, uint64_t wr_id = 0) {
  must(try_receive(queue, std::move(sges), wr_id), "posting a receive");
}

// errno if the call gave null, else 0.
template <class T>
int refusal(T* created) {
  return created == nullptr ? errno : 0;
}

using SideBody = std::function<void(Side&)>;
// They meet again at the end, so that none leaves while another still needs it.
void run_sides(const std::vector<SideBody>& bodies);
inline void alone(const SideBody& body) { run_sides({body}); }

// Runs under changed uroce settings, as in {"UROCE_SET", "max_qp=4"}, and skips on any other device.
void run_configured(const std::vector<std::pair<const char*, const char*>>& settings,
                    const std::vector<SideBody>& bodies);

// Before the sides of a test that polls the end of a message. ConnectX allows that, and --chaos only if it is told to.
inline void count_on_last_word() { setenv("UROCE_SET", "last_word_placed_last=true", 1); }

// A side with a connected QP and a buffer. The requester's holds pattern(1) and the responder's pattern(2).
struct Link : Side {
  ibv_qp* qp;
  Buffer local;
  Remote remote;
  QpAddress peer;
  ibv_ah* ah;  // Of a UD link.

  Request datagram(std::vector<ibv_sge> sges) const { return Request{IBV_WR_SEND, std::move(sges)}.to(ah, peer.qpn); }
};
inline constexpr size_t kLinkBytes = 5 * kPage;
Link link_up(Side& side, const QpOptions& options, uint64_t seed, size_t bytes = kLinkBytes);

using LinkBody = std::function<void(Link&)>;
void run_link(const QpOptions& requester_options, const QpOptions& responder_options, const LinkBody& requester,
              const LinkBody& responder);
inline void run_link(const QpOptions& options, const LinkBody& requester, const LinkBody& responder) {
  run_link(options, options, requester, responder);
}
inline void passive(Link& /*link*/) {}

}  // namespace uroce::test
