#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>
#include <tuple>

namespace nibble {

// How often a draft is accepted if those before it were, with later ones counting for more.
class Acceptance {
 public:
  // `memory` is about the number of drafts that count.
  void observe(bool accepted, double memory) {
    const double kept = 1 - 1 / memory;
    accepted_ = accepted_ * kept + (accepted ? 1 : 0);
    tried_ = tried_ * kept + 1;
  }

  double rate(double prior) const { return (accepted_ + kPriorWeight * prior) / (tried_ + kPriorWeight); }

 private:
  static constexpr double kPriorWeight = 2;

  double accepted_ = 0;
  double tried_ = 0;
};

// What a sequence could have in the next step.
struct DraftOffer {
  int drafts = 0;
  double acceptance = 0;
};

// Chooses the number of drafts that gives the most tokens a second, from the times of earlier steps of like size.
//
// It climbs from no drafts, a size at a time, for as long as the next might pay. Now and then it tries a neighbour of
// the best, which renews the times, and is how a drafter that was failing gets another chance.
class DraftPolicy {
 public:
  // `depth` is the mean length of the sequences.
  int choose(std::span<const DraftOffer> offers, int depth, int most);
  // For a step that only decoded. `drafts` is of all its sequences.
  void record(int sequences, int drafts, int depth, double seconds);

 private:
  // The least of the last few, as a GPU spends the first two steps of a shape on making its graph.
  struct Timing {
    std::array<double, 4> seconds{};
    size_t count = 0;
  };
  using Size = std::tuple<int, int, int>;

  static Size size_of(int sequences, int drafts, int depth);
  std::optional<double> seconds_for(const Size& size) const;
  int probe(int best, int most);

  std::map<Size, Timing> timings_;
  int since_probe_ = 0;
  int idle_patience_ = 0;  // steps between probes while nothing is drafted
  size_t probes_ = 0;
};

}  // namespace nibble
