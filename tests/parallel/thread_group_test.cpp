#include "parallel/thread_group.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/function_ref.h"
#include "parallel/exit_deadline.h"
#include "support/errors.h"

namespace nibble::testing {
namespace {

void on_each_rank(int size, FunctionRef<void(Group&)> action) {
  const std::vector<std::unique_ptr<Group>> ranks = make_thread_group(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (const std::unique_ptr<Group>& rank : ranks) threads.emplace_back([&] { action(*rank); });
}

TEST(ThreadGroup, SumsOnEveryRank) {
  on_each_rank(3, [](Group& group) {
    for (int round = 0; round < 200; ++round) {
      std::vector<float> values(round % 9, static_cast<float>(round + group.rank()));
      group.sum(values);
      EXPECT_EQ(values, std::vector<float>(round % 9, static_cast<float>(3 * round + 3)));
    }
  });
}

TEST(ThreadGroup, SharesPartsOfAnyLengthInRankOrder) {
  on_each_rank(3, [](Group& group) {
    const Bytes part(group.rank(), static_cast<std::byte>(group.rank()));
    const std::vector<Bytes> all = {{}, {std::byte{1}}, {std::byte{2}, std::byte{2}}};
    EXPECT_EQ(group.share(part), all);
    EXPECT_EQ(group.gather(part), group.rank() == 0 ? all : std::vector<Bytes>());
  });
}

TEST(ThreadGroup, AFailureReachesEveryRankWithItsCause) {
  on_each_rank(4, [](Group& group) {
    group.share({});
    if (group.rank() == 2) return group.abandon("out of memory");
    for (int call = 0; call < 2; ++call) EXPECT_TRUE(fails_with([&] { group.share({}); }, {"rank 2: out of memory"}));
  });
}

TEST(ExitDeadline, EndsAStuckProcessWithTheFirstCause) {
  const auto get_stuck = [] {
    ExitDeadline deadline(std::chrono::milliseconds(1));
    deadline.start("rank 1: out of memory");
    deadline.start("rank 0: a later failure");
    std::this_thread::sleep_for(std::chrono::minutes(1));
  };
  EXPECT_EXIT(get_stuck(), ::testing::ExitedWithCode(1), "rank 1: out of memory");
}

TEST(ExitDeadline, SparesAProcessThatWindsDown) {
  const auto wind_down = [] {
    // The deadline is lifted at every stage of its timer's start.
    for (int round = 0; round < 2000; ++round) {
      ExitDeadline deadline(std::chrono::hours(1));
      deadline.start("rank 1: out of memory");
      const auto lifted = std::chrono::steady_clock::now() + std::chrono::nanoseconds(round * 50);
      while (std::chrono::steady_clock::now() < lifted) continue;
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(wind_down(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace nibble::testing
