// MAP_SHARED memory is mapped by peers with no move, whatever threads the program has.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "support/side.h"

namespace uroce::test {
namespace {

constexpr size_t kFileBytes = 2 << 20;
constexpr size_t kRegionAt = 3 * kPage + 8;
constexpr size_t kRegionBytes = 2 * kPage;

bool maps_mention(const std::string& name) {
  std::stringstream maps;
  maps << std::ifstream{"/proc/self/maps"}.rdbuf();
  return maps.str().find(name) != std::string::npos;
}

std::span<uint8_t> map_file(int file, size_t size = kFileBytes, off_t offset = 0) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
  if (pages == MAP_FAILED) skip("the file cannot be mapped, as when no huge page is free");
  return {static_cast<uint8_t*>(pages), size};
}

int sized(int file, size_t size = kFileBytes) {
  if (file < 0) skip("this kind of file cannot be made here");
  MUST(ftruncate(file, static_cast<off_t>(size)));
  return file;
}

// The peer has the file mapped from its first request until the region is gone.
void expect_shared(const std::string& name, const std::function<std::span<uint8_t>()>& make) {
  run_configured({{"UROCE_MEMORY", "auto"}},
                 {[&](Side& side) {
                    Link link = link_up(side, {}, 1);
                    const auto remote = link.hear<Remote>();
                    EXPECT_FALSE(maps_mention(name));
                    Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kRegionBytes)}, remote}.post(link.qp);
                    link.expect_completion();
                    Request{IBV_WR_RDMA_READ, {link.local.sge(kRegionBytes, kRegionBytes)}, remote}.post(link.qp);
                    link.expect_completion();
                    EXPECT_EQ(link.local.copy(kRegionBytes, kRegionBytes), pattern(1, kRegionBytes));
                    EXPECT_TRUE(maps_mention(name));
                    link.meet();
                    link.meet();
                    EXPECT_TRUE(eventually([&] { return !maps_mention(name); }));
                  },
                  [&](Side& side) {
                    const Link link = link_up(side, {}, 2);
                    const std::span<uint8_t> pages = make();
                    std::jthread{[&] {
                      const Buffer region = side.registered(pages.subspan(kRegionAt, kRegionBytes));
                      link.tell(region.remote());
                      link.meet();
                      Bytes expected(kRegionAt + kRegionBytes + kPage);
                      std::ranges::copy(pattern(1, kRegionBytes), &expected[kRegionAt]);
                      EXPECT_TRUE(holds(pages.first(expected.size()), expected));
                      MUST(ibv_dereg_mr(region.mr));
                      link.meet();
                    }};
                  }});
}

TEST(Pages, OfAMemfdAreSharedWhereTheyAre) {
  expect_shared("a-memfd", [] { return map_file(sized(memfd_create("a-memfd", 0)), kFileBytes / 2, kFileBytes / 4); });
}

TEST(Pages, OfANamedFileAreSharedThoughItIsClosed) {
  const std::string name = "/uroce-test-" + std::to_string(getpid());
  expect_shared(name, [&] {
    const int file = sized(shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
    const auto pages = map_file(file);
    close(file);
    return pages;
  });
  shm_unlink(name.c_str());
}

TEST(Pages, OfNoFileAreSharedWithPrivilege) {
  const auto make = [] {
    return std::span{
        static_cast<uint8_t*>(mmap(nullptr, kFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)),
        kFileBytes};
  };
  struct stat status {};
  const std::filesystem::directory_iterator links{"/proc/self/map_files"};
  if (stat(links->path().c_str(), &status) != 0) GTEST_SKIP() << "only root may follow /proc/self/map_files";
  expect_shared("/dev/zero", make);
}

TEST(Pages, ThatAreHugeAreShared) {
  const int probe = memfd_create("probe", MFD_HUGETLB);
  void* page = mmap(nullptr, kFileBytes, PROT_READ, MAP_SHARED, probe, 0);
  close(probe);
  if (page == MAP_FAILED) GTEST_SKIP() << "no huge page is free (vm.nr_hugepages)";
  munmap(page, kFileBytes);
  expect_shared("huge-memfd", [] { return map_file(sized(memfd_create("huge-memfd", MFD_HUGETLB))); });
}

TEST(Pages, PastTheEndOfAFileFailTheRequestAndNotThePeer) {
  run_configured({{"UROCE_MEMORY", "auto"}}, {[](Side& side) {
                   const int file = sized(memfd_create("short", 0));
                   const Buffer region = side.registered(map_file(file));
                   MUST(ftruncate(file, kPage));
                   EXPECT_EQ(refusal(ibv_reg_mr(side.pd, region.bytes.data(), 2 * kPage, kAllRights)), EFAULT);
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, side.address_of(qp));
                   Request{IBV_WR_RDMA_WRITE, {region.sge(0, 8)}, region.remote() + 2 * kPage}.post(qp);
                   side.expect_completion(IBV_WC_REM_ACCESS_ERR);
                 }});
}

TEST(Pages, OfALockedFileKeepTheProgramsLock) {
  run_configured({{"UROCE_MEMORY", "auto"}}, {[](Side& side) {
                   const int file = sized(memfd_create("locked", 0));
                   MUST(lockf(file, F_LOCK, 0));
                   const Buffer region = side.registered(map_file(file));
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, side.address_of(qp));
                   Request{IBV_WR_RDMA_WRITE, {region.sge(0, 8)}, region.remote() + kPage}.post(qp);
                   side.expect_completion();
                   MUST(ibv_dereg_mr(region.mr));
                   struct flock held {
                     .l_type = F_WRLCK, .l_whence = SEEK_SET
                   };
                   MUST(fcntl(file, F_OFD_GETLK, &held));
                   EXPECT_EQ(held.l_pid, getpid());
                 }});
}

}  // namespace
}  // namespace uroce::test
