#include <algorithm>
#include <cstring>

#include "backend/cuda/offload/lines.h"

// Compiled once for each instruction set, which gives NIBBLE_TILE_PRODUCT and NIBBLE_TILE_LANES.
namespace nibble::cuda {
namespace {

constexpr int kLanes = NIBBLE_TILE_LANES;
constexpr int kRowPairs = kTileRows / 2;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <CodeKind kCodes, int kRows>
class TileSums {
 public:
  TileSums(const MatrixView& matrix, std::span<const float* const> inputs) : matrix_(matrix) {
    for (size_t row = 0; row < kRows; ++row) inputs_[row] = inputs[std::min(row, inputs.size() - 1)];
  }

  TileResults multiply(int tile) {
    for (int index = 0; index < matrix_.units_per_tile(); ++index) {
      const std::byte* unit = matrix_.unit(tile, index);
      if constexpr (L::kBothRows) read_groups(unit);
      for (int pair = 0; pair < kRowPairs; ++pair) {
        matrix_.layout.groups == 1 ? add_pair<true>(unit, index, pair) : add_pair<false>(unit, index, pair);
      }
    }
    TileResults results{};
    for (int row = 0; row < kRows; ++row) {
      for (int at = 0; at < kTileRows; ++at) results[row][at] = total(row, at);
    }
    return results;
  }

 private:
  using L = Lines<kCodes>;
  using GroupValues = std::array<std::array<float, kTileRows>, kColumnMultiple / kStepCols>;
  static constexpr int kSides = L::kBothRows ? 2 : 1;
  static constexpr bool kInteger = kCodes == CodeKind::int4 || kCodes == CodeKind::int8;

  template <class Vector>
  static Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  template <class Narrow>
  static Words widen(const std::byte* from) {
    return __builtin_convertvector(load<Narrow>(from), Words);
  }
  static Floats whole(Words words) { return __builtin_convertvector(reinterpret_cast<Integers>(words), Floats); }

  // It makes no subnormal float, which some processors take a hundred times as long to multiply.
  template <int kExponentBits, int kMantissaBits>
  static Floats small_floats(Words bits) {
    constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
    constexpr int kSignAt = kExponentBits + kMantissaBits;
    const Words size = bits & ((1U << kSignAt) - 1);
    const auto tiny = reinterpret_cast<Words>(whole(size) * (1.0F / (1 << (kBias - 1 + kMantissaBits))));
    const Words normal = (size << (23 - kMantissaBits)) + ((127U - kBias) << 23);
    return reinterpret_cast<Floats>((size < 1U << kMantissaBits ? tiny : normal) | bits >> kSignAt << 31);
  }

  Floats read_scales(const std::byte* scales, int first) const {
    switch (matrix_.layout.scales) {
      case ScaleKind::f16: return small_floats<5, 10>(widen<Halves>(scales + 2 * first));
      case ScaleKind::bf16: return reinterpret_cast<Floats>(widen<Halves>(scales + 2 * first) << 16);
      case ScaleKind::f32: return load<Floats>(scales + 4 * first);
      case ScaleKind::e8m0: return reinterpret_cast<Floats>(widen<Bytes>(scales + first) << 23);
      case ScaleKind::e4m3: return small_floats<4, 3>(widen<Bytes>(scales + first));
      case ScaleKind::none: break;
    }
    return Floats{} + 1.0F;
  }

  void read_groups(const std::byte* unit) {
    const UnitLayout& layout = matrix_.layout;
    for (int first = 0; first < layout.groups * kTileRows; first += kLanes) {
      const Floats scales = read_scales(unit + unit_code_bytes(kCodes), first);
      std::memcpy(&scales_[first / kTileRows][first % kTileRows], &scales, sizeof scales);
      if constexpr (kInteger) {
        const Floats zeros = layout.has_zeros ? whole(widen<Bytes>(unit + layout.zeros_at + first))
                                              : Floats{} + static_cast<float>(middle_code(kCodes));
        std::memcpy(&zeros_[first / kTileRows][first % kTileRows], &zeros, sizeof zeros);
      }
    }
  }

  // For each word of a line, the value of its group.
  template <bool kOneGroup>
  Floats spread(const GroupValues& values, int chunk, int row) const {
    if constexpr (kOneGroup) return values[0][row] - Floats{};
    Floats vector{};
    Words words{};
    for (int lane = 0; lane < kLanes; ++lane) words[lane] = lane % 4;
    for (int word = 0; word < 4; word += words_per_step(kCodes)) {
      const int group = L::place(chunk, 0, word).step * matrix_.layout.groups / (kColumnMultiple / kStepCols);
      vector = words >= static_cast<uint32_t>(word) ? values[group][row] - Floats{} : vector;
    }
    return vector;
  }

  Floats decode(Words words, FragmentPlace place, int side) const {
    place.reg += side;
    const Words codes = extract_code(kCodes, place, words);
    if constexpr (kInteger) return whole(codes);
    if constexpr (kCodes == CodeKind::fp4) return small_floats<2, 1>(codes);
    if constexpr (kCodes == CodeKind::fp8) return small_floats<4, 3>(codes);
    if constexpr (kCodes == CodeKind::f16) return small_floats<5, 10>(codes);
    auto values = reinterpret_cast<Floats>(kCodes == CodeKind::bf16 ? codes << 16 : codes);
    for (int lane = 0; kCodes == CodeKind::table4 && lane < kLanes; ++lane) values[lane] = matrix_.table[codes[lane]];
    return values;
  }

  template <bool kOneGroup>
  void add_pair(const std::byte* unit, int index, int pair) {
    constexpr int kBytesAhead = 4096;
#pragma GCC unroll 2
    for (int chunk = 0; chunk < L::kChunks; ++chunk) {
      const std::byte* line = unit + word_offset(4 * pair, 4 * chunk);
      __builtin_prefetch(line + kBytesAhead);
      for (int first = 0; first < kLineWords; first += kLanes) {
        const auto words = load<Words>(line + 4 * first);
#pragma GCC unroll 2
        for (int side = 0; side < kSides; ++side) {
          const Floats zeros = kInteger ? spread<kOneGroup>(zeros_, chunk, 2 * pair + side) : Floats{};
          Floats sums[kRows] = {};
#pragma GCC unroll 4
          for (int field = 0; field < L::kFields; ++field) {
            const Floats weights = decode(words, L::place(0, field, 0), side) - zeros;
            const int at = index * kColumnMultiple + (chunk * L::kFields + field) * kLineWords + first;
            for (int row = 0; row < kRows; ++row) sums[row] += weights * load<Floats>(inputs_[row] + at);
          }
          const Floats scales = L::kBothRows ? spread<kOneGroup>(scales_, chunk, 2 * pair + side) : Floats{} + 1.0F;
          for (int row = 0; row < kRows; ++row) sums_[pair][side][row] += sums[row] * scales;
        }
      }
    }
  }

  float total(int row, int tile_row) const {
    const Floats sums = sums_[tile_row / 2][tile_row % kSides][row];
    std::array<float, 4> by_word{};
    for (int lane = 0; lane < kLanes; ++lane) by_word[lane % 4] += sums[lane];
    float sum = 0;
    for (int word = 0; word < 4; ++word) {
      if (L::kBothRows || L::place(0, 0, word).row() == tile_row % 2) sum += by_word[word];
    }
    return sum;
  }

  Floats sums_[kRowPairs][kSides][kRows] = {};
  GroupValues scales_;
  GroupValues zeros_;
  const MatrixView& matrix_;
  std::array<const float*, kRows> inputs_{};
};

}  // namespace

// Flattened, so that no inline function with these instructions can stand in for another file's copy.
[[gnu::flatten]] TileResults NIBBLE_TILE_PRODUCT(const MatrixView& matrix, int tile,
                                                 std::span<const float* const> inputs) {
  return with_codes(matrix.layout.codes, [&]<CodeKind kCodes> {
    if (inputs.size() == 1) return TileSums<kCodes, 1>(matrix, inputs).multiply(tile);
    return TileSums<kCodes, kMaxHostRows>(matrix, inputs).multiply(tile);
  });
}

}  // namespace nibble::cuda
