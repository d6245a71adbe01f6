#include "base/log/progress_bar.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "base/strings.h"

namespace nibble::testing {
namespace {

TEST(ProgressBar, LogsItsStartAndItsEndOnce) {
  ::testing::internal::CaptureStderr();
  {
    ProgressBar progress("copying", 2048, format_bytes);
    for (int i = 0; i < 5; ++i) progress.advance(1000);
  }
  const std::vector<std::string> lines = split(trim(::testing::internal::GetCapturedStderr()), '\n');
  ASSERT_EQ(lines.size(), 2);
  EXPECT_PRED2(contains, lines[0], fmt::format("copying ({})", format_bytes(2048)));
  EXPECT_PRED2(contains, lines[1], fmt::format("copying: 100%  {0} of {0}", format_bytes(2048)));
}

}  // namespace
}  // namespace nibble::testing
