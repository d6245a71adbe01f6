#include "parallel/thread_group.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/function_ref.h"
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

}  // namespace
}  // namespace nibble::testing
