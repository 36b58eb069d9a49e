// Names and services to addresses.
#include <netdb.h>

#include "abi/rdmacm/boundary.h"

using namespace uroce;
using namespace uroce::rdmacm;

namespace {

constexpr int kAskSubnetAdministrator = 0x10;  // RAI_SA, which older headers lack.

// Programs add to these lists and free parts of them, so every part comes from malloc.
bool copy_address(const sockaddr* address, socklen_t size, sockaddr*& copy, socklen_t& copy_size) {
  if (size == 0 || copy != nullptr) return true;
  copy = static_cast<sockaddr*>(std::malloc(size));
  if (copy != nullptr) std::memcpy(copy, address, copy_size = size);
  return copy != nullptr;
}

int socket_type_for(const rdma_addrinfo& hints) {
  if (hints.ai_qp_type != 0) return hints.ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM;
  return hints.ai_port_space == RDMA_PS_UDP || hints.ai_port_space == RDMA_PS_IPOIB ? SOCK_DGRAM : SOCK_STREAM;
}

// Returns what getaddrinfo does.
int look_up(const char* node, const char* service, const rdma_addrinfo& hints, rdma_addrinfo& result) {
  const bool passive = (hints.ai_flags & RAI_PASSIVE) != 0;
  const addrinfo wanted{(passive ? AI_PASSIVE : 0) | ((hints.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0),
                        hints.ai_family, socket_type_for(hints)};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(node, service, &wanted, &found); error != 0) return error;
  const bool stream = wanted.ai_socktype == SOCK_STREAM;
  result = {hints.ai_flags & RAI_PASSIVE, found->ai_family, hints.ai_qp_type, hints.ai_port_space};
  if (result.ai_qp_type == 0) result.ai_qp_type = stream ? IBV_QPT_RC : IBV_QPT_UD;
  if (result.ai_port_space == 0) result.ai_port_space = stream ? RDMA_PS_TCP : RDMA_PS_UDP;
  const bool copied = copy_address(found->ai_addr, found->ai_addrlen, passive ? result.ai_src_addr : result.ai_dst_addr,
                                   passive ? result.ai_src_len : result.ai_dst_len);
  freeaddrinfo(found);
  return copied ? 0 : EAI_MEMORY;
}

int get_addresses(const char* call, const char* node, const char* service, const rdma_addrinfo* given,
                  rdma_addrinfo** list) {
  const rdma_addrinfo hints = given != nullptr ? *given : rdma_addrinfo{};
  const auto check = [&] {
    verbs::devices();
    if (node == nullptr && service == nullptr && given == nullptr) refuse(rule::kBadArgument, "every argument is NULL");
    if ((hints.ai_flags & kAskSubnetAdministrator) != 0) refuse(rule::kUnsupported, "there is no subnet administrator");
  };
  if (abi::zero_or_minus_one(call, check) != 0) return -1;

  auto* result = static_cast<rdma_addrinfo*>(std::calloc(1, sizeof(rdma_addrinfo)));
  int error = result == nullptr ? EAI_MEMORY : 0;
  if (error == 0 && (node != nullptr || service != nullptr)) {
    error = look_up(node, service, hints, *result);
  } else if (error == 0) {
    *result = {hints.ai_flags, hints.ai_family, hints.ai_qp_type, hints.ai_port_space};
    if (!copy_address(hints.ai_dst_addr, hints.ai_dst_len, result->ai_dst_addr, result->ai_dst_len)) error = EAI_MEMORY;
  }
  if (error == 0 && !copy_address(hints.ai_src_addr, hints.ai_src_len, result->ai_src_addr, result->ai_src_len))
    error = EAI_MEMORY;
  if (error == 0) {
    *list = result;
    return 0;
  }
  uroce_rdma_freeaddrinfo(result);
  abi::failed(call, reject(rule::kCmName, "'{}', service '{}': {}", node != nullptr ? node : "",
                           service != nullptr ? service : "", gai_strerror(error)));
  return error;
}

}  // namespace

int uroce_rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints, rdma_addrinfo** res) {
  return get_addresses("rdma_getaddrinfo", node, service, hints, res);
}

void uroce_rdma_freeaddrinfo(rdma_addrinfo* res) {
  while (res != nullptr) {
    for (void* part : std::initializer_list<void*>{res->ai_src_addr, res->ai_dst_addr, res->ai_src_canonname,
                                                   res->ai_dst_canonname, res->ai_route, res->ai_connect})
      std::free(part);
    std::free(std::exchange(res, res->ai_next));
  }
}

int uroce_rdma_resolve_addrinfo(rdma_cm_id* id, const char* node, const char* service, const rdma_addrinfo* hints) {
  rdma_addrinfo* found = nullptr;
  if (get_addresses("rdma_resolve_addrinfo", node, service, hints, &found) != 0) return -1;
  const int result = on_id("rdma_resolve_addrinfo", id, [&](cm::Id& subject) {
    if (subject.found_addresses != nullptr) refuse(rule::kObjectInUse, "the last result has not been queried");
    subject.raise(cm::kAddrinfoResolved);
    subject.found_addresses = std::exchange(found, nullptr);
  });
  uroce_rdma_freeaddrinfo(found);
  return complete(id, result);
}

int uroce_rdma_query_addrinfo(rdma_cm_id* id, rdma_addrinfo** info) {
  return on_id("rdma_query_addrinfo", id, [&](cm::Id& subject) {
    if (info == nullptr) refuse(rule::kBadArgument, "the place for the result is NULL");
    if (subject.found_addresses == nullptr) refuse(rule::kCmName, "rdma_resolve_addrinfo has found nothing yet");
    *info = std::exchange(subject.found_addresses, nullptr);
  });
}
