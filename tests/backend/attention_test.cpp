#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backend/rig.h"
#include "backend/schedules.h"
#include "base/numbers.h"

namespace nibble::testing {
namespace {

// Rotary positions over the whole head, and scores that are spread enough to tell one position from another.
PlainAttention layer_of(int q_heads, int kv_heads, int head_dim) {
  PlainAttention layer = {.math = {q_heads, kv_heads, head_dim, 1.5F / std::sqrt(static_cast<float>(head_dim))}};
  layer.math.rotary = {.pairs = head_dim / 2, .partner_offset = head_dim / 2};
  return layer;
}

void add_norms(PlainAttention& layer) {
  layer.q_norm = random_norm(layer.math.head_dim, 1);
  layer.k_norm = random_norm(layer.math.head_dim, 2);
}

// A layer, with a second one that reads its cache if `shared`, and the sequences that pass through them.
class AttentionRun {
 public:
  AttentionRun(const Target& target, const PlainAttention& layer, const Schedule& schedule, bool shared)
      : target_(target), layers_{layer}, rig_(target, deal_pages(schedule)) {
    rig_.limits().cache_groups = 3;
    rig_.limits().table_entries = 3 * int64_t{pages_};
    if (shared) {
      layers_.push_back(layer);
      layers_[1].math.kv_source = KvSource::other_layer;
    }
    const CacheRef cache = rig_.cache({.kv_heads = layer.math.kv_heads,
                                       .head_dim = layer.math.head_dim,
                                       .fp8 = layer.fp8,
                                       .key_scale = layer.key_scale,
                                       .value_scale = layer.value_scale,
                                       .group = 1,
                                       .parts = layer.math.kv_heads % 4 == 0 ? 1 : 2},
                                      2 * pages_);
    for (PlainAttention& plain : layers_) {
      const int pairs = plain.math.rotary.pairs;
      for (int pair = 0; pair < pairs; ++pair) plain.frequencies.push_back(std::pow(1e4F, -1.0F * pair / pairs));
      std::ranges::copy(plain.axes, std::back_inserter(plain.frequencies));
      feeds_.push_back(rig_.narrow_feed(plain.math.projected_width()));
      ops_.push_back({feeds_.back().buffer, plain.math, rig_.load(plain.q_norm), rig_.load(plain.k_norm),
                      rig_.load(plain.v_norm), rig_.load(plain.frequencies), rig_.load(plain.sinks), cache,
                      rig_.buffer(plain.math.output_width(), false)});
      rig_.add(ops_.back());
    }
    poison_pages();
  }

  ::testing::AssertionResult check(const std::vector<Chunk>& chunks) {
    Step step;
    std::vector<std::pair<const Sequence*, int>> rows;  // and the position
    for (const Chunk& chunk : chunks) {
      Sequence& sequence = sequences_[chunk.sequence];
      if (step.sequences.size() < 2) move_last_page(sequence, step);
      place(sequence, rig_.random_step(chunk.rows).tokens, step);
      step.sequences.back().drafts = chunk.drafts;
      for (int token = 0; token < chunk.rows; ++token) {
        step.places.push_back(layers_[0].place_at(sequence.length));
        rows.emplace_back(&sequence, sequence.length++);
      }
    }
    rig_->forward(step);

    const Rounding rounding = target_.rounding();
    for (size_t index = 0; index < layers_.size(); ++index) {
      const PlainAttention& layer = layers_[index];
      const Results projected = rig_.read(feeds_[index]);
      if (index == 0) remember(chunks, step, projected);
      // Where the reference would be slow, it covers the last row and some others.
      const int64_t cost = std::ssize(rows) * layer.math.q_width() * sequences_[chunks[0].sequence].length;
      const uint64_t sparseness = 1 + cost / 2'000'000;
      const auto result =
          matches(rig_.read(ops_[index].output, layer.math.output_width()), rounding.storage, [&](size_t row) {
            if (row + 1 < rows.size() && mix_bits(row) % sparseness != 0) return Row();
            return layer.attend(projected[row], rows[row].second, rounding, rows[row].first->history);
          });
      if (!result) return ::testing::AssertionFailure() << result.message() << describe(step, index);
    }
    return ::testing::AssertionSuccess();
  }

 private:
  struct Sequence {
    int length = 0;
    std::vector<int32_t> pages;
    PlainAttention::History history;
  };

  // In no order. Gives the most rows of any step.
  int deal_pages(const Schedule& schedule) {
    const std::map<int, int> lengths = lengths_of(schedule);
    most_rows_ = std::max(most_rows_, most_rows(schedule));
    for (const auto& [sequence, length] : lengths) pages_ += static_cast<int>(ceil_div(length, kPageTokens));
    const std::vector<int32_t> order = shuffled(pages_, 1);
    auto next = order.begin();
    spare_page_ = *next++;
    for (const auto& [sequence, length] : lengths) {
      sequences_[sequence].pages.assign(next, next + ceil_div(length, kPageTokens));
      next += ceil_div(length, kPageTokens);
    }
    unused_pages_.resize(pages_);
    return most_rows_;
  }

  // The cache follows the second table, and any second part of it the third. They hold no more pages than they must.
  void place(const Sequence& sequence, std::span<const int32_t> tokens, Step& step) const {
    const int first = layers_[0].math.mask.first_visible(sequence.length) / kPageTokens;
    const int64_t end = ceil_div(sequence.length + std::ssize(tokens), kPageTokens);
    step.add_sequence(tokens, sequence.length);
    step.add_table(0, std::span(unused_pages_).first(end));
    std::vector<int32_t> pages(sequence.pages.begin() + first, sequence.pages.begin() + end);
    step.add_table(first, pages);
    for (int32_t& page : pages) page += pages_;
    step.add_table(first, pages);
  }

  // As a fork does with a page that is partly filled.
  void move_last_page(Sequence& sequence, Step& step) {
    if (sequence.length % kPageTokens == 0) return;
    int32_t& page = sequence.pages[sequence.length / kPageTokens];
    step.copies.insert(step.copies.end(), {{page, spare_page_}, {page + pages_, spare_page_ + pages_}});
    std::swap(page, spare_page_);
  }

  void poison_pages() {
    const std::vector<int32_t> poison(kPageTokens, Rig::kPoisonToken);
    for (int page = 0; page < pages_;) {
      Step step;
      while (std::ssize(step.tokens) + kPageTokens <= most_rows_ && page < pages_) {
        place({.pages = {page++}}, poison, step);
      }
      rig_->forward(step);
    }
  }

  void remember(const std::vector<Chunk>& chunks, const Step& step, const Results& projected) {
    for (size_t index = 0; index < chunks.size(); ++index) {
      const StepSequence& placed = step.sequences[index];
      for (int token = 0; token < placed.rows; ++token) {
        layers_[0].remember(projected[placed.first_row + token], placed.first_position + token, target_.rounding(),
                            sequences_[chunks[index].sequence].history);
      }
    }
  }

  static std::string describe(const Step& step, size_t layer) {
    std::string text = layer == 0 ? "; the step has" : "; in the layer that shares the cache; the step has";
    for (const StepSequence& sequence : std::span(step.sequences).first(std::min<size_t>(step.sequences.size(), 8))) {
      text += fmt::format(" ({} rows from position {})", sequence.rows, sequence.first_position);
    }
    return text;
  }

  Target target_;
  std::vector<PlainAttention> layers_;
  std::map<int, Sequence> sequences_;
  std::vector<int32_t> unused_pages_;
  int pages_ = 1;
  int32_t spare_page_ = 0;
  int most_rows_ = kPageTokens;
  Rig rig_;
  std::vector<Feed> feeds_;
  std::vector<AttentionOp> ops_;
};

void check_attention(const Target& target, const std::string& name, const PlainAttention& layer,
                     const Schedule& schedule = mixed_schedule(), bool shared = false) {
  const AttentionMath& math = layer.math;
  run_case(fmt::format("{}, {}/{} heads of {}", name, math.q_heads, math.kv_heads, math.head_dim), [&] {
    AttentionRun run(target, layer, schedule, shared);
    for (size_t step = 0; step < schedule.size(); ++step) ASSERT_TRUE(run.check(schedule[step])) << "at step " << step;
  });
}

template <class Change>
PlainAttention changed(PlainAttention layer, const Change& change) {
  change(layer);
  return layer;
}

TEST_P(Ops, AttentionShapes) {
  for (const auto& [q_heads, kv_heads, head_dim] : {std::array{1, 1, 64},
                                                    {4, 2, 16},
                                                    {9, 3, 32},
                                                    {7, 1, 24},
                                                    {2, 2, 96},
                                                    {4, 2, 80},
                                                    {20, 1, 8},
                                                    {2, 1, 130},
                                                    {3, 3, 2}}) {
    check_attention(target(), "plain", layer_of(q_heads, kv_heads, head_dim));
  }
  check_attention(target(), "many sequences", layer_of(4, 2, 64), crowded_schedule(70));
}

TEST_P(Ops, AttentionMasks) {
  for (const int span : {1, 5, 24, 64, 100}) {
    PlainAttention layer = layer_of(4, 2, 32);
    layer.math.mask = {MaskKind::sliding, span};
    check_attention(target(), fmt::format("sliding {}", span), layer);
    layer.math.mask.kind = MaskKind::chunked;
    check_attention(target(), fmt::format("chunked {}", span), layer);
  }
}

TEST_P(Ops, BidirectionalAttention) {
  const Schedule whole = {
      {{0, 1}}, {{1, 17}, {2, 1}, {3, 130}, {4, 2}}, {{5, 512}}, {{6, 64}, {7, 65}, {8, 16}}, {{9, 1}}};
  for (const auto& [q_heads, kv_heads, head_dim] : {std::array{12, 12, 32}, {16, 16, 64}, {6, 2, 26}}) {
    PlainAttention layer = layer_of(q_heads, kv_heads, head_dim);
    layer.math.mask.kind = MaskKind::bidirectional;
    layer.math.rotary = {};
    check_attention(target(), "bidirectional", layer, whole);
  }
  for (const int span : {0, 24}) {
    PlainAttention layer = layer_of(8, 2, 32);
    layer.math.mask = {MaskKind::bidirectional, span};
    check_attention(target(), "blocks after a context", layer);
  }
}

// Images lie at the positions from 20 up to 90, and from 92 up to 200.
RowPlace place_among_images(int position) {
  const int end = position >= 20 && position < 90 ? 90 : position >= 92 && position < 200 ? 200 : position + 1;
  return {{-position / 2, position % 7 - position, position / 7 - position}, end - 1 - position};
}

TEST_P(Ops, AttentionAmongImages) {
  const Schedule schedule = {
      {{0, 20}, {1, 201}, {2, 90}}, {{1, 1}, {0, 71}, {2, 1}}, {{0, 120}, {1, 3, 2}}, {{0, 1}, {1, 1}}};
  for (const auto& [q_heads, kv_heads, head_dim] : {std::array{4, 2, 32}, {2, 2, 72}, {2, 1, 256}}) {
    PlainAttention layer = layer_of(q_heads, kv_heads, head_dim);
    if (head_dim != 32 && target().device == DeviceKind::vulkan && !target().gpu()) continue;  // slow to compile
    layer.place_at = place_among_images;
    check_attention(target(), "images ignored", layer, schedule);
    layer.math.sees_whole_images = true;
    layer.math.mask = {MaskKind::sliding, 48};
    check_attention(target(), "whole images in a window", layer, schedule);
    layer.math.rotary.by_axis = true;
    for (int pair = 0; pair < layer.math.rotary.pairs; ++pair) layer.axes.push_back(pair % kRotaryAxes);
    layer.math.rotary.partner_offset /= 2;
    add_norms(layer);
    check_attention(target(), "M-RoPE in two runs", layer, schedule);
  }
}

TEST_P(Ops, AttentionOptions) {
  const auto check_with = [](const char* name, void (*change)(PlainAttention&), bool shared = false) {
    check_attention(target(), name, changed(layer_of(4, 2, 32), change), mixed_schedule(), shared);
  };
  check_with("no positions", [](PlainAttention& layer) { layer.math.rotary = {}; });
  check_with("adjacent pairs", [](PlainAttention& layer) { layer.math.rotary = {.pairs = 12, .adjacent = true}; });
  check_with("partial rotary", [](PlainAttention& layer) { layer.math.rotary = {8, false, 8, 1.35F}; });
  check_with("proportional rotary", [](PlainAttention& layer) { layer.math.rotary = {4, false, 16}; });
  check_with("norms", add_norms);
  check_with("norms after rotary", [](PlainAttention& layer) {
    add_norms(layer);
    layer.math.norm_after_rotary = true;
  });
  check_with("v from k", [](PlainAttention& layer) {
    add_norms(layer);
    layer.v_norm = PlainNorm{.epsilon = 1e-6F};
    layer.math.kv_source = KvSource::v_from_k;
  });
  check_with("weighted v norm", [](PlainAttention& layer) { layer.v_norm = random_norm(32, 3); });
  check_with("keys and values beyond float16's range", [](PlainAttention& layer) {
    layer.k_norm = layer.v_norm = PlainNorm{std::vector<float>(32, 1e6F), 1e-6F};
    layer.math.score_scale *= 1e-6F;
  });
  check_with("gate per head", [](PlainAttention& layer) { layer.math.gate = OutputGate::per_head; });
  check_with("gate per element", [](PlainAttention& layer) { layer.math.gate = OutputGate::per_element; }, true);
  check_with("sigmoid gate after each query", [](PlainAttention& layer) {
    add_norms(layer);
    layer.math.gate = OutputGate::after_query;
    layer.math.sigmoid_gate = true;
  });
  check_with("capped scores", [](PlainAttention& layer) { layer.math.score_cap = 1.5F; });
  check_with("shared cache", add_norms, true);
  check_with("sinks", [](PlainAttention& layer) { layer.sinks = {-2, 0.5F, 4, 9}; });
  check_with("large scores", [](PlainAttention& layer) { layer.math.score_scale = 4; });
  check_with("temperature", [](PlainAttention& layer) {
    layer.math.temperature_period = 18;
    layer.math.temperature_gain = 0.4F;
    layer.math.temperature_offset = 1;
  });
}

TEST_P(Ops, AttentionFp8Cache) {
  for (const int head_dim : {24, 64, 128}) {
    PlainAttention layer = layer_of(4, 2, head_dim);
    layer.fp8 = true;
    check_attention(target(), "unit scales", layer);
    layer.key_scale = 0.037F;
    layer.value_scale = 0.003F;
    check_attention(target(), "scales that saturate", layer, mixed_schedule(), true);
  }
}

TEST_P(Ops, AttentionLongContext) {
  const Schedule schedule = long_schedule(target().gpu() ? 40000 : 2500);
  PlainAttention layer = layer_of(3, 1, 64);
  check_attention(target(), "causal", layer, schedule);
  layer.sinks = {1, 6, 12};
  layer.math.gate = OutputGate::per_head;
  layer.math.mask = {MaskKind::sliding, 1000};
  check_attention(target(), "sliding, with sinks and a gate", layer, schedule);
  layer.math.mask = {MaskKind::chunked, 1250};
  layer.fp8 = true;
  check_attention(target(), "chunked, in fp8", layer, schedule);
}

// A CPU takes KV heads one at a time, so two of them show as much as all.
void check_real_attention(const Target& target, const char* name, PlainAttention layer) {
  if (!target.gpu()) {
    layer.math.q_heads = 2 * layer.math.q_heads / layer.math.kv_heads;
    layer.math.kv_heads = 2;
  } else {
    check_attention(target, name, layer);
  }
  check_attention(target, name, layer, long_schedule(target.gpu() ? 2500 : 150));
}

TEST_P(Ops, AttentionOfLlama) {
  check_real_attention(target(), "1B", layer_of(32, 8, 64));
  check_real_attention(target(), "8B", layer_of(32, 8, 128));
}

TEST_P(Ops, AttentionOfLongPromptsInFp8) {
  for (const int head_dim : {40, 96, 128, 256}) {
    PlainAttention layer = layer_of(12, 2, head_dim);
    layer.fp8 = true;
    if (head_dim == 128) layer.math.mask = {MaskKind::sliding, 500};
    check_attention(target(), "in fp8", layer, long_schedule(target().gpu() ? 1300 : 150));
  }
}

TEST_P(Ops, AttentionOfLaguna) {
  for (const int q_heads : {48, 64, 72}) {
    PlainAttention layer = changed(layer_of(q_heads, 8, 128), add_norms);
    layer.math.gate = OutputGate::per_head;
    if (q_heads == 48) layer.math.rotary = {32, false, 32, 1.34657F};
    if (q_heads != 48) layer.math.mask = {MaskKind::sliding, 512};
    check_real_attention(target(), "Laguna", layer);
  }
}

TEST_P(Ops, AttentionOfGemma4) {
  PlainAttention sliding = changed(layer_of(32, 16, 256), add_norms);
  sliding.v_norm = PlainNorm{.epsilon = 1e-6F};
  sliding.math.mask = {MaskKind::sliding, 1024};
  check_real_attention(target(), "sliding", sliding);
  for (const int kv_heads : {4, 2}) {
    PlainAttention full = changed(layer_of(8 * kv_heads, kv_heads, 512), add_norms);
    full.v_norm = sliding.v_norm;
    full.math.rotary.pairs = 64;
    full.math.kv_source = KvSource::v_from_k;
    full.fp8 = kv_heads == 2;
    check_real_attention(target(), full.fp8 ? "full, in fp8" : "full", full);
  }
}

TEST_P(Ops, AttentionOfQwen35) {
  PlainAttention layer = changed(layer_of(24, 4, 256), add_norms);
  layer.math.rotary = {32, false, 32};
  layer.math.gate = OutputGate::after_query;
  layer.math.sigmoid_gate = true;
  check_real_attention(target(), "27B", layer);
}

TEST_P(Ops, AttentionOfScout) {
  PlainAttention chunked = layer_of(40, 8, 128);
  PlainAttention global = chunked;
  chunked.q_norm = chunked.k_norm = PlainNorm{.epsilon = 1e-5F};
  chunked.math.norm_after_rotary = true;
  chunked.math.rotary = {.pairs = 64, .adjacent = true};
  chunked.math.mask = {MaskKind::chunked, 2048};
  check_real_attention(target(), "chunked", chunked);
  global.math.rotary = {};
  global.math.temperature_period = 128;
  global.math.temperature_gain = 0.1F;
  check_real_attention(target(), "global", global);
}

}  // namespace
}  // namespace nibble::testing
