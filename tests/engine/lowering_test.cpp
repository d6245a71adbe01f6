#include "plan/lowering.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/files.h"

namespace nibble::testing {
namespace {

// No family states most of these combinations. Each norm is known by its epsilon.
TEST(Lowering, AppliesEveryOutputNormThatASpecStates) {
  for (const int ranks : {1, 2}) {
    LoadPlan plan = plan_load(data_folder() / "checkpoints/plain-gemma4-moe", {.ranks = ranks});
    BlockSpec& block = plan.spec->decoder.layers.front().at(1);
    auto& moe = std::get<MoeSpec>(block.body);
    const MlpSpec shared = *moe.shared;
    for (int options = 0; options < 32; ++options) {
      std::vector<float> stated;
      const auto norm = [&](int bit) -> std::optional<NormSpec> {
        if ((options & bit) == 0) return std::nullopt;
        return NormSpec{.epsilon = stated.emplace_back(static_cast<float>(bit))};
      };
      moe.shared = (options & 8) != 0 ? std::optional(shared) : std::nullopt;
      moe.experts_output_norm = norm(1);
      moe.shared_output_norm = moe.shared ? norm(2) : std::nullopt;
      block.output_norm = norm(4);
      block.scalar = (options & 16) != 0 ? 0 : kAbsent;

      std::vector<float> applied;
      for (const Op& op : lower(plan, {}).ops) {
        const auto* add = std::get_if<AddOp>(&op);
        if (add != nullptr && add->norm && add->norm->epsilon >= 1) applied.push_back(add->norm->epsilon);
      }
      EXPECT_EQ(applied, stated) << "options " << options << " on " << ranks << " ranks";
    }
  }
}

}  // namespace
}  // namespace nibble::testing
