#include "mem/shareable_buffer.h"

#include <algorithm>
#include <array>

namespace uroce::mem {
namespace {

constinit std::array<ShareableBuffer*, 32> buffers_in_files{};

}  // namespace

ShareableBuffer::ShareableBuffer(size_t size) {
  ShareableBuffer** place = std::ranges::find(buffers_in_files, nullptr);
  try {
    if (place != buffers_in_files.end()) file_ = make_sparse_file("uroce-buffer", round_up(size, page_size()));
  } catch (const std::system_error&) {
    // Private memory is only slower.
  }
  mapping_ = file_ ? Mapping::shared(file_.get(), size) : Mapping::anonymous(size);
  if (file_) *place = this;
}

ShareableBuffer::~ShareableBuffer() { std::ranges::replace(buffers_in_files, this, nullptr); }

void ShareableBuffer::make_all_private() noexcept {
  for (ShareableBuffer* buffer : std::exchange(buffers_in_files, {})) {
    if (buffer == nullptr) continue;
    const Fd file = std::move(buffer->file_);
    static_cast<void>(
        mmap(buffer->data(), buffer->size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file.get(), 0));
  }
}

}  // namespace uroce::mem
