#include "parallel/thread_communicator.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/function_ref.h"
#include "parallel/exit_deadline.h"
#include "support/errors.h"

namespace nibble::testing {
namespace {

void on_each_rank(int size, FunctionRef<void(Communicator&)> action) {
  const std::vector<std::unique_ptr<Communicator>> ranks = make_thread_communicators(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (const std::unique_ptr<Communicator>& rank : ranks) threads.emplace_back([&] { action(*rank); });
}

TEST(ThreadCommunicator, SumsOnEveryRank) {
  on_each_rank(3, [](Communicator& comm) {
    for (int round = 0; round < 200; ++round) {
      std::vector<float> values(round % 9, static_cast<float>(round + comm.rank()));
      comm.all_reduce(values);
      EXPECT_EQ(values, std::vector<float>(round % 9, static_cast<float>(3 * round + 3)));
    }
  });
}

TEST(ThreadCommunicator, SharesPartsOfAnyLengthInRankOrder) {
  on_each_rank(3, [](Communicator& comm) {
    const Bytes part(comm.rank(), static_cast<std::byte>(comm.rank()));
    const std::vector<Bytes> all = {{}, {std::byte{1}}, {std::byte{2}, std::byte{2}}};
    EXPECT_EQ(comm.all_gather(part), all);
    EXPECT_EQ(comm.gather(part), comm.rank() == 0 ? all : std::vector<Bytes>());
  });
}

TEST(ThreadCommunicator, AFailureReachesEveryRankWithItsCause) {
  on_each_rank(4, [](Communicator& comm) {
    comm.all_gather({});
    if (comm.rank() == 2) return comm.abandon("rank 2: out of memory");
    for (int call = 0; call < 2; ++call) {
      EXPECT_TRUE(fails_with([&] { comm.all_gather({}); }, {"rank 2: out of memory"}));
    }
  });
}

TEST(ThreadCommunicator, MessagesKeepTheirOrderForEachSender) {
  on_each_rank(3, [](Communicator& comm) {
    for (size_t length = 0; length < 50 && comm.rank() != 0; ++length) comm.send(0, Bytes(length + comm.rank()));
    for (int from = 2; from > 0 && comm.rank() == 0; --from) {
      for (size_t length = 0; length < 50; ++length) EXPECT_EQ(comm.receive(from).size(), length + from);
    }
  });
}

TEST(ThreadCommunicator, GroupsSumApartAndFailTogether) {
  on_each_rank(6, [](Communicator& comm) {
    const std::unique_ptr<Communicator> group = comm.split(2);
    std::vector<float> values = {static_cast<float>(comm.rank())};
    group->all_reduce(values);
    EXPECT_EQ(values.front(), comm.rank() / 2 * 4 + 1);
    comm.all_gather({});
    if (comm.rank() == 2) return comm.abandon("stage 1: out of memory");
    const auto wait = [&] { return comm.rank() == 3 ? group->all_gather({}).front() : comm.receive(2); };
    EXPECT_TRUE(fails_with(wait, {"stage 1: out of memory"}));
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
