#include "engine/heap.h"

#include <gtest/gtest.h>

#include <random>

namespace uroce::engine {
namespace {

TEST(Heap, BlocksAreZeroedAndApartAndMergeAgain) {
  const Mapping memory = Mapping::shared(make_sparse_file("test", kSegmentBytes).get(), kSegmentBytes);
  Heap heap{*reinterpret_cast<SharedMemory*>(memory.data())};
  std::mt19937 random{1};
  std::vector<Heap::Block> blocks(50);
  for (int step = 0; step < 2000; ++step) {
    const size_t size = 1 + random() % 20'000;
    Heap::Block& block = blocks[random() % blocks.size()] = heap.allocate(size);
    ASSERT_EQ(std::count(block.get(), block.get() + size, std::byte{}), size);
    std::fill_n(block.get(), size, std::byte{1});
  }
  EXPECT_THROW(heap.allocate(kSegmentBytes - sizeof(SharedMemory)), std::system_error);
  blocks.clear();
  EXPECT_NO_THROW(heap.allocate(kSegmentBytes - sizeof(SharedMemory)));
}

}  // namespace
}  // namespace uroce::engine
