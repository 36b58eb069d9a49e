#include "mem/kernel_copy.h"

namespace uroce::mem {
namespace {

// The file copies twice, but has less to set up.
constexpr size_t kLongestByFile = 8 << 10;
constexpr size_t kMostPerCall = size_t{1} << 30;

Copied owners_side(Direction direction) {
  return direction == Direction::kToOwner ? Copied::kDestinationGone : Copied::kSourceGone;
}

size_t body_of(size_t size) { return size > kTailBytes ? size - kTailBytes : size; }

}  // namespace

Mapping make_canary() {
  constexpr uint64_t kLowest = uint64_t{1} << 44;
  return Mapping::anonymous(page_size(), pointer_to(round_down(kLowest + random_bits() % kLowest, page_size())));
}

long KernelCopy::call(Direction direction, const iovec* local, size_t local_count, const iovec* remote,
                      size_t remote_count) {
  // The flags are a long. As an int on the stack, their upper half would be whatever lay there.
  const long done = syscall(direction == Direction::kToOwner ? SYS_process_vm_writev : SYS_process_vm_readv,
                            thread_.load(std::memory_order_relaxed), local, local_count, remote, remote_count, 0UL);
  if (done < 0 && errno != EFAULT && errno != ENOMEM && errno != EINVAL) thread_ = 0;  // Yama or seccomp.
  return done;
}

// The kernel copies one vector after another, so the tail as a vector of its own arrives last.
long KernelCopy::by_call(Direction direction, uint64_t address, Piece piece) {
  std::byte scratch{};
  const size_t body = body_of(piece.size);
  const std::array local{iovec{&scratch, 1}, iovec{piece.data, piece.size}};
  const std::array remote{iovec{pointer_to(canary_), 1}, iovec{pointer_to(address), body},
                          iovec{pointer_to(address + body), piece.size - body}};
  return call(direction, local.data(), local.size(), remote.data(), body < piece.size ? 3 : 2) - 1;
}

long KernelCopy::by_file(Direction direction, uint64_t address, Piece piece) const {
  const bool writing = direction == Direction::kToOwner;
  const size_t body = body_of(piece.size);
  if (body == piece.size)
    return syscall(writing ? SYS_pwrite64 : SYS_pread64, memory_file_.get(), piece.data, body, address);
  const std::array local{iovec{piece.data, body}, iovec{piece.data + body, kTailBytes}};
  return syscall(writing ? SYS_pwritev : SYS_preadv, memory_file_.get(), local.data(), local.size(), address, 0);
}

// For local memory that the program has protected.
Copied KernelCopy::by_bounce(Direction direction, uint64_t address, Piece piece) const {
  std::array<std::byte, 4096> bounce;
  const bool writing = direction == Direction::kToOwner;
  while (piece.size > 0) {
    const size_t part = std::min(body_of(piece.size), bounce.size());
    if (writing && force_copy(bounce.data(), piece.data, part) != Copied::kAll) return Copied::kSourceGone;
    if (by_file(direction, address, {bounce.data(), part}) != static_cast<long>(part)) return owners_side(direction);
    if (!writing && force_copy(piece.data, bounce.data(), part) != Copied::kAll) return Copied::kDestinationGone;
    address += part;
    piece = {piece.data + part, piece.size - part};
  }
  return Copied::kAll;
}

Copied KernelCopy::copy(Direction direction, uint64_t address, Piece piece, Paging paging) noexcept {
  while (piece.size > 0) {
    const Piece part{piece.data, std::min(piece.size, kMostPerCall)};
    const bool prefers_call = part.size > kLongestByFile || paging == Paging::kOnDemand || !memory_file_;
    long done = prefers_call && can_be_called_off() ? by_call(direction, address, part) : 0;
    // Only the file reaches pages that their owner has protected.
    if (done <= 0 && (paging == Paging::kPinned || !can_be_called_off())) {
      done = by_file(direction, address, part);
      if (done < 0 && errno == EFAULT) return by_bounce(direction, address, piece);
    }
    if (done <= 0) return owners_side(direction);
    address += done;
    piece = {piece.data + done, piece.size - done};
  }
  return Copied::kAll;
}

bool KernelCopy::copy_unless_called_off(Direction direction, uint64_t destination, size_t size,
                                        const std::array<iovec, 2>& source) noexcept {
  std::byte scratch{};
  const bool writing = direction == Direction::kToOwner;
  const std::array to{iovec{writing ? pointer_to(canary_) : &scratch, 1}, iovec{pointer_to(destination), size}};
  return can_be_called_off() && call(direction, (writing ? source : to).data(), 2, (writing ? to : source).data(), 2) ==
                                    static_cast<long>(size) + 1;
}

}  // namespace uroce::mem
