#include "engine/speculation/draft_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace nibble {
namespace {

constexpr size_t kMinTimings = 3;
constexpr double kHopedCost = 1.04;  // of a size that has not been timed, over the one below
constexpr double kMinGain = 1.02;    // for which a draft is worth its row
constexpr int kMinPatience = 4;
constexpr int kMaxPatience = 128;
constexpr int kDepthUnit = 2048;

}  // namespace

// Sizes that count as one differ by at most a quarter.
DraftPolicy::Size DraftPolicy::size_of(int sequences, int drafts, int depth) {
  const auto grade = [](double value) { return static_cast<int>(std::ceil(3 * std::log2(value) - 1e-9)); };
  return {grade(sequences), grade(1 + static_cast<double>(drafts) / sequences),
          static_cast<int>(std::bit_width(static_cast<unsigned>(depth / kDepthUnit)))};
}

void DraftPolicy::record(int sequences, int drafts, int depth, double seconds) {
  Timing& timing = timings_[size_of(sequences, drafts, depth)];
  timing.seconds[timing.count++ % timing.seconds.size()] = seconds;
}

std::optional<double> DraftPolicy::seconds_for(const Size& size) const {
  const auto found = timings_.find(size);
  if (found == timings_.end() || found->second.count < kMinTimings) return std::nullopt;
  const Timing& timing = found->second;
  return std::ranges::min(std::span(timing.seconds).first(std::min(timing.count, timing.seconds.size())));
}

int DraftPolicy::choose(std::span<const DraftOffer> offers, int depth, int most) {
  const auto sequences = static_cast<int>(offers.size());
  Size size = size_of(sequences, 0, depth);
  const std::optional<double> plain = seconds_for(size);
  if (!plain) return 0;
  double seconds = *plain;
  double tokens = sequences;
  double best_rate = tokens / seconds;
  int best = 0;
  bool timed = true;
  for (int count = 1, drafts = 0; count <= most; ++count) {
    for (const DraftOffer& offer : offers) {
      if (offer.drafts < count) continue;
      ++drafts;
      tokens += std::pow(offer.acceptance, count);
    }
    if (const Size next = size_of(sequences, drafts, depth); next != size) {
      if (!timed) break;
      size = next;
      timed = seconds_for(size).has_value();
      seconds = seconds_for(size).value_or(seconds * kHopedCost);
    }
    if (tokens / seconds < best_rate * kMinGain) continue;
    best_rate = tokens / seconds;
    best = count;
  }
  return probe(best, most);
}

int DraftPolicy::probe(int best, int most) {
  if (best != 0) idle_patience_ = 0;
  if (++since_probe_ < (best == 0 ? std::max(idle_patience_, kMinPatience) : kMaxPatience)) return best;
  since_probe_ = 0;
  if (best != 0) return std::array{std::min(best + 1, most), best - 1, 0}[probes_++ % 3];
  idle_patience_ = std::clamp(4 * idle_patience_, 4 * kMinPatience, kMaxPatience);
  return std::min(1, most);
}

}  // namespace nibble
