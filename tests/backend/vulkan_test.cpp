#include <numeric>
#include <thread>
#include <utility>

#include "backend/rig.h"
#include "backend/vulkan/loader.h"
#include "parallel/thread_communicator.h"
#include "support/errors.h"

// What the Vulkan backend promises beyond the contract of every backend.
namespace nibble::testing {
namespace {

const Target kVulkan = {DeviceKind::vulkan, Precision::fast};

class Vulkan : public ::testing::Test {
 protected:
  void SetUp() override { need_device(DeviceKind::vulkan); }
};

TEST(VulkanCosts, KeepWeightsAsSmallAsTheyAreStored) {
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, kFp8, kNf4, kBf16}) {
    const Encoding encoding = MatrixSpec{format, 512, 2048}.encoding(kVulkan);
    EXPECT_EQ(vulkan_costs(Precision::fast)->matrix_bytes(encoding), encoding.rows * encoding.bytes_per_row());
  }
}

TEST_F(Vulkan, SaysWhyADeviceCannotBeUsed) {
  ThreadPool pool(1);
  EXPECT_TRUE(fails_with([&] { open_vulkan_backend({.pool = &pool, .gpu = 999}); }, {"there is no Vulkan device 999"}));
  for (const auto& [setting, reason] : {std::pair("subgroup=2", "no subgroups of 2"),
                                        {"shared=16384", "less than 32 KiB"},
                                        {"threads=64", "fewer than 128 threads"},
                                        {"matrices", "NIBBLE_VULKAN has 'matrices'"},
                                        {"speed=3", "NIBBLE_VULKAN has 'speed=3'"}}) {
    const VulkanRestriction restriction(setting);
    EXPECT_TRUE(fails_with([&] { open_vulkan_backend({.pool = &pool}); }, {reason}));
  }
}

TEST_F(Vulkan, NamesWhatIsLargerThanAnAllocation) {
  const VulkanRestriction restriction("allocation=1000000");
  Rig rig(kVulkan, 1000);
  rig.random_feed(512);
  EXPECT_TRUE(fails_with([&] { rig->asynchronous(); }, {"activations", "--max-num-batched-tokens"}));
}

// An embedding, a gated product and a head, from matrices of about 400 KB.
std::vector<float> logits_of_large_matrices(int rows) {
  constexpr int kHidden = 512;
  constexpr int kRows = 1500;
  Rig rig(kVulkan, rows);
  const MatrixSpec spec = {kGptq, kRows, kHidden, false, true};
  const std::vector<LoadedMatrix> loaded = rig.load({{{kGptq, kRows, kHidden}, spec, spec, {kGptq, 500, kRows}}}, 0);
  const BufferRef input = rig.buffer(kHidden, true);
  const BufferRef hidden = rig.buffer(kRows, true);
  rig.add(EmbedOp{loaded[0].matrix, 0, 20, input});
  rig.add(GatedOp{input, std::nullopt, loaded[1].matrix, loaded[2].matrix, Activation::silu, hidden});
  rig.add(LogitsOp{.input = hidden, .head = loaded[3].matrix, .vocab = 500});
  Step step = rig.random_step(rows);
  for (int row = 0; row < rows; ++row) {
    step.tokens[row] = kRows - 1 - row * (kRows / rows);
    step.output_rows.push_back(row);
  }
  rig->forward(step);
  const std::span<const float> logits = rig.sample({std::vector<SamplingRow>(rows, {.wants_logits = true})}).logits;
  return {logits.begin(), logits.end()};
}

// Sums may be split in other places, which is all that differs.
TEST_F(Vulkan, CutsMatricesThatAreLargerThanAnAllocation) {
  for (const int rows : {1, 2}) {
    const std::vector<float> whole = logits_of_large_matrices(rows);
    const VulkanRestriction restriction("allocation=390000");
    const std::vector<float> cut = logits_of_large_matrices(rows);
    ASSERT_EQ(cut.size(), 500 * rows);
    for (size_t at = 0; at < cut.size(); ++at) ASSERT_NEAR(cut[at], whole[at], 1e-4) << "at " << at;
  }
}

// A prompt in chunks, on pages all over a pool of 1.4 MB, and then a token after its last page has moved.
std::vector<float> attend_over_a_large_pool() {
  constexpr int kPages = 40;
  constexpr int kChunk = 30;
  const AttentionMath math{4, 4, 64, 0.2F};
  Rig rig(kVulkan, kChunk);
  rig.limits().output_rows = 1;
  rig.limits().cache_groups = 1;
  rig.limits().table_entries = kPages;
  const AttentionOp op{.projected = rig.random_feed(math.projected_width()).buffer,
                       .math = math,
                       .cache = rig.cache({.kv_heads = math.kv_heads, .head_dim = math.head_dim}, kPages),
                       .output = rig.buffer(math.output_width(), false)};
  rig.add(op);
  std::vector<int32_t> pages = shuffled(kPages, 1);
  for (int position = 0; position <= 5 * kChunk; position += kChunk) {
    const bool last = position == 5 * kChunk;
    Step step;
    if (last) step.copies = {{std::exchange(pages[position / kPageTokens], pages.back()), pages.back()}};
    step.add_sequence(rig.random_step(last ? 1 : kChunk).tokens, position);
    step.add_table(0, pages);
    rig->forward(step);
  }
  return rig.read(op.output, math.output_width()).values;
}

TEST_F(Vulkan, SpreadsTheCacheOverAllocations) {
  const std::vector<float> whole = attend_over_a_large_pool();
  const VulkanRestriction restriction("allocation=200000");
  EXPECT_EQ(attend_over_a_large_pool(), whole);
  EXPECT_NE(whole, std::vector<float>(whole.size()));
}

// Experts that add to their own input, and then a shared expert's last product, with another op between if `apart`.
std::vector<float> add_routed_and_shared_experts(int rows, bool apart) {
  constexpr int kHidden = 128;
  constexpr int kExperts = 4;
  Rig rig(kVulkan, rows);
  const MatrixSpec spec = {kGptq, kHidden, kHidden};
  const std::vector<LoadedMatrix> loaded = rig.load({{spec, spec, spec, spec}}, 0);
  const Feed residual = rig.random_feed(kHidden);
  const Feed shared = rig.random_feed(kHidden);
  const Feed logits = rig.random_feed(kExperts);
  const std::optional<Expert> expert = Expert{loaded[0].matrix, loaded[1].matrix, loaded[2].matrix};
  rig.add(MoeOp{.input = residual.buffer,
                .width = kHidden,
                .router_logits = logits.buffer,
                .router = {kExperts, 2},
                .experts = std::vector(kExperts, expert),
                .output = residual.buffer,
                .accumulate = true});
  if (apart) rig.random_feed(kHidden);
  rig.add(ProjectOp{shared.buffer, std::nullopt, {loaded[3].matrix}, residual.buffer, true});
  Step step = rig.random_step(rows);
  std::iota(step.tokens.begin(), step.tokens.end(), 0);
  rig->forward(step);
  return rig.read(residual).values;
}

TEST_F(Vulkan, RunsASharedExpertBesideTheRoutedOnes) {
  for (const int rows : {1, 4, 5}) {
    const std::vector<float> in_turn = add_routed_and_shared_experts(rows, true);
    const std::vector<float> beside = add_routed_and_shared_experts(rows, false);
    for (size_t at = 0; at < in_turn.size(); ++at) ASSERT_NEAR(beside.at(at), in_turn[at], 1e-5) << "at " << at;
  }
}

// In steps whose shapes recur, as those that are replayed do.
TEST_F(Vulkan, SumsRanksThroughTheHost) {
  constexpr int kWidth = 9000;  // so that the largest step takes several sums
  const auto check_sums = [](Communicator& comm) {
    Rig rig(kVulkan, 130, &comm);
    std::vector<float> table(size_t{Rig::kTokens} * kWidth);
    for (size_t index = 0; index < table.size(); ++index) table[index] = static_cast<float>(index * (comm.rank() + 1));
    const Feed values = rig.feed(table, kWidth);
    rig.add(AllReduceOp{values.buffer});
    for (const int rows : {1, 7, 130, 1, 7}) {
      const Step step = rig.random_step(rows);
      rig->forward(step);
      std::vector<float> expected;
      for (const int32_t token : step.tokens) {
        for (int col = 0; col < kWidth; ++col) expected.push_back(static_cast<float>((token * kWidth + col) * 6));
      }
      EXPECT_TRUE(rig.read(values).values == expected) << rows << " rows on rank " << comm.rank();
    }
  };
  const std::vector<std::unique_ptr<Communicator>> comms = make_thread_communicators(3);
  std::vector<std::jthread> ranks;
  for (const std::unique_ptr<Communicator>& comm : comms) ranks.emplace_back([&] { check_sums(*comm); });
}

}  // namespace
}  // namespace nibble::testing
