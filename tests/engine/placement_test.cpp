#include "engine/ranks/placement.h"

#include <gtest/gtest.h>

namespace nibble::testing {
namespace {

constexpr int64_t kGibibyte = int64_t{1} << 30;

// Just after a download, the page cache fills the memory that the driver would call free.
TEST(MemoryBudget, UnifiedMemoryIsTheHostsLessRoomForTheHost) {
  const auto gibibytes = [](bool unified, int64_t host) {
    return memory_budget({DeviceKind::cuda}, {128 * kGibibyte, 20 * kGibibyte, unified}, host * kGibibyte, 0, 1).bytes /
           kGibibyte;
  };
  EXPECT_EQ(gibibytes(false, 120), 20);
  EXPECT_EQ(gibibytes(true, 120), 112);
  EXPECT_EQ(gibibytes(true, 16), 12);  // in a cgroup
}

}  // namespace
}  // namespace nibble::testing
