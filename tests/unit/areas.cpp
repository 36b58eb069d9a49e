#include "mem/areas.h"

#include <gtest/gtest.h>

namespace uroce::mem {
namespace {

// Older kernels have only the text, so it must say what the query says.
TEST(Areas, BothMethodsDescribeTheSameMap) {
  const size_t page = page_size();
  const Fd file = make_sparse_file(std::string(200, 'n').c_str(), 4 * page);
  const Mapping plain = Mapping::anonymous(3 * page);
  const Mapping shared = Mapping::shared(file.get(), 2 * page, static_cast<off_t>(page), PROT_READ);
  mprotect(plain.data() + page, page, PROT_NONE);
  for (const auto method : {AreaReader::Method::kQuery, AreaReader::Method::kText}) {
    const auto at = [&](const void* address) {
      return AreaReader{method}.at_or_after(address_of(address)).value_or(Area{});
    };
    const uint64_t guard = address_of(plain.data()) + page;
    EXPECT_EQ(at(plain.data() + page), (Area{{guard, guard + page}, PROT_NONE, false, false, {}, 0}));
    const Area mapped = at(shared.data());
    EXPECT_EQ(std::tuple(mapped.protection, mapped.shared, mapped.file_offset), std::tuple(PROT_READ, true, page));
    EXPECT_NE(mapped.file.inode, 0U);
    EXPECT_EQ(mapped, AreaReader{}.at_or_after(address_of(shared.data())));
    EXPECT_TRUE(at(__builtin_frame_address(0)).special);
    EXPECT_FALSE(at(static_cast<char*>(sbrk(0)) - 1).special);
  }
}

}  // namespace
}  // namespace uroce::mem
