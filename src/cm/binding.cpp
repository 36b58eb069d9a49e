// An id's addresses: options, binding, listening, and resolving the way to a peer.
#include <linux/capability.h>

#include <fstream>

#include "cm/id.h"
#include "cm/manager.h"
#include "engine/loopback.h"
#include "link/interface.h"
#include "verbs/process.h"

namespace uroce::cm {
namespace {

using Use = CmPorts::Use;

constexpr int kLargestBacklog = 1024;
constexpr uint8_t kPacketLifetime = 16;

bool ipv6_binds_only_itself() { return std::ifstream{"/proc/sys/net/ipv6/bindv6only"}.get() == '1'; }

template <class T>
T option_value(std::span<const std::byte> bytes) {
  if (bytes.size() != sizeof(T) || bytes.data() == nullptr)
    refuse(rule::kBadArgument, "optlen is {}, and this option takes {} bytes", bytes.size(), sizeof(T));
  T value{};
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

}  // namespace

void Id::set_option(int level, int name, std::span<const std::byte> value) {
  if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH)
    refuse(rule::kUnsupported, "there is no subnet administrator to get a path record from");
  switch (level == RDMA_OPTION_ID ? name : -1) {
    case RDMA_OPTION_ID_TOS: type_of_service_ = option_value<uint8_t>(value); return;
    case RDMA_OPTION_ID_REUSEADDR: {
      const bool reuse = option_value<int>(value) != 0;
      if (!reuse || state_ == State::kListening) require(State::kIdle, "the option comes before the bind");
      reuse_address_ = reuse;
      return;
    }
    case RDMA_OPTION_ID_AFONLY:
      if (state_ != State::kIdle) require(State::kBound, "the option comes before listening or resolving");
      only_its_family_ = option_value<int>(value) != 0;
      return;
    case RDMA_OPTION_ID_ACK_TIMEOUT:
      if (qp_type != IBV_QPT_RC && qp_type != IBV_QPT_XRC_SEND)
        refuse(rule::kBadArgument, "only an id that sends reliably has an ACK timeout");
      ack_timeout_ = option_value<uint8_t>(value);
      return;
    default: refuse(rule::kCmOption, "level {} has no option {}", level, name);
  }
}

CmBinding Id::binding_of(const IpAddress& address) const {
  return {static_cast<uint16_t>(ps), address.port(), address.ip(),
          address.family() == AF_INET6 && only_its_family_ != true};
}

void Id::bind(const IpAddress& address) {
  require(State::kIdle, "an id is bound once");
  const auto place = address.is_wildcard() ? std::nullopt : place_of(address.ip(), manager_.framing());
  if (!address.is_wildcard() && !place) refuse_as_foreign(address);
  if (address.port() != 0 && address.port() < IPPORT_RESERVED && !has_capability(CAP_NET_BIND_SERVICE))
    refuse(rule::kCmPortReserved, "port {} needs CAP_NET_BIND_SERVICE", address.port());
  if (address.family() == AF_INET6 && !only_its_family_) only_its_family_ = ipv6_binds_only_itself();

  const Use use = reuse_address_ ? Use::kReusable : Use::kExclusive;
  IpAddress bound = address;
  if (address.port() == 0) {
    const auto port = claim_.take_any(binding_of(address), use);
    if (!port)
      refuse(rule::kCmAddress,
             "every port from 32768 to 60999 is taken\n  fix: destroy the ids of finished connections");
    bound.set_port(*port);
  } else if (!claim_.take(binding_of(address), use)) {
    refuse(rule::kCmPortTaken,
           "another id is bound to {}, or to an address that overlaps it\n  fix: choose another port, destroy the id "
           "that has it, or give each job --isolate",
           address.text());
  }
  // As on Linux. libfabric would otherwise tell other hosts to connect to 127.0.0.1.
  const bool deviceless =
      !place || (is_loopback(address.ip()) && !manager_.settings().netdev.empty() && place->entry.gid != address.ip());
  try {
    if (!deviceless) settle_at(*place);
  } catch (...) {
    claim_.release();
    throw;
  }
  source_ = bound;
  state_ = State::kBound;
  publish_addresses();
}

void Id::listen(int backlog) {
  if (state_ == State::kIdle) bind({proto::Gid::from_ipv4(std::array<uint8_t, 4>{}), 0});
  require(State::kBound, "only a bound id can listen");
  follow_addresses();
  if (!claim_.take(binding_of(source_), Use::kListening))
    refuse(rule::kCmPortTaken, "another id is bound to {}, and a listener cannot share it", source_.text());
  backlog_left_ = backlog > 0 && backlog < kLargestBacklog ? backlog : kLargestBacklog;
  state_ = State::kListening;
  manager_.start_listening(*this);
}

void Id::follow_addresses() {
  if (manager_.settings().netdev.empty()) return;
  std::vector<proto::Gid> addresses = link::read_interface(manager_.settings().netdev).addresses;
  std::erase_if(addresses, [&](const proto::Gid& address) { return !binding_of(source_).covers(address); });
  manager_.qp1().listen_at(addresses);
}

bool Id::listens_for(const proto::CmMessage& request, const proto::Gid& destination) const {
  return request.service == (static_cast<uint64_t>(ps) << 16 | source_.port()) &&
         binding_of(source_).covers(destination);
}

void Id::resolve_address(const sockaddr* source, const IpAddress& destination) {
  if (state_ != State::kIdle) require(State::kBound, "an address is resolved once");
  IpAddress from = source_;
  if (state_ == State::kIdle && source != nullptr && source->sa_family != AF_UNSPEC) from = IpAddress{source};
  if (from.is_set() && from.family() != destination.family())
    refuse(rule::kBadArgument, "the source {} and the destination {} differ in family", from.text(),
           destination.text());
  const bool chosen = from.is_set() && !from.is_wildcard();
  if (state_ == State::kIdle && chosen && !place_of(from.ip())) refuse_as_foreign(from);
  if (state_ == State::kIdle && from.port() != 0) bind(from);

  // The wildcard as a destination means this host.
  IpAddress to = destination;
  if (to.is_wildcard())
    to.set_ip(chosen ? from.ip() : engine::loopback_gid(engine::kNetdevPort, to.ip().is_ipv4() ? 1 : 2));
  Way way{};
  try {
    way = find_way(chosen ? std::optional{from.ip()} : std::nullopt, to.ip(), manager_.settings());
    if (!way.place.device->is_up(way.place.port))
      refuse(rule::kPortDown, "port {} of {} is down", way.place.port, std::string_view{way.place.device->name});
  } catch (const Refusal& refusal) {
    explain(Status{&refusal.rule()}, "RDMA_CM_EVENT_ADDR_ERROR for {}", to.text());
    return raise(RDMA_CM_EVENT_ADDR_ERROR, -verbs::error_of(refusal.rule()));
  }
  settle_at(way.place);
  if (state_ == State::kIdle) {
    const auto port = claim_.take_outgoing({static_cast<uint16_t>(ps), 0, way.source_ip, false});
    if (!port)
      refuse(rule::kCmAddress,
             "every port from 32768 to 60999 is taken\n  fix: destroy the ids of finished connections");
    source_ = to;
    source_.set_port(*port);
  }
  source_.set_ip(way.source_ip);
  destination_ = to;
  route.addr.addr.ibaddr.dgid = std::bit_cast<ibv_gid>(way.destination_gid);
  state_ = State::kAddressResolved;
  publish_addresses();
  raise(RDMA_CM_EVENT_ADDR_RESOLVED);
}

void Id::resolve_route() {
  require(State::kAddressResolved, "the route follows the address");
  describe_path(place().device->active_mtu(port_num), kPacketLifetime + 1);
  path_.traffic_class = type_of_service_.value_or(0);
  state_ = State::kRouteResolved;
  raise(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void Id::describe_path(ibv_mtu mtu, uint8_t ack_timeout) {
  constexpr uint8_t kExactly = 2;
  const rdma_ib_addr& ends = route.addr.addr.ibaddr;
  const uint32_t ports = uint32_t{source_.port()} * destination_.port();  // The same from both ends.
  path_ = {.dgid = ends.dgid,
           .sgid = ends.sgid,
           .flow_label = htobe32((ports ^ ports >> 16 ^ ports >> 8) & 0xf'ffff),
           .hop_limit = link::kDefaultHopLimit,
           .reversible = 1,
           .numb_path = 1,
           .pkey = ends.pkey,
           .mtu_selector = kExactly,
           .mtu = static_cast<uint8_t>(mtu),
           .rate_selector = kExactly,
           .rate = IBV_RATE_100_GBPS,
           .packet_life_time_selector = kExactly,
           .packet_life_time = static_cast<uint8_t>(std::max<int>(ack_timeout_.value_or(ack_timeout), 1) - 1)};
  const verbs::Device& device = *place().device;
  if (device.is_infiniband()) {
    path_.slid = htobe16(device.lid(port_num));
    path_.dlid = htobe16(engine::lid_of(device.port_with(std::bit_cast<proto::Gid>(ends.dgid))));
  }
  route.path_rec = &path_;
  route.num_paths = 1;
}

ibv_ah_attr Id::address_vector() const {
  return {.grh = {path_.dgid, be32toh(path_.flow_label), place().gid_index, path_.hop_limit, path_.traffic_class},
          .dlid = place().device->is_iwarp() ? verbs::kLidFromCm : be16toh(path_.dlid),
          .sl = path_.sl,
          .is_global = 1,
          .port_num = port_num};
}

}  // namespace uroce::cm
