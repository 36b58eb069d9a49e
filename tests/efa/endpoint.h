// One process's SRD or UD QP on an EFA. It is driven through verbs, or through its rings as libfabric drives them.
#pragma once

#include "abi/efa/ring_formats.h"
#include "base/efadv_abi.h"
#include "support/trials.h"

namespace uroce::test {

// libefa's functions by their versions, since most systems' headers lack some.
void* efa_symbol(const char* name, const char* version);
template <class Result, class... Args>
Result call_efa(const char* name, const char* version, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(must(efa_symbol(name, version), name))(args...);
}
template <class Attr, class Object>
int query_efa(const char* name, const char* version, Object* object, Attr& attr, uint32_t inlen = sizeof(Attr)) {
  return call_efa<int>(name, version, object, &attr, inlen);
}

// EFA refuses a query of the attributes that it lacks.
inline ibv_qp_state state_of_efa(ibv_qp* qp) {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init_attr{};
  MUST(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init_attr));
  return attr.qp_state;
}

enum class Path : uint8_t { kCalls, kRings };

struct EndpointOptions {
  Path path = Path::kCalls;
  ibv_qp_type type = IBV_QPT_DRIVER;
  uint16_t flags = 0;
  uint8_t rnr_retry = 7;
  uint32_t depth = 64;
  bool has_ah = true;
  bool has_channel = false;
  size_t bytes = 1 << 20;
};

struct Operation {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  std::vector<ibv_sge> sges{};
  Remote remote{};
  uint16_t id = 0;
  uint32_t immediate = 0;
  bool is_inline = false;
  std::optional<uint32_t> qpn{};  // Else the peer's.
};

struct Completion {
  uint64_t id;
  uint32_t vendor_err;
  ibv_wc_opcode opcode;
  uint32_t length;
  std::optional<uint32_t> immediate;
  uint32_t source_qpn;
  uint16_t ah;
  std::optional<Bytes> source_gid;
  bool is_unsolicited;
  ibv_wc_status status;  // Only through calls.
};

class Endpoint : public Side {
 public:
  // Both sides call it. The buffer holds pattern(seed).
  Endpoint(Side& side, const EndpointOptions& chosen, uint64_t seed);

  int try_post(const Operation& operation);
  void post(const Operation& operation) { must(try_post(operation), "posting"); }
  void post_receive(std::vector<ibv_sge> sges, uint16_t id = 0);
  std::optional<Completion> poll();
  Completion next();
  Completion expect_next(uint32_t vendor_err = 0);
  void arm();
  uint16_t ah_number() const;

  // The entry that post() would write, and the rest of what it does.
  Bytes entry_for(const Operation& operation) const;
  void write_entry(const Bytes& entry);

  EndpointOptions options;
  ibv_comp_channel* channel = nullptr;
  ibv_cq_ex* completions;
  ibv_qp* qp;
  Buffer local;
  Remote remote{};
  QpAddress peer{};
  ibv_ah* ah = nullptr;
  efadv::WqAttr send_ring{}, receive_ring{};
  efadv::CqAttr completion_ring{};

 private:
  std::optional<Completion> poll_by_call();
  std::optional<Completion> poll_ring();

  uint32_t sent_ = 0;
  uint32_t descriptors_ = 0;
  uint32_t polled_ = 0;
};

using EndpointBody = std::function<void(Endpoint&)>;
// The initiator's buffer holds pattern(1), and the target's pattern(2).
void run_endpoints(const EndpointOptions& initiator_options, const EndpointOptions& target_options,
                   const EndpointBody& initiator, const EndpointBody& target);
inline void run_endpoints(const EndpointOptions& options, const EndpointBody& initiator, const EndpointBody& target) {
  run_endpoints(options, options, initiator, target);
}
inline void idle(Endpoint& /*endpoint*/) {}

class OnEachPath : public testing::TestWithParam<Path> {};
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ON_EACH_PATH(suite)                                                      \
  class suite : public OnEachPath {};                                            \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Path::kCalls, Path::kRings), \
                           [](const auto& info) { return info.param == Path::kCalls ? "Calls" : "Rings"; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace uroce::test
