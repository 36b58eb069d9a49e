// An rdma_cm_id: its addresses, its progress from binding to connecting, and its events. Needs the control lock.
#pragma once

#include <list>

#include "cm/addresses.h"
#include "cm/channel.h"
#include "cm/open_device.h"
#include "cm/protocol.h"
#include "cm/qp1/cm_ports.h"

namespace uroce::verbs {
class Qp;
}

namespace uroce::cm {

class Manager;

class Id final : public rdma_cm_id, Party, Immovable {
 public:
  // A null channel makes it synchronous.
  Id(Manager& manager, Channel* events, void* user_context, rdma_port_space space, ibv_qp_type type);
  ~Id();
  // Takes it off the network and out of its channel. Only destroying it is left.
  void close();

  bool is_synchronous() const { return synchronous_; }
  bool is_datagram() const { return qp_type == IBV_QPT_UD; }
  bool is_on(const verbs::Device& device) const { return place_ && place_->device == &device; }
  bool uses(const Channel& events) const { return events_.get() == &events; }
  // May let go of the control lock.
  void await_acknowledgements();
  void migrate(Channel* events);
  void raise(int type, int status = 0) { post(std::make_unique<Event>(this, type, status)); }
  void post(std::unique_ptr<Event> news);
  // The program is about to be given this event.
  void on_taken(Event& news);
  DefaultDomains& domains() const;

  // binding.cpp
  void set_option(int level, int name, std::span<const std::byte> value);
  void bind(const IpAddress& address);
  void listen(int backlog);
  void resolve_address(const sockaddr* source, const IpAddress& destination);
  void resolve_route();
  bool listens_for(const proto::CmMessage& request, const proto::Gid& destination) const;
  // Of a listener, when its interface has gained an address.
  void follow_addresses();

  // connecting.cpp
  void connect(const rdma_conn_param* param);
  Protocol::Host::Admission admit(Exchange& exchange, const proto::IpHeader& header);
  // Settles the read depths. The QP is made ready between this and accept().
  rdma_conn_param negotiate(const rdma_conn_param* param) const;
  void accept(const rdma_conn_param& param);
  void establish();
  void reject(std::span<const std::byte> private_data, proto::CmReason reason);
  // False if the connection was established already.
  bool notify(ibv_event_type type);
  void disconnect();

  // qp_attributes.cpp
  // Fills in what takes a QP to attr.qp_state, and returns the mask.
  int qp_attributes(ibv_qp_attr& attr) const;

  // iwarp.cpp
  bool is_iwarp() const;
  // An iWARP connection takes its QP to RTS, whoever made that QP.
  void take_qp(uint32_t number);
  // The one that librdmacm is to make ready. Null if there is none, or it has left the connection.
  ibv_qp* qp_to_ready() const;
  // What rdma_init_qp_attr gives there, which connects nothing.
  int iwarp_attributes(ibv_qp_attr& attr) const;

  // multicast.cpp
  struct Membership {
    IpAddress address;
    bool send_only;
    ibv_gid gid;
  };
  void join(const IpAddress& group, bool send_only, void* user_context);
  Membership leave(const IpAddress& group);
  bool only_sends_to(const ibv_gid& group) const;

  // Kept for the library's half.
  std::optional<ibv_qp_init_attr> qp_for_requests;
  ibv_ece local_ece{};
  ibv_ece remote_ece{};
  bool connect_failed = false;
  // The id of a request is ours until the program takes its event.
  bool is_with_program = false;
  const void* created_at = nullptr;
  void hand_over() {
    if (!std::exchange(is_with_program, true)) created_at = diag::CallSite::keep(nullptr);
  }
  rdma_addrinfo* found_addresses = nullptr;

 private:
  enum class State : uint8_t {
    kIdle,
    kBound,
    kListening,
    kAddressResolved,
    kRouteResolved,
    kConnecting,
    kDisconnected,
    kClosed
  };

  void require(State state, const char* what) const;
  CmBinding binding_of(const IpAddress& address) const;
  void settle_at(const Place& place);
  const Place& place() const;
  Exchange& exchange() const;
  void publish_addresses();
  void describe_path(ibv_mtu mtu, uint8_t ack_timeout);
  ibv_ah_attr address_vector() const;
  proto::CmMessage offer(proto::CmKind kind, const rdma_conn_param& param) const;
  bool fails_by_fault(const proto::CmMessage& request);
  void check_depths(const rdma_conn_param* param) const;
  void notice(Notice notice, const proto::CmMessage& cause) override;
  void report_rejection(const proto::CmMessage& cause);
  std::unique_ptr<Event> event_about(rdma_cm_event_type type, const proto::CmMessage& message, int status = 0);

  // iwarp.cpp
  verbs::Qp* find_qp(uint32_t number) const;
  verbs::Qp& idle_qp(uint32_t number) const;
  void release_qp(bool is_orderly);
  void on_qp_left(bool is_orderly);
  void disconnect_on_iwarp();
  void report_established(const proto::CmMessage& theirs);
  // False if it is as on InfiniBand.
  bool notice_on_iwarp(Notice notice, const proto::CmMessage& cause);

  Manager& manager_;
  std::shared_ptr<Channel> events_;
  bool synchronous_ = false;
  std::atomic<int32_t> unacknowledged_ = 0;
  State state_ = State::kIdle;

  IpAddress source_;
  IpAddress destination_;
  CmPorts::Claim claim_;
  std::optional<Place> place_;
  std::shared_ptr<DefaultDomains> domains_;
  ibv_sa_path_rec path_{};
  Exchange* exchange_ = nullptr;
  Psn first_psn_{static_cast<uint32_t>(random_bits())};  // That our QP expects.
  int backlog_left_ = 0;
  std::list<Membership> memberships_;
  std::optional<uint32_t> iwarp_qpn_;  // While that QP is in the connection.
  bool was_established_ = false;

  bool reuse_address_ = false;
  std::optional<bool> only_its_family_;
  std::optional<uint8_t> type_of_service_;
  std::optional<uint8_t> ack_timeout_;
};

}  // namespace uroce::cm
