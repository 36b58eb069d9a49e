#include "shm/shared_memory.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace uroce::shm {
namespace {

uint64_t size_of(const Fd& file) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 ? status.st_size : 0;
}

}  // namespace

Fd SharedMemory::create_file() {
  Fd file = make_sparse_file(kSharedMemoryName, kFirstChunkBytes);
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL), "sealing the shared memory");
  return file;
}

SharedMemory::SharedMemory(Fd file) : file_(std::move(file)) {
  const int seals = fcntl(file_.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || size_of(file_) < kFirstChunkBytes)
    throw std::system_error(EPROTO, std::generic_category(), "its file is not uroce's shared memory");
  map_or_throw(0);
}

std::byte* SharedMemory::map_or_throw(size_t chunk) {
  Mapping mapping = Mapping::shared(file_.get(), (end_of(chunk) - begin_of(chunk)) * kCacheLine,
                                    static_cast<off_t>(begin_of(chunk) * kCacheLine));
  mapping.keep_from_dumps_and_children();
  std::byte* known = nullptr;
  if (chunks_[chunk].compare_exchange_strong(known, mapping.data())) mappings_[chunk] = std::move(mapping);
  reaches_[chunk].origin = address_of(chunks_[chunk].load()) - begin_of(chunk) * kCacheLine;
  reaches_[chunk].end = end_of(chunk);
  return chunks_[chunk];
}

std::byte* SharedMemory::map(size_t chunk) noexcept {
  try {
    return size_of(file_) < end_of(chunk) * kCacheLine ? nullptr : map_or_throw(chunk);
  } catch (const std::system_error& error) {
    mapping_error_ = error.code().value();
    return nullptr;
  }
}

void SharedMemory::grow_to_hold(size_t chunk) {
  if (const uint64_t size = end_of(chunk) * kCacheLine; size_of(file_) < size) set_file_size(file_, size);
  if (reaches_[chunk].end == 0) map_or_throw(chunk);
}

}  // namespace uroce::shm
