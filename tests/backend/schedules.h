#pragma once

#include <algorithm>
#include <map>
#include <vector>

// How sequences pass through the ops that remember them.
namespace nibble::testing {

struct Chunk {
  int sequence = 0;
  int rows = 0;
  int drafts = 0;  // among them
};

// The chunks of each step.
using Schedule = std::vector<std::vector<Chunk>>;

// Prompts of awkward lengths, alone and among decoding sequences, and steps with and without drafts that recur at new
// positions.
inline Schedule mixed_schedule() {
  Schedule steps = {
      {{0, 1}}, {{0, 1}}, {{1, 17}}, {{0, 1}, {1, 1}}, {{1, 1}, {2, 130}, {0, 1}, {3, 7}}, {{2, 64}, {3, 33}, {4, 16}},
      {{2, 1}}};
  steps.insert(steps.end(), 3, {{4, 1}, {3, 1}, {2, 1}, {1, 1}, {0, 1}});
  steps.push_back({{0, 2}, {2, 3}, {5, 1}});
  steps.push_back({{3, 1}});
  steps.insert(steps.end(), 3, {{2, 5, 4}, {0, 1}, {3, 7, 3}});
  steps.insert(steps.end(), {{{2, 2, 1}}, {{1, 34, 32}, {5, 20}, {4, 1}}, {{1, 1}, {2, 1}}});
  return steps;
}

inline Schedule long_schedule(int length) {
  Schedule steps = {{{1, 5}}};
  for (int left = length; left > 0; left -= 600) steps.push_back({{0, std::min(left, 600)}});
  steps.insert(steps.end(), {{{0, 1}}, {{0, 1}}, {{1, 1}, {0, 1}}, {{0, 3}, {1, 20}}, {{1, 1}}, {{0, 1}}, {{0, 8, 7}}});
  return steps;
}

inline Schedule crowded_schedule(int sequences) {
  Schedule steps(5);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    steps[0].push_back({sequence, 1 + sequence * 7 % 19});
    for (int step = 1; step < 4; ++step) steps[step].push_back({(sequence + step) % sequences, 1});
    steps[4].push_back({sequence, 1 + sequence % 4, sequence % 4});
  }
  return steps;
}

inline int most_rows(const Schedule& schedule) {
  int most = 0;
  for (const std::vector<Chunk>& chunks : schedule) {
    int rows = 0;
    for (const Chunk& chunk : chunks) rows += chunk.rows;
    most = std::max(most, rows);
  }
  return most;
}

inline std::map<int, int> lengths_of(const Schedule& schedule) {
  std::map<int, int> lengths;
  for (const std::vector<Chunk>& chunks : schedule) {
    for (const Chunk& chunk : chunks) lengths[chunk.sequence] += chunk.rows;
  }
  return lengths;
}

}  // namespace nibble::testing
