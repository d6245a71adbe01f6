#include "engine/model_swapper.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <future>
#include <random>

#include "base/error.h"
#include "plan/memory_shares.h"
#include "support/fake_generator.h"

namespace nibble::testing {
namespace {

// Models of so many bytes, on a device of 10. A request ends when its model is told to answer.
class SwapperRig {
 public:
  explicit SwapperRig(const std::vector<int64_t>& sizes) : engines_(sizes.size()) {
    std::vector<SwappedModel> models;
    for (size_t index = 0; index < sizes.size(); ++index) {
      models.push_back(
          {std::to_string(index), {{"device", sizes[index]}}, 100, 400, false, [this, index] { return load(index); }});
    }
    swapper_.emplace(std::move(models), BytesByDevice{{"device", 10}});
  }

  Generator& operator[](size_t model) { return swapper_->generator(model); }

  struct Asked {
    RequestId id;
    std::future<Progress> end;
  };

  Asked ask(size_t model) {
    const auto end = std::make_shared<std::promise<Progress>>();
    return {(*this)[model].submit({.prompt = {1}, .max_tokens = 1},
                                  [end](Progress last) { end->set_value(std::move(last)); }),
            end->get_future()};
  }

  // Once it runs so many.
  void answer(size_t model, int running = 1) {
    ASSERT_TRUE(eventually([&] { return (*this)[model].stats().running == running; }));
    engine(model)->say({5});
  }

  std::string loaded() {
    std::string names;
    for (size_t model = 0; model < engines_.size(); ++model) {
      names += (*this)[model].stats().loaded ? std::to_string(model) : "";
    }
    return names;
  }

  static bool eventually(const std::function<bool()>& condition) {
    for (int i = 0; i < 60'000 && !condition(); ++i) usleep(1000);
    return condition();
  }

  FakeGenerator* engine(size_t model) {
    const std::scoped_lock lock(mutex_);
    return engines_[model];
  }

  void break_loads(bool broken) { broken_ = broken; }

 private:
  std::shared_ptr<Generator> load(size_t model) {
    if (broken_) fail("the disk is gone");
    const auto engine = std::make_shared<FakeGenerator>();
    const std::scoped_lock lock(mutex_);
    engines_[model] = engine.get();
    return engine;
  }

  std::mutex mutex_;
  std::vector<FakeGenerator*> engines_;
  std::atomic<bool> broken_ = false;
  std::optional<ModelSwapper> swapper_;
};

// Requests that come while its turn lasts are still taken.
SwapperRig::Asked first_that_waits(SwapperRig& rig, size_t model) {
  for (;;) {
    SwapperRig::Asked asked = rig.ask(model);
    if (rig[model].stats().waiting != 0) return asked;
    rig[model].cancel(asked.id);
    usleep(1000);
  }
}

TEST(ModelSwapper, TheIdlestLeavesAndNoMoreThanMust) {
  SwapperRig rig({4, 1, 4, 4});
  EXPECT_EQ(rig.loaded(), "012");
  SwapperRig::Asked used = rig.ask(0);
  rig.answer(0);
  used.end.wait();
  SwapperRig::Asked other = rig.ask(3);
  rig.answer(3);
  EXPECT_EQ(other.end.get().finish, Finish::length);
  EXPECT_EQ(rig.loaded(), "013");
}

TEST(ModelSwapper, ABusyModelEndsItsRequestsAndNewOnesWaitForItsNextTurn) {
  SwapperRig rig({6, 6});
  SwapperRig::Asked running = rig.ask(0);
  SwapperRig::Asked other = rig.ask(1);
  SwapperRig::Asked later = first_that_waits(rig, 0);
  EXPECT_EQ(rig.loaded(), "0");
  rig.answer(0);
  EXPECT_EQ(running.end.get().finish, Finish::length);
  rig.answer(1);
  EXPECT_EQ(other.end.get().finish, Finish::length);
  rig.answer(0);
  EXPECT_EQ(later.end.get().finish, Finish::length);
  EXPECT_EQ(rig[0].stats().loads, 2);
}

TEST(ModelSwapper, ASmallModelDoesNotWaitBehindALargeOne) {
  SwapperRig rig({6, 3, 6, 3});
  const SwapperRig::Asked running = rig.ask(0);
  const SwapperRig::Asked large = rig.ask(2);
  SwapperRig::Asked small = rig.ask(3);
  rig.answer(3);
  EXPECT_EQ(small.end.get().finish, Finish::length);
  EXPECT_EQ(rig.loaded(), "03");
}

TEST(ModelSwapper, NothingLeavesForARequestThatWasCancelled) {
  SwapperRig rig({6, 6});
  const SwapperRig::Asked running = rig.ask(0);
  const SwapperRig::Asked other = rig.ask(1);
  SwapperRig::Asked later = first_that_waits(rig, 0);
  rig[1].cancel(other.id);
  rig.answer(0, 2);
  EXPECT_EQ(later.end.get().finish, Finish::length);
  EXPECT_EQ(rig[1].stats().loads, 0);
}

TEST(ModelSwapper, ACancelledRequestDoesNotHoldItsModel) {
  SwapperRig rig({6, 6});
  const SwapperRig::Asked running = rig.ask(0);
  SwapperRig::Asked other = rig.ask(1);
  rig[0].cancel(running.id);
  rig.answer(1);
  EXPECT_EQ(other.end.get().finish, Finish::length);
}

TEST(ModelSwapper, AFailedLoadEndsOnlyThoseThatWaited) {
  SwapperRig rig({6, 6});
  rig.break_loads(true);
  EXPECT_EQ(rig.ask(1).end.get().error, "cannot start 1: the disk is gone");
  rig.break_loads(false);
  SwapperRig::Asked again = rig.ask(1);
  rig.answer(1);
  EXPECT_EQ(again.end.get().finish, Finish::length);
  EXPECT_TRUE(rig[1].healthy());
}

TEST(ModelSwapper, ABadRequestIsRefusedWithoutALoad) {
  SwapperRig rig({6, 6});
  EXPECT_THROW(rig[1].submit({.prompt = {400}}, {}), Error);
  EXPECT_EQ(rig[1].stats().waiting, 0);
}

TEST(MemoryShares, SmallModelsStayBesideEitherLargeOne) {
  const std::vector<MemoryRange> models = {{60, 100}, {3, 4}, {70, 100}, {5, 5}};
  EXPECT_EQ(share_memory(models, 100), (std::vector<int64_t>{91, 4, 91, 5}));
}

TEST(MemoryShares, AllFitTogetherIfTheirLeastDo) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<MemoryRange> models(1 + random() % 5);
    MemoryRange total;
    for (MemoryRange& model : models) {
      total.least += model.least = 1 + static_cast<int64_t>(random() % 600);
      total.most += model.most = model.least + static_cast<int64_t>(random() % 400);
    }
    int64_t sum = 0;
    for (size_t index = 0; const int64_t share : share_memory(models, 1000)) {
      ASSERT_GE(share, models[index].least);
      ASSERT_LE(share, models[index++].most);
      sum += share;
    }
    if (total.least <= 1000) {
      ASSERT_EQ(sum, std::min<int64_t>(total.most, 1000));
    }
  }
}

}  // namespace
}  // namespace nibble::testing
