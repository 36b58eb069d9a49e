#include "shm/heap.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>

namespace uroce::shm {
namespace {

off_t size_of(const SharedMemory& memory) {
  struct stat status {};
  fstat(memory.file().get(), &status);
  return status.st_size;
}

TEST(Heap, BlocksAreZeroedAndApartAndMergeAgain) {
  SharedMemory memory{SharedMemory::create_file()};
  Heap heap{memory, kCacheLine};
  std::mt19937 random{1};
  std::vector<Heap::Block> blocks(20);
  for (int step = 0; step < 2000; ++step) {
    const size_t size = 1 + random() % 20'000;
    Heap::Block& block = blocks[random() % blocks.size()] = heap.allocate(size);
    ASSERT_EQ(std::count(block.as(), block.as() + size, std::byte{}), size);
    ASSERT_EQ(memory.at<std::byte>(block.offset(), size), block.as());
    std::fill_n(block.as(), size, std::byte{1});
  }
  blocks.clear();
  const Heap::Block whole = heap.allocate(SharedMemory::kFirstChunkBytes - kCacheLine);
  EXPECT_EQ(size_of(memory), SharedMemory::kFirstChunkBytes);
}

TEST(Heap, GrowsOnDemandAndAPeerFollows) {
  SharedMemory memory{SharedMemory::create_file()};
  SharedMemory peers{Fd{dup(memory.file().get())}};
  Heap heap{memory, kCacheLine};
  const Heap::Block block = heap.allocate(5 << 20);
  block.as<char>()[(5 << 20) - 1] = 7;
  const char* seen = peers.at<char>(block.offset(), 5 << 20);
  ASSERT_NE(seen, nullptr);
  EXPECT_EQ(seen[(5 << 20) - 1], 7);
}

TEST(Heap, AnOffsetThatLeadsOutsideIsRefused) {
  SharedMemory memory{SharedMemory::create_file()};
  const auto last = static_cast<Offset>(SharedMemory::end_of(0) - 1);
  EXPECT_NE(memory.at<char>(last, kCacheLine), nullptr);
  EXPECT_EQ(memory.at<char>(last, kCacheLine + 1), nullptr);
  for (const Offset offset : {Offset::kNone, last + 1, static_cast<Offset>(UINT32_MAX)})
    EXPECT_EQ(memory.at<char>(offset), nullptr);
}

}  // namespace
}  // namespace uroce::shm
