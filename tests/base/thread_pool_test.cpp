#include "base/os/thread_pool.h"

#include <algorithm>
#include <array>

#include "support/errors.h"

namespace nibble::testing {
namespace {

TEST(ThreadPool, RunsEachIndexOnceWithMoreThreadsThanCores) {
  const auto use_pool = [](int threads) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> inside(threads);
    for (int job = 0; job < 3000; ++job) {
      std::vector<int> visits(job % 41);
      pool.for_each(std::ssize(visits), [&](int64_t index, int thread) {
        visits[index] += ++inside[thread];
        --inside[thread];
      });
      ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
    }
  };
  const std::array others = {std::jthread(use_pool, 2), std::jthread(use_pool, 7)};
  use_pool(33);
}

TEST(ThreadPool, WakesItsWorkersAndSurvivesFailures) {
  ThreadPool pool(3);
  const auto failing = [](int64_t index, int) {
    if (index % 7 == 6) fail("task failed");
  };
  EXPECT_TRUE(fails_with([&] { pool.for_each(100, failing); }, {"task failed"}));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  // This ends only if all three threads come.
  std::atomic<int> arrived = 0;
  pool.for_each(3, [&](int64_t, int) {
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
  EXPECT_EQ(arrived, 3);
}

}  // namespace
}  // namespace nibble::testing
