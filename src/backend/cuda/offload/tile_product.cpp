#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "backend/cuda/offload/lines.h"

// Compiled once for each instruction set, which gives NIBBLE_TILE_KERNELS and NIBBLE_TILE_LANES.
namespace nibble::cuda {
namespace {

constexpr int kLanes = NIBBLE_TILE_LANES;
constexpr int kRowPairs = kTileRows / 2;
constexpr int kLineBytes = 4 * kLineWords;
constexpr int kUnitsAhead = 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <size_t... kLane>
constexpr Words lane_numbers(std::index_sequence<kLane...> /*lanes*/) {
  return Words{kLane...};
}
constexpr Words kLaneNumbers = lane_numbers(std::make_index_sequence<kLanes>());

// The sums of neighbouring lanes, of one vector and then the other.
template <size_t... kLane>
Floats add_neighbours(Floats first, Floats second, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(first, second, 2 * kLane...) +
         __builtin_shufflevector(first, second, 2 * kLane + 1 ...);
}

// By the lowest four bits of each index.
Floats look_up([[maybe_unused]] Floats table, [[maybe_unused]] Words indices) {
#ifdef __AVX512F__
  return _mm512_maskz_permutexvar_ps(0xFFFF, reinterpret_cast<__m512i>(indices), table);
#else
  __builtin_unreachable();
#endif
}

// Each word holds two int16 values, and its sum gains both products.
Words add_products(Words sums, Words first, Words second) {
#if defined(__AVX512VNNI__)
  return reinterpret_cast<Words>(_mm512_dpwssd_epi32(reinterpret_cast<__m512i>(sums), reinterpret_cast<__m512i>(first),
                                                     reinterpret_cast<__m512i>(second)));
#elif defined(__AVX2__)
  return sums + reinterpret_cast<Words>(
                    _mm256_madd_epi16(reinterpret_cast<__m256i>(first), reinterpret_cast<__m256i>(second)));
#else
  const auto upper = [](Words words) { return reinterpret_cast<Words>(reinterpret_cast<Integers>(words) >> 16); };
  return sums + upper(first) * upper(second) + upper(first << 16) * upper(second << 16);
#endif
}

template <class Vector>
Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Codes often straddle two cache lines, and the compiler would load them again for each field.
template <class Vector>
Vector load_once(const void* from) {
  auto vector = load<Vector>(from);
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}

template <CodeKind kCodes, int kRows, class Input>
class TileSums {
 public:
  TileSums(const MatrixView& matrix, std::span<const Input* const> inputs) : matrix_(matrix) {
    for (size_t row = 0; row < kRows; ++row) inputs_[row] = inputs[std::min(row, inputs.size() - 1)];
    if constexpr (kLooksUp) table_ = value_of(kLaneNumbers);
  }

  TileResults multiply(int tile, const std::byte* next) {
    const int units = matrix_.units_per_tile();
    const int bytes = matrix_.layout.bytes;
    const int lead = std::min(kUnitsAhead, units);
    for (int index = 0; index < units; ++index) {
      const std::byte* unit = matrix_.unit(tile, index);
      const std::byte* ahead = index + lead < units ? unit + lead * bytes : next + (index + lead - units) * bytes;
      for (int at = unit_code_bytes(kCodes); at < bytes; at += kLineBytes) __builtin_prefetch(ahead + at);
      if constexpr (L::kBothRows) read_groups(unit, index);
      matrix_.layout.groups == 1 ? add_unit<true>(unit, index, ahead) : add_unit<false>(unit, index, ahead);
    }
    return results(tile * kTileRows);
  }

 private:
  using L = Lines<kCodes>;
  using GroupValues = std::array<std::array<float, kTileRows>, kColumnMultiple / kStepCols>;
  static constexpr int kSides = L::kBothRows ? 2 : 1;
  static constexpr bool kInteger = kCodes == CodeKind::int4 || kCodes == CodeKind::int8;
  static constexpr bool kRounded = std::is_same_v<Input, RoundedUnit>;
  // One vector holds the values of all the codes.
  static constexpr bool kLooksUp = !kRounded && kLanes == 1 << 4 && L::kBits == 4;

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

  void read_groups(const std::byte* unit, [[maybe_unused]] int index) {
    const UnitLayout& layout = matrix_.layout;
    for (int first = 0; first < layout.groups * kTileRows; first += kLanes) {
      Floats scales = read_scales(unit + unit_code_bytes(kCodes), first);
      if constexpr (kRounded && kRows == 1) scales *= inputs_[0][index].scale;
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
#pragma GCC unroll 4
    for (int word = 0; word < 4; word += words_per_step(kCodes)) {
      const int group = L::place(chunk, 0, word).step * matrix_.layout.groups / (kColumnMultiple / kStepCols);
      vector = kLaneNumbers % 4 >= static_cast<uint32_t>(word) ? values[group][row] - Floats{} : vector;
    }
    return vector;
  }

  Floats value_of(Words codes) const {
    if constexpr (kInteger) return whole(codes);
    if constexpr (kCodes == CodeKind::fp4) return small_floats<2, 1>(codes);
    if constexpr (kCodes == CodeKind::fp8) return small_floats<4, 3>(codes);
    if constexpr (kCodes == CodeKind::f16) return small_floats<5, 10>(codes);
    auto values = reinterpret_cast<Floats>(kCodes == CodeKind::bf16 ? codes << 16 : codes);
    for (int lane = 0; kCodes == CodeKind::table4 && lane < kLanes; ++lane) values[lane] = matrix_.table[codes[lane]];
    return values;
  }

  template <bool kOneGroup>
  Floats decode(Words words, FragmentPlace place, int side, Floats zeros) const {
    place.reg += side;
    if constexpr (!kLooksUp) return value_of(extract_code(kCodes, place, words)) - zeros;
    const Words indices =
        kCodes == CodeKind::fp4 ? extract_code(kCodes, place, words) : words >> (16 * place.half + 4 * place.reg);
    return kOneGroup ? look_up(table_ - zeros, indices) : look_up(table_, indices) - zeros;
  }

  template <bool kOneGroup>
  void add_unit(const std::byte* unit, int index, const std::byte* ahead) {
    if constexpr (kRounded) {
      constexpr int kRun = kOneGroup ? L::kChunks : 1;
#pragma GCC unroll 4
      for (int chunk = 0; chunk < L::kChunks; chunk += kRun) {
        for (int first = 0; first < kLineWords; first += kLanes) add_rounded<kRun>(unit, index, chunk, first, ahead);
      }
    } else {
      for (int pair = 0; pair < kRowPairs; ++pair) add_pair<kOneGroup>(unit, index, pair, ahead);
    }
  }

  // Some words of each line in a run of chunks that share their scales. A register's two fields go together.
  template <int kRun>
  void add_rounded(const std::byte* unit, int index, int first_chunk, int first, const std::byte* ahead) {
    constexpr int kRegisters = L::kFields / 2;  // of one row in a word
    const auto values = [&](int row, int part) {
      return load<Words>(&inputs_[row][index].pairs[(first_chunk * kRegisters + part) * kLineWords + first]);
    };
    Floats input_sums[kRows];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      Words sums{};
#pragma GCC unroll 4
      for (int part = 0; part < kRun * kRegisters; ++part) {
        sums = add_products(sums, Words{} + 0x10001, values(row, part));
      }
      input_sums[row] = whole(sums);
    }
    for (int pair = 0; pair < kRowPairs; ++pair) {
      Words sums[kSides][kRows] = {};
#pragma GCC unroll 4
      for (int chunk = 0; chunk < kRun; ++chunk) {
        if (first == 0) __builtin_prefetch(ahead + int64_t{first_chunk * kRowPairs + pair * kRun + chunk} * kLineBytes);
        const auto words = load_once<Pairs>(unit + word_offset(4 * pair, 4 * (first_chunk + chunk)) + 4 * first);
#pragma GCC unroll 4
        for (int reg = 0; reg < kSides * kRegisters; ++reg) {
          const auto codes = reinterpret_cast<Words>(words >> (reg * L::kBits) & ((1 << L::kBits) - 1));
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) {
            sums[reg % 2][row] = add_products(sums[reg % 2][row], codes, values(row, chunk * kRegisters + reg / 2));
          }
        }
      }
#pragma GCC unroll 2
      for (int side = 0; side < kSides; ++side) {
        const Floats zeros = spread < kRun != 1 > (zeros_, first_chunk, 2 * pair + side);
        const Floats scales = spread < kRun != 1 > (scales_, first_chunk, 2 * pair + side);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          sums_[pair][side][row] += (whole(sums[side][row]) - zeros * input_sums[row]) *
                                    (kRows == 1 ? scales : scales * inputs_[row][index].scale);
        }
      }
    }
  }

  template <bool kOneGroup>
  void add_pair(const std::byte* unit, int index, int pair, const std::byte* ahead) {
#pragma GCC unroll 2
    for (int chunk = 0; chunk < L::kChunks; ++chunk) {
      const std::byte* line = unit + word_offset(4 * pair, 4 * chunk);
      __builtin_prefetch(ahead + int64_t{pair * L::kChunks + chunk} * kLineBytes);
      for (int first = 0; first < kLineWords; first += kLanes) {
        const auto words = load_once<Words>(line + 4 * first);
#pragma GCC unroll 2
        for (int side = 0; side < kSides; ++side) {
          const Floats zeros = kInteger ? spread<kOneGroup>(zeros_, chunk, 2 * pair + side) : Floats{};
          Floats sums[kRows] = {};
#pragma GCC unroll 4
          for (int field = 0; field < L::kFields; ++field) {
            const Floats weights = decode<kOneGroup>(words, L::place(0, field, 0), side, zeros);
            const int at = index * kColumnMultiple + (chunk * L::kFields + field) * kLineWords + first;
#pragma GCC unroll 4
            for (int row = 0; row < kRows; ++row) sums[row] += weights * load<Floats>(inputs_[row] + at);
          }
          const Floats scales = L::kBothRows ? spread<kOneGroup>(scales_, chunk, 2 * pair + side) : Floats{} + 1.0F;
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) sums_[pair][side][row] += sums[row] * scales;
        }
      }
    }
  }

  // Of so many of the tile's rows, which share the lanes equally.
  template <int kCount>
  Floats totals(int row, int first) const {
    if constexpr (kCount > 1) {
      return add_neighbours(totals<kCount / 2>(row, first), totals<kCount / 2>(row, first + kCount / 2),
                            std::make_index_sequence<kLanes>());
    } else {
      const Floats sums = sums_[first / 2][first % kSides][row];
      if constexpr (L::kBothRows) return sums;
      return kLaneNumbers / (L::kBits / 16) % 2 == static_cast<uint32_t>(first % 2) ? sums : Floats{};
    }
  }

  TileResults results(int first_row) const {
    TileResults all{};
    for (int row = 0; row < kRows; ++row) {
      for (int first = 0; first < kTileRows; first += kLanes) {
        Floats sums = totals<kLanes>(row, first) * matrix_.global_scale;
        if (matrix_.row_scales != nullptr) sums *= load<Floats>(matrix_.row_scales + first_row + first);
        std::memcpy(&all[row][first], &sums, sizeof sums);
      }
      const int biases = matrix_.bias == nullptr ? 0 : std::min(kTileRows, matrix_.rows - first_row);
      for (int at = 0; at < biases; ++at) all[row][at] += matrix_.bias[first_row + at];
    }
    return all;
  }

  Floats sums_[kRowPairs][kSides][kRows] = {};
  Floats table_{};
  GroupValues scales_;
  GroupValues zeros_;
  const MatrixView& matrix_;
  std::array<const Input*, kRows> inputs_{};
};

// Flattened, so that no inline function with these instructions can stand in for another file's copy.
template <class Input>
[[gnu::flatten]] TileResults multiply_tile(const MatrixView& matrix, int tile, std::span<const Input* const> inputs,
                                           const std::byte* next) {
  return with_codes(matrix.layout.codes, [&]<CodeKind kCodes>() -> TileResults {
    if constexpr (std::is_same_v<Input, float> || takes_rounded_input(kCodes)) {
      if (inputs.size() == 1) return TileSums<kCodes, 1, Input>(matrix, inputs).multiply(tile, next);
      return TileSums<kCodes, kMaxHostRows, Input>(matrix, inputs).multiply(tile, next);
    }
    return {};
  });
}

[[gnu::flatten]] void round_units(const float* arranged, std::span<RoundedUnit> units) {
  constexpr float kLargest = 32767;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  for (RoundedUnit& unit : units) {
    // Compared as integers, NaN is the largest size, so it reaches the scale and from there the product.
    Words sizes = Words{} + std::bit_cast<uint32_t>(1e-30F);
    for (int at = 0; at < kColumnMultiple; at += kLanes) {
      const Words more = load<Words>(arranged + at) & 0x7FFFFFFF;
      sizes = more > sizes ? more : sizes;
    }
    uint32_t size = 0;
    for (const uint32_t one : std::bit_cast<std::array<uint32_t, kLanes>>(sizes)) size = std::max(size, one);
    unit.scale = std::bit_cast<float>(size) / kLargest;
    const float factor = 1 / unit.scale;
    const auto rounded = [&](int at) {
      return reinterpret_cast<Words>(load<Floats>(arranged + at) * factor + kRounder);
    };
    for (int at = 0; at < kColumnMultiple / 2; at += kLanes) {
      const int from = at + at / kLineWords * kLineWords;
      const Words pairs = (rounded(from) & 0xFFFF) | rounded(from + kLineWords) << 16;
      std::memcpy(&unit.pairs[at], &pairs, sizeof pairs);
    }
    arranged += kColumnMultiple;
  }
}

}  // namespace

TileKernels NIBBLE_TILE_KERNELS() { return {multiply_tile<float>, multiply_tile<RoundedUnit>, round_units}; }

}  // namespace nibble::cuda
