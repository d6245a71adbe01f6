#pragma once

#include "backend/cpu/kernels/float_tile.h"
#include "backend/cpu/kernels/rows.h"

// The gated delta rule and Mamba-2. A vector's lanes are columns of the state, so nothing is summed across lanes.
namespace nibble::cpu::NIBBLE_ISA {

inline void convolve(const float* const* inputs, int taps, const float* filters, int64_t filter_stride,
                     const float* bias, float* results, int count) {
  for (int at = 0; at < count; at += kLanes) {
    const int left = count - at;
    Floats sum = bias == nullptr ? Floats{} : load_up_to(bias + at, left);
    for (int tap = 0; tap < taps; ++tap) {
      sum = multiply_add(load_up_to(filters + tap * filter_stride + at, left), load_up_to(inputs[tap] + at, left), sum);
    }
    store_up_to(results + at, left, times_sigmoid(sum, sum));
  }
}

NIBBLE_INLINE float* state_at(const StateChunk& chunk, int row, int col) {
  const auto column = static_cast<unsigned>(col);
  return chunk.state[column / kTileColumns] + row * kTileColumns + column % kTileColumns;
}

// The sum over the rows of factors[row] * value(row), in several chains that overlap.
template <class Value>
NIBBLE_INLINE Floats sum_down(const float* factors, int rows, const Value& value) {
  Floats sums[4] = {};
  for (int row = 0; row < rows; row += 4) {
    NIBBLE_UNROLL
    for (int chain = 0; chain < 4; ++chain) {
      sums[chain] = multiply_add(splat(factors[row + chain]), value(row + chain), sums[chain]);
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

inline void recur(StateChunk& chunk, int token) {
  const float* key = chunk.keys[token];
  const int rows = chunk.key_stride;
  const int width = chunk.tiles * kTileColumns;
  const Floats decay = exponential(splat(chunk.log_decays[token]));
  for (int col = 0; col < width; col += kLanes) {
    float* column = state_at(chunk, 0, col);
    const float* next = state_at(chunk, 0, smaller(col + kTileColumns, width - 1));
    const auto held = [&](int row) { return load<Floats>(column + row * kTileColumns); };
    auto update = load<Floats>(&chunk.values[token][col]);
    if (chunk.delta) update -= decay * sum_down(key, rows, held);
    update *= chunk.strengths[token];
    store(&chunk.values[token][col], sum_down(chunk.keys[kChunkTokens + token], rows, [&](int row) {
      __builtin_prefetch(next + row * kTileColumns);
      const Floats value = multiply_add(splat(key[row]), update, decay * held(row));
      store(column + row * kTileColumns, value);
      return value;
    }));
  }
}

// Calls take(row, col, sums) for each vector of left [rows, depth] times right(k, col). Rows come in fours.
template <class Right, class Take>
NIBBLE_INLINE void multiply_small(const float* left, int stride, int rows, int depth, int width, const Right& right,
                                  const Take& take) {
  constexpr int kRows = 4;
  const auto pass = [&](int col, auto vectors) {
    for (int first = 0; first < rows; first += kRows) {
      FloatTile<kRows, vectors> tile;
      tile.add_products(left + first * stride, stride, depth,
                        [&](int k, int vector) { return load<Floats>(right(k, col + vector * kLanes)); });
      tile.for_each([&](int row, int lane, Floats sums) { take(first + row, col + lane, sums); });
    }
  };
  constexpr int kVectors = kFloatTileVectors<kRows>;
  int col = 0;
  for (; col + kVectors * kLanes <= width; col += kVectors * kLanes) pass(col, std::integral_constant<int, kVectors>{});
  for (; col < width; col += kLanes) pass(col, std::integral_constant<int, 1>{});
}

// With G the running sum of the log decays and D[i, j] = exp(G[i] - G[j]) for j <= i:
//   U[i] = strength[i] (V[i] - exp(G[i]) K[i] S - the sum over j < i of (K K' * D)[i, j] U[j]); Mamba has only V
//   Y = exp(G) Q S + (Q K' * D) U
//   S = exp(G[last]) S + K' (D[last] U)
inline void recur_chunk(StateChunk& chunk) {
  constexpr int kTokens = kChunkTokens;
  const int dims = chunk.key_stride;
  const int width = chunk.tiles * kTileColumns;
  alignas(kCacheLine) float running[kTokens];
  alignas(kCacheLine) float decays[kTokens][kTokens];
  alignas(kCacheLine) float from_start[kTokens];
  alignas(kCacheLine) float keys_down[kMaxStateKeyDim][kTokens];
  alignas(kCacheLine) float pairs[2 * kTokens][kTokens];
  alignas(kCacheLine) float recalled[2 * kTokens][kMaxStateValueDim];
  for (int token = 0; token < kTokens; ++token) {
    running[token] = (token == 0 ? 0 : running[token - 1]) + chunk.log_decays[token];
    for (int dim = 0; dim < dims; ++dim) keys_down[dim][token] = chunk.keys[token][dim];
  }
  for (int col = 0; col < kTokens; col += kLanes) {
    const auto earlier = load<Floats>(running + col);
    store(from_start + col, exponential(earlier));
    for (int token = 0; token < kTokens; ++token) {
      store(&decays[token][col], lane_numbers() + col <= token ? exponential(running[token] - earlier) : Floats{});
    }
  }

  const int first = chunk.delta ? 0 : kTokens;
  multiply_small(
      chunk.keys[first], kMaxStateKeyDim, 2 * kTokens - first, dims, kTokens,
      [&](int dim, int col) { return &keys_down[dim][col]; },
      [&](int row, int col, Floats sums) {
        store(&pairs[first + row][col], sums * load<Floats>(&decays[row % kTokens][col]));
      });
  multiply_small(
      chunk.keys[first], kMaxStateKeyDim, 2 * kTokens - first, dims, width,
      [&](int dim, int col) { return state_at(chunk, dim, col); },
      [&](int row, int col, Floats sums) { store(&recalled[first + row][col], sums * from_start[row % kTokens]); });

  // U takes the place of K S.
  for (int token = 0; token < kTokens; ++token) {
    for (int col = 0; col < width; col += kLanes) {
      auto update = load<Floats>(&chunk.values[token][col]);
      if (chunk.delta) update -= load<Floats>(&recalled[token][col]);
      for (int earlier = 0; earlier < token && chunk.delta; ++earlier) {
        update = multiply_add(splat(-pairs[token][earlier]), load<Floats>(&recalled[earlier][col]), update);
      }
      store(&recalled[token][col], update * chunk.strengths[token]);
    }
  }
  const auto updates = [&](int token, int col) { return &recalled[token][col]; };
  multiply_small(pairs[kTokens], kTokens, kTokens, kTokens, width, updates, [&](int token, int col, Floats sums) {
    store(&chunk.values[token][col], sums + load<Floats>(&recalled[kTokens + token][col]));
  });
  for (int token = 0; token < kTokens; ++token) {
    for (int col = 0; col < width; ++col) recalled[token][col] *= decays[kTokens - 1][token];
  }
  multiply_small(keys_down[0], kTokens, dims, kTokens, width, updates, [&](int dim, int col, Floats sums) {
    float* held = state_at(chunk, dim, col);
    store(held, multiply_add(splat(from_start[kTokens - 1]), load<Floats>(held), sums));
  });
}

}  // namespace nibble::cpu::NIBBLE_ISA
