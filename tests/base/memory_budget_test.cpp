#include "base/requests/memory_budget.h"

#include <gtest/gtest.h>

#include <cstdint>

namespace nibble::testing {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

class MemoryBudget : public ::testing::Test {
 protected:
  void SetUp() override { set_memory_budget(16 * kMiB); }
  void TearDown() override { set_memory_budget(SIZE_MAX); }
};

TEST_F(MemoryBudget, LargeLeasesLeaveRoomForSmallOnes) {
  MemoryLease large(14 * kMiB);
  EXPECT_THROW(large.resize(14 * kMiB + 1), MemoryShortage);
  EXPECT_EQ(large.bytes(), 14 * kMiB);
  const MemoryLease small(2 * kMiB);
  EXPECT_THROW(MemoryLease{kMiB}, MemoryShortage);
  EXPECT_NO_THROW(MemoryLease{100});
  large = {};
  EXPECT_NO_THROW(MemoryLease{12 * kMiB});
  EXPECT_THROW(MemoryLease{SIZE_MAX}, MemoryShortage);
}

TEST_F(MemoryBudget, ATextLeasesBothBuffersWhileItGrows) {
  LeasedText text;
  text += std::string(5 * kMiB, 'a');
  EXPECT_THROW(text += "b", MemoryShortage);
  EXPECT_THROW(MemoryLease{10 * kMiB}, MemoryShortage);
  EXPECT_EQ(text.take().size(), 5 * kMiB);
  EXPECT_NO_THROW(MemoryLease{14 * kMiB});
}

}  // namespace
}  // namespace nibble::testing
