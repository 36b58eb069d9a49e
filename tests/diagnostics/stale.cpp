// Keys that are used after their memory has gone. These run in the environment of `uroce env --strict`.
#include <malloc.h>

#include "diagnostics/races.h"
#include "support/habits.h"

namespace uroce::test {
namespace {

constexpr size_t kStaleBytes = 64 << 10;

struct Loss {
  const char* name;
  std::function<uint8_t*()> get;
  std::function<void(uint8_t*)> give_up;
  const char* words;
  bool is_by_allocator = false;
};
void PrintTo(const Loss& loss, std::ostream* out) { *out << loss.name; }

uint8_t* mapped() { return map_apart(kStaleBytes).data(); }
// Past any threshold, so that glibc maps it.
uint8_t* allocated() { return static_cast<uint8_t*>(malloc(40 << 20)); }
void map_over(uint8_t* bytes) {
  EXPECT_EQ(mmap(bytes, kStaleBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), bytes);
}
void move_away(uint8_t* bytes) {
  EXPECT_NE(mremap(bytes, kStaleBytes, kStaleBytes, MREMAP_MAYMOVE | MREMAP_FIXED, mapped()), MAP_FAILED);
}

class Stale : public testing::TestWithParam<Loss> {
 protected:
  void SetUp() override {
    if (GetParam().is_by_allocator && is_sanitized()) GTEST_SKIP() << "a sanitizer's allocator keeps what is freed";
  }
  static Buffer registered_and_filled(const Side& side) {
    add_idle_thread();
    const Buffer buffer = side.registered({GetParam().get(), kStaleBytes});
    buffer.put(0, pattern(7, kStaleBytes));
    return buffer;
  }
  static void expect_told() { expect_said("stale-registration", {GetParam().words, "registered at", "was called at"}); }
};
INSTANTIATE_TEST_SUITE_P(
    , Stale,
    testing::Values(Loss{"Unmapped", mapped, [](uint8_t* bytes) { munmap(bytes, kStaleBytes); }, "unmapped by munmap"},
                    Loss{"MappedOver", mapped, map_over, "replaced by mmap"},
                    Loss{"Moved", mapped, move_away, "unmapped by mremap"},
                    Loss{"Discarded", mapped, [](uint8_t* bytes) { madvise(bytes, kStaleBytes, MADV_DONTNEED); },
                         "discarded by madvise"},
                    Loss{"Freed", allocated, free, "by free", true},
                    Loss{"FreedByAnotherThread", allocated, [](uint8_t* bytes) { std::jthread{[=] { free(bytes); }}; },
                         "by free", true}),
    testing::PrintToStringParamName());

TEST_P(Stale, AnLkeySendsTheOldBytes) {
  run_pair(
      {},
      [](Pair& pair) {
        const Buffer buffer = registered_and_filled(pair);
        GetParam().give_up(buffer.bytes.data());
        expect_nothing_said();
        Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, kStaleBytes)}, pair.remote}.id(4).post(pair.qp);
        pair.complete();
        expect_told();
        expect_said("stale-registration", {"RDMA_WRITE 4", "posted at"});
        pair.meet();
      },
      [](Pair& pair) {
        pair.meet();
        EXPECT_TRUE(holds(pair.local.bytes.first(kStaleBytes), pattern(7, kStaleBytes)));
      });
}

TEST_P(Stale, AnRkeyThatWasInUseGivesTheOldBytes) {
  run_pair(
      {},
      [](Pair& pair) {
        pair.remote = pair.hear<Remote>();
        for (int round = 0; round < 2; ++round) {
          pair.read(0, kStaleBytes, 0).post(pair.qp);
          pair.complete();
          EXPECT_TRUE(holds(pair.local.bytes.first(kStaleBytes), pattern(7, kStaleBytes)));
          pair.meet(), pair.meet();
        }
      },
      [](Pair& pair) {
        const Buffer buffer = registered_and_filled(pair);
        pair.tell(buffer.remote());
        pair.meet();
        GetParam().give_up(buffer.bytes.data());
        expect_nothing_said();
        pair.meet(), pair.meet();
        expect_told();
        expect_said("stale-registration", {"RDMA_READ from QP"});
        pair.meet();
      });
}

TEST_P(Stale, AReceiveIsPostedThere) {
  run_pair({}, [](Pair& pair) {
    const Buffer buffer = registered_and_filled(pair);
    GetParam().give_up(buffer.bytes.data());
    receive(pair.qp, {buffer.sge(0, 64)}, 6);
    expect_told();
    expect_said("stale-registration", {"receive 6"});
  });
}

// The memory lies in a thread's heap, which shrinks only when a neighbour is freed too.
TEST(StaleMemory, GoesWithALaterFree) {
  if (is_sanitized()) GTEST_SKIP() << "a sanitizer's allocator keeps what is freed";
  run_pair({}, [](Pair& pair) {
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 10);
    Buffer buffer{};
    uint8_t* volatile neighbour = nullptr;
    std::jthread{[&] {
      buffer.bytes = {static_cast<uint8_t*>(malloc(1 << 20)), 1 << 20};
      neighbour = static_cast<uint8_t*>(malloc(1 << 20));
    }}.join();
    buffer = pair.registered(buffer.bytes);
    const Request write{IBV_WR_RDMA_WRITE, {buffer.sge(900 << 10, 64)}, pair.remote};
    free(buffer.bytes.data());
    Request{write}.post(pair.qp);
    pair.complete();
    expect_nothing_said();
    free(neighbour);
    Request{write}.post(pair.qp);
    expect_said("stale-registration", {"by free"});
  });
}

TEST(StaleMemory, IsNoFaultUntilItIsUsed) {
  run_pair({}, [](Pair& pair) {
    const auto use = [&](const Buffer& buffer, size_t offset) {
      Request{IBV_WR_RDMA_WRITE, {buffer.sge(offset, 64)}, pair.remote}.post(pair.qp);
      pair.complete();
    };
    const Buffer cached = pair.registered(map_apart(kStaleBytes));
    map_over(cached.bytes.data());
    use(pair.registered(cached.bytes), 0);

    const Buffer shortened = pair.registered(map_apart(kStaleBytes));
    munmap(&shortened.bytes[kPage], kPage);
    use(shortened, 0);
    use(shortened, 2 * kPage);

    // These keep their pages.
    const int file = new_memfd(kStaleBytes);
    const Buffer shared = pair.registered(map_apart(kStaleBytes, file));
    madvise(shared.bytes.data(), kStaleBytes, MADV_DONTNEED);
    use(shared, 0);
    ASSERT_NE(mmap(shared.bytes.data(), kStaleBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0),
              MAP_FAILED);
    use(shared, 0);

    MUST(ibv_dereg_mr(cached.mr));
    expect_nothing_said();
  });
}

}  // namespace
}  // namespace uroce::test
