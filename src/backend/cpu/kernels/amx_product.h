#pragma once

#include "backend/cpu/kernels/integer_product.h"

// Integer products on Intel's matrix unit, for many tokens. They give the same bits as the AVX-512 ones.
//
// A tile register holds 16 rows of 64 bytes. `Unit` has the instructions, so that tests can put an emulation there.
namespace nibble::cpu::avx512 {

extern const Kernels kKernels;

inline constexpr int kUnitRows = 16;
inline constexpr int kUnitColumns = 64;
inline constexpr int kQuadBytes = 4 * kSlabRows;
static_assert(kUnitRows == kPaddedTokens && kSlabVectors == 4);

inline InputForm amx_input_form(const Weights& weights, int tokens, bool may_round) {
  InputForm form = kKernels.input_form(weights, tokens, may_round);
  if (form.type != InputType::int8 || form.block % kUnitColumns != 0 || tokens < kUnitRows) return form;
  form.type = InputType::int8_rows;
  // An odd number of lines spreads the tokens over the cache's sets.
  form.token_bytes = ((form.token_bytes + kCacheLine - 1) / kCacheLine | 1) * kCacheLine;
  return form;
}

inline void amx_prepare(const float* values, const InputForm& form, std::byte* tile, int token, int tile_tokens) {
  if (form.type != InputType::int8_rows) return kKernels.prepare(values, form, tile, token, tile_tokens);
  std::byte* row = tile + token * form.token_bytes;
  std::byte* header = row + form.cols;
  OutlierList outliers(values, form, row + block_bytes(form));
  for (int64_t col = 0; col < form.cols; col += form.block, header += sizeof(BlockHeader)) {
    store(header, quantize_block(values + col, form, outliers, row + col, kStepColumns));
  }
}

// The unit wants a byte for each code, as [quads, rows, 4], which is how int8 codes already lie.
template <CodeKind Kind>
const std::byte* unpack_block(const std::byte* codes, int block, std::byte* unpacked) {
  const std::byte* ahead = codes + kPrefetchDistance;
  for (int step = 0; step < block / kStepColumns; ++step) {
    prefetch<kStepBytes<Kind>>(ahead);
    if constexpr (Kind == CodeKind::int8) continue;
    NIBBLE_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      for (int row = 0; row < kSlabRows; row += kLanes) {
        store(unpacked + (4 * step + quad) * kQuadBytes + 4 * row,
              load_quads<Kind>(codes + step * kStepBytes<Kind>, quad, row));
      }
    }
  }
  return Kind == CodeKind::int8 ? codes : unpacked;
}

// Writes int32 [kUnitRows tokens, kSlabRows]. Registers 0 to 3 hold the sums, 4 the inputs, and 5 to 7 weights.
template <class Unit>
NIBBLE_INLINE void sum_block(const std::byte* inputs, const InputForm& form, const std::byte* weights, int32_t* sums) {
  const auto for_each_register = [](const auto& body) {
    body(std::integral_constant<int, 0>{});
    body(std::integral_constant<int, 1>{});
    body(std::integral_constant<int, 2>{});
    body(std::integral_constant<int, 3>{});
  };
  for_each_register([](auto part) { Unit::template zero<part>(); });
  for (int col = 0; col < form.block; col += kUnitColumns) {
    Unit::template load<4>(inputs + col, form.token_bytes);
    for_each_register([&](auto part) {
      constexpr int kWeights = 5 + part % 3;
      Unit::template load<kWeights>(weights + col / 4 * kQuadBytes + part * sizeof(Words), kQuadBytes);
      Unit::template add_signed_by_unsigned<part, 4, kWeights>();
    });
  }
  for_each_register([&](auto part) { Unit::template store<part>(sums + part * kLanes, kSlabRows * sizeof(int32_t)); });
}

// One token's part of IntegerTile::start and finish.
NIBBLE_INLINE void add_block_sums(const int32_t* sums, BlockHeader header, const std::byte* zeros, const float* scales,
                                  float* products) {
  NIBBLE_UNROLL
  for (int row = 0; row < kSlabRows; row += kLanes) {
    const Ints offset = zeros == nullptr ? splat(header.offset) : load_u8(zeros + row) * header.offset;
    const Floats sum = to_floats(load<Ints>(sums + row) + offset);
    store(products + row, multiply_add(sum, load<Floats>(scales + row) * header.scale, load<Floats>(products + row)));
  }
}

template <class Unit>
void amx_multiply(const Weights& weights, int64_t slab, const InputForm& form, const std::byte* inputs, int tokens,
                  float* products) {
  if (form.type != InputType::int8_rows) return kKernels.multiply(weights, slab, form, inputs, tokens, products);
  auto* unpack = unpack_block<CodeKind::int4>;
  if (weights.codes == CodeKind::int8) unpack = unpack_block<CodeKind::int8>;
  if (weights.codes == CodeKind::fp4) unpack = unpack_block<CodeKind::fp4>;
  const int64_t code_bytes = (weights.group_bytes - weights.codes_offset) / (weights.group / form.block);

  alignas(kCacheLine) std::byte unpacked[kMaxBlock * kSlabRows];
  alignas(kCacheLine) int32_t sums[kUnitRows * kSlabRows];
  alignas(kCacheLine) float scales[kSlabRows];
  std::memset(products, 0, sizeof(float) * tokens * kSlabRows);
  const std::byte* headers = inputs + form.cols;
  const std::byte* group = weights.data + slab * weights.slab_bytes;
  Unit::start();
  for (const std::byte* end = group + weights.slab_bytes; group < end; group += weights.group_bytes) {
    load_integer_scales(weights, group, scales);
    const std::byte* zeros = weights.has_zeros ? group + weights.zeros_offset : nullptr;
    for (const std::byte* codes = group + weights.codes_offset; codes < group + weights.group_bytes;
         codes += code_bytes) {
      const std::byte* bytes = unpack(codes, form.block, unpacked);
      for (int token = 0; token < tokens; ++token) {
        const int64_t offset = token * form.token_bytes;
        if (token % kUnitRows == 0) sum_block<Unit>(inputs + offset, form, bytes, sums);
        add_block_sums(sums + token % kUnitRows * kSlabRows, load<BlockHeader>(headers + offset), zeros, scales,
                       products + token * kSlabRows);
      }
      inputs += form.block;
      headers += sizeof(BlockHeader);
    }
  }
  Unit::stop();
  // Each token's list follows its last header.
  for (int token = 0; token < tokens; ++token) {
    add_outliers(weights, slab, headers + token * form.token_bytes, products + token * kSlabRows);
  }
}

template <class Unit>
Kernels with_matrix_unit() {
  Kernels kernels = kKernels;
  kernels.name = "amx";
  kernels.input_form = amx_input_form;
  kernels.prepare = amx_prepare;
  kernels.multiply = amx_multiply<Unit>;
  return kernels;
}

}  // namespace nibble::cpu::avx512
