#include <fmt/core.h>

#include <cmath>

#include "backend/rig.h"
#include "backend/schedules.h"
#include "base/numbers.h"

namespace nibble::testing {
namespace {

class LatentRun {
 public:
  LatentRun(const Target& target, const LatentMath& math, const Schedule& schedule, float fp8_scale)
      : rounding_(target.rounding()), rig_(target, std::max(most_rows(schedule), kPageTokens)) {
    int pages = 0;
    for (const auto& [sequence, length] : lengths_of(schedule)) {
      pages += static_cast<int>(ceil_div(length, kPageTokens));
    }
    free_pages_ = shuffled(pages, 1);
    rig_.limits().cache_groups = 1;
    rig_.limits().table_entries = pages;
    layer_ = {.math = math, .norm = random_norm(math.rank, 1), .fp8_scale = fp8_scale};
    for (int pair = 0; pair < math.rotary.pairs; ++pair) {
      layer_.frequencies.push_back(std::pow(1e4F, -1.0F * pair / math.rotary.pairs));
    }
    queries_ = rig_.narrow_feed(math.heads * math.query_dim());
    latents_ = rig_.random_feed(kFirstLatent + math.cached_dim());
    const Format format{rig_.backend().costs().decoded_codes()};
    ups_ = rig_.load({{{format, math.rank, math.free_dim},
                       {format, math.rank, math.free_dim},
                       {format, math.rank, math.free_dim},
                       {format, math.value_dim, math.rank},
                       {format, math.value_dim, math.rank}}},
                     kMaxHeadDim);
    const float scale = fp8_scale == 0 ? 1 : fp8_scale;
    op_ = {.queries = queries_.buffer,
           .latents = latents_.buffer,
           .first_latent = kFirstLatent,
           .math = math,
           .norm = *rig_.load(std::optional(layer_.norm)),
           .frequencies = rig_.load(layer_.frequencies),
           .cache = rig_.cache({.kv_heads = 1,
                                .head_dim = math.cached_dim(),
                                .fp8 = fp8_scale != 0,
                                .key_scale = scale,
                                .value_scale = scale,
                                .latent_rank = math.rank},
                               pages),
           .output = rig_.buffer(math.heads * math.value_dim, false)};
    for (int head = 0; head < math.heads; ++head) {
      op_.key_ups.push_back(ups_[head % 3].matrix);
      op_.value_ups.push_back(ups_[3 + head % 2].matrix);
      layer_.key_ups.push_back(&ups_[head % 3].plain);
      layer_.value_ups.push_back(&ups_[3 + head % 2].plain);
    }
    rig_.add(op_);
    for (const int32_t page : free_pages_) {
      Step step;
      step.add_sequence(std::vector(kPageTokens, Rig::kPoisonToken), 0);
      step.add_table(0, {&page, 1});
      rig_->forward(step);
    }
  }

  ::testing::AssertionResult check(const std::vector<Chunk>& chunks) {
    Step step;
    std::vector<std::pair<Sequence*, int>> rows;  // and the position
    for (const Chunk& chunk : chunks) {
      Sequence& sequence = sequences_[chunk.sequence];
      step.add_sequence(rig_.random_step(chunk.rows).tokens, sequence.length);
      step.sequences.back().drafts = chunk.drafts;
      for (int token = 0; token < chunk.rows; ++token) rows.emplace_back(&sequence, sequence.length++);
      while (std::ssize(sequence.pages) * kPageTokens < sequence.length) {
        sequence.pages.push_back(free_pages_.back());
        free_pages_.pop_back();
      }
      step.add_table(0, sequence.pages);
    }
    rig_->forward(step);

    const Results queries = rig_.read(queries_);
    const Results latents = rig_.read(latents_);
    for (size_t row = 0; row < rows.size(); ++row) {
      layer_.remember(latents[row].subspan(kFirstLatent), rows[row].second, rounding_, rows[row].first->history);
    }
    // Where the reference would be slow, it covers the last row and some others.
    const LatentMath& math = op_.math;
    const int64_t cost = std::ssize(rows) * math.heads * math.rank * (rows[0].first->length + math.value_dim);
    const uint64_t sparseness = 1 + cost / 5'000'000;
    return matches(rig_.read(op_.output, math.heads * math.value_dim), rounding_.storage, [&](size_t row) {
      if (row + 1 < rows.size() && mix_bits(row) % sparseness != 0) return Row();
      return layer_.attend(queries[row], rows[row].second, rounding_, rows[row].first->history);
    });
  }

 private:
  static constexpr int kFirstLatent = 5;

  struct Sequence {
    int length = 0;
    std::vector<int32_t> pages;
    PlainLatent::History history;
  };

  Rounding rounding_;
  Rig rig_;
  PlainLatent layer_;
  std::vector<LoadedMatrix> ups_;
  Feed queries_;
  Feed latents_;
  LatentAttentionOp op_;
  std::vector<int32_t> free_pages_;
  std::map<int, Sequence> sequences_;
};

void check_latent(const Target& target, const char* name, LatentMath math, const Schedule& schedule = mixed_schedule(),
                  float fp8_scale = 0) {
  math.score_scale = 1 / std::sqrt(static_cast<float>(math.query_dim()));
  math.rotary = {math.rope_dim / 2, math.heads % 2 == 0, math.rope_dim / 2, 1.1F};
  run_case(fmt::format("{}, {} heads of rank {}", name, math.heads, math.rank), [&] {
    LatentRun run(target, math, schedule, fp8_scale);
    for (size_t step = 0; step < schedule.size(); ++step) ASSERT_TRUE(run.check(schedule[step])) << "at step " << step;
  });
}

TEST_P(Ops, LatentShapes) {
  for (const LatentMath& math : {LatentMath{4, 64, 32, 16, 32},
                                 {1, 8, 8, 8, 8},
                                 {3, 40, 264, 24, 72},
                                 {35, 24, 16, 8, 24},
                                 {17, 72, 16, 64, 40},
                                 {32, 136, 8, 8, 16}}) {
    check_latent(target(), "plain", math);
  }
  check_latent(target(), "many sequences", {4, 32, 16, 16, 16}, crowded_schedule(70));
  check_latent(target(), "fp8", {4, 64, 32, 16, 32}, mixed_schedule(), 0.02F);
}

TEST_P(Ops, LatentLongContext) {
  check_latent(target(), "causal", {2, 32, 16, 16, 16}, long_schedule(target().gpu() ? 20000 : 2500));
}

TEST_P(Ops, LatentOfGlmAndDeepSeek) {
  const Schedule schedule = long_schedule(target().gpu() ? 1300 : 70);
  check_latent(target(), "GLM-4.7-Flash", {target().gpu() ? 20 : 5, 512, 192, 64, 256}, schedule);
  if (!target().gpu()) return;
  check_latent(target(), "GLM-4.7-Flash, in fp8", {20, 512, 192, 64, 256}, mixed_schedule(), 0.02F);
  check_latent(target(), "DeepSeek V3", {128, 512, 128, 64, 128}, long_schedule(200));
}

}  // namespace
}  // namespace nibble::testing
