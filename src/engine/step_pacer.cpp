#include "engine/step_pacer.h"

#include <algorithm>
#include <cmath>

namespace nibble {
namespace {

constexpr double kMaxStretch = 12;
constexpr double kUnnoticedSeconds = 0.04;
constexpr int kMaxCountedPrompts = 4;
constexpr int kMinRows = 64;  // fewer take about as long, and say little about the costs
constexpr int kMinRowsForEachSequence = 8;
constexpr int kUntimedRows = 256;
constexpr double kMaxRows = 1 << 20;
constexpr double kUsualEvenDepth = 16384;  // where attention costs as much as the rest

}  // namespace

int StepPacer::prompt_rows(const Load& load) const {
  // In a first burst, every step may have prompts.
  if (decoding_seconds_ == 0) return static_cast<int>(kMaxRows);
  double rows = kUntimedRows;
  if (costs_) {
    const double for_one = std::max(kMaxStretch * decoding_seconds_, kUnnoticedSeconds) - decoding_seconds_;
    const double seconds = for_one * std::clamp(load.prompts, 1, kMaxCountedPrompts);
    // Each row also attends to half of the others.
    const double first_row = costs_->row + costs_->key * load.depth;
    rows = std::min(2 * seconds / (first_row + std::sqrt(first_row * first_row + 2 * costs_->key * seconds)), kMaxRows);
  }
  return std::max({static_cast<int>(rows), kMinRows, kMinRowsForEachSequence * load.decoding});
}

void StepPacer::record(const Step& step, double seconds) {
  double rows = 0;
  double keys = 0;
  bool decodes = false;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.rows == 1 || sequence.drafts != 0) {
      decodes = true;
      continue;
    }
    rows += sequence.rows;
    keys += sequence.rows * (sequence.first_position + sequence.rows / 2.0);
  }
  if (rows == 0) {
    // A step is slow now and then, as when its graph is made, so this rises only by degrees.
    decoding_seconds_ = decoding_seconds_ == 0 ? seconds : std::min(seconds, 1.25 * decoding_seconds_);
  }
  if (rows < kMinRows) return;

  seconds = std::max(seconds - (decodes ? decoding_seconds_ : 0), seconds / 4);
  if (!costs_) {
    const double row = std::max(seconds, 1e-9) / (rows + keys / kUsualEvenDepth);
    costs_ = {row, row / kUsualEvenDepth};
    return;
  }
  // Each cost takes the blame for the error by its share of the forecast.
  const double forecast = costs_->row * rows + costs_->key * keys;
  const double error = std::clamp(seconds / forecast, 0.25, 1.5);
  const double row_share = costs_->row * rows / forecast;
  costs_ = {costs_->row * std::pow(error, row_share), costs_->key * std::pow(error, 1 - row_share)};
}

}  // namespace nibble
