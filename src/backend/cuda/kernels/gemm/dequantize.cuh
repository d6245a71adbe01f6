#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/gemm/formats.h"

// Reading packed weights: one at a time for the plain kernels, and a warp's operand at a time for the tensor cores.
namespace nibble::cuda {

__device__ __forceinline__ float from_e8m0(uint32_t bits) {
  return bits == 0 ? 0x1p-127F : __uint_as_float(bits << 23);
}

__device__ __forceinline__ float scale_at(ScaleKind kind, const std::byte* scales, int64_t index) {
  switch (kind) {
    case ScaleKind::f16: return from_f16(as<uint16_t>(scales + 2 * index));
    case ScaleKind::bf16: return low_bf16(as<uint16_t>(scales + 2 * index));
    case ScaleKind::f32: return as<float>(scales + 4 * index);
    case ScaleKind::e8m0: return from_e8m0(as<uint8_t>(scales + index));
    case ScaleKind::e4m3: return from_e4m3(as<uint8_t>(scales + index));
    case ScaleKind::none: break;
  }
  return 1;
}

// The part of a weight's scale that is the same along its row.
__device__ __forceinline__ float row_scale(const MatrixView& matrix, int row) {
  return matrix.row_scales == nullptr ? matrix.global_scale : matrix.row_scales[row] * matrix.global_scale;
}

__device__ __forceinline__ float code_value(const MatrixView& matrix, uint32_t code, int zero) {
  switch (matrix.layout.codes) {
    case CodeKind::int4:
    case CodeKind::int8: return static_cast<float>(static_cast<int>(code) - zero);
    case CodeKind::fp4: return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
    case CodeKind::table4: return matrix.table[code];
    case CodeKind::fp8: return from_e4m3(code);
    case CodeKind::bf16: return low_bf16(code);
    case CodeKind::f16: return from_f16(code);
    case CodeKind::f32: break;
  }
  return __uint_as_float(code);
}

// Exact, but for row_scale().
__device__ __forceinline__ float weight_at(const MatrixView& matrix, int row, int col) {
  const UnitLayout layout = matrix.layout;
  const int cols = unit_cols(layout.codes);
  const std::byte* unit = matrix.unit(row / kTileRows, col / cols);
  const FragmentPlace place = fragment_place(row % kTileRows, col % cols);
  const uint32_t word = as<uint32_t>(unit + word_offset(place.lane, code_word(layout.codes, place)));
  const int entry = col % cols * layout.groups / cols * kTileRows + row % kTileRows;
  const int zero = layout.has_zeros ? as<uint8_t>(unit + layout.zeros_at + entry) : middle_code(layout.codes);
  return code_value(matrix, extract_code(layout.codes, place, word), zero) *
         scale_at(layout.scales, unit + unit_code_bytes(layout.codes), entry);
}

// What a lane needs to read the units of one matrix, worked out ahead so that the inner loop has no branch.
struct LaneDecoding {
  int groups = 0;
  uint32_t table_entry = 0;  // in bf16, for the other lanes to ask for
  int zeros_at = 0;          // of the lane's two rows in group 0, or 0 if there are none
  // Any scale becomes a float in the same way: move it to the top of a word, shift it back down to float32's exponent
  // field, dragging its sign along, mask, and multiply away the difference in exponent bias.
  int scale_size = 0;
  int scale_word_at = 0;
  int top_shift = 0;
  int exponent_shift = 0;
  uint32_t mask = 0;
  uint32_t constant = 0;
  float rebias = 1;

  __device__ __forceinline__ explicit LaneDecoding(const MatrixView& matrix) {
    const UnitLayout layout = matrix.layout;
    const int row = lane_index() / 4 * 2;
    groups = layout.groups;
    if (matrix.table != nullptr) table_entry = to_bf16(matrix.table[lane_index() % 16]);
    if (layout.has_zeros) zeros_at = layout.zeros_at + row;
    scale_size = scale_bytes(layout.scales);
    if (scale_size != 0) scale_word_at = unit_code_bytes(layout.codes) + row * scale_size / 4 * 4;
    top_shift = 8 * (4 - scale_size - row * scale_size % 4) % 32;
    switch (layout.scales) {
      case ScaleKind::none: constant = __float_as_uint(1); break;
      case ScaleKind::f16: set_fields(3, 0x8FFFE000, 0x1p112F); break;
      case ScaleKind::bf16: set_fields(0, 0xFFFF0000, 1); break;
      case ScaleKind::f32: set_fields(0, 0xFFFFFFFF, 1); break;
      case ScaleKind::e8m0: set_fields(1, 0x7F800000, 1); break;
      case ScaleKind::e4m3: set_fields(4, 0x87F00000, 0x1p120F); break;
    }
  }

  __device__ __forceinline__ float2 scales(const std::byte* unit, int group) const {
    const std::byte* word = unit + scale_word_at + group * kTileRows * scale_size;
    const auto widen = [&](uint32_t top) {
      return __uint_as_float(mask_and_flip(static_cast<int32_t>(top) >> exponent_shift, mask, constant)) * rebias;
    };
    return {widen(as<uint32_t>(word) << top_shift),
            widen(as<uint32_t>(word + (scale_size & 4)) << (top_shift - 8 * (scale_size & 3)))};
  }

 private:
  __device__ __forceinline__ void set_fields(int shift, uint32_t bits, float factor) {
    exponent_shift = shift;
    mask = bits;
    rebias = factor;
  }
};

// A lane's view of a unit in shared memory. Loops over steps and groups must be unrolled.
template <class F>
class UnitReader {
 public:
  __device__ __forceinline__ UnitReader(const std::byte* unit, const LaneDecoding& decoding)
      : unit_(unit), decoding_(decoding) {
    fetch(0);
  }

  // Those of the lane's two rows.
  __device__ __forceinline__ float2 scales(int group) const {
    if constexpr (!F::kScaled) {
      return {1, 1};
    } else if constexpr (F::kScales == ScaleKind::none) {
      return decoding_.scales(unit_, stored_group(group));
    } else {
      const uint32_t pair = bf16_scales(group);
      return {low_bf16(pair), high_bf16(pair)};
    }
  }

  __device__ __forceinline__ uint32_t bf16_scales(int group) const {
    if constexpr (F::kScales == ScaleKind::none) {
      const float2 pair = scales(group);
      return pack_bf16(pair.x, pair.y);
    } else {
      const uint32_t bytes = as<uint16_t>(unit_ + F::kCodeBytes + group * kTileRows + lane_index() / 4 * 2);
      if constexpr (F::kScales == ScaleKind::e8m0) return __byte_perm(bytes, 0, 0x4140) << 7;
      return widen_e4m3_pair(bytes, false);
    }
  }

  // Minus the zero point of the lane's first or second row, twice, in the units of that row's operands.
  __device__ __forceinline__ uint32_t negated_zero(int group, int row) const {
    const uint32_t zeros = zero_bytes(group);
    if (row == 0) return __byte_perm(zeros, 0x80, 0x4040);
    if constexpr (F::kSecondRowShift == 0) return __byte_perm(zeros, 0x80, 0x4141);
    return __byte_perm(zeros, 0, 0x4141) * (1 << F::kSecondRowShift) + 0x80008000;
  }

  // Both of them, in the units of the first row's operands.
  __device__ __forceinline__ float2 negated_zeros(int group) const {
    const uint32_t zeros = zero_bytes(group);
    return {__uint_as_float(__byte_perm(zeros, 0x80, 0x4055)), __uint_as_float(__byte_perm(zeros, 0x80, 0x4155))};
  }

  // The A operand of a step: raw codes, as raw_exponent() describes. Steps are read in order.
  __device__ __forceinline__ void read_step(int step, uint32_t (&a)[4]) {
    if (step + 1 < F::kSteps) fetch(step + 1);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[reg] = decode(step * F::kStepWords, reg);
  }

 private:
  __device__ __forceinline__ int stored_group(int group) const {
    return static_cast<int>(static_cast<unsigned>(group * decoding_.groups) / F::kGroups);
  }

  __device__ __forceinline__ uint32_t zero_bytes(int group) const {
    return decoding_.zeros_at != 0 ? as<uint16_t>(unit_ + decoding_.zeros_at + stored_group(group) * kTileRows)
                                   : middle_code(F::kCodes) * 0x0101;
  }

  // Loads the words that a step needs and no earlier step did.
  __device__ __forceinline__ void fetch(int step) {
#pragma unroll
    for (int word = step * F::kStepWords; word < (step + 1) * F::kStepWords; ++word) {
      if (word % 4 != 0) continue;
      const uint4 chunk = as<uint4>(unit_ + word_offset(lane_index(), word));
      words_[word] = chunk.x;
      words_[word + 1] = chunk.y;
      words_[word + 2] = chunk.z;
      words_[word + 3] = chunk.w;
    }
  }

  // See place_code() for where the bits are.
  __device__ __forceinline__ uint32_t decode(int first_word, int reg) const {
    const uint32_t word = words_[first_word + reg * F::kStepWords / 4];
    if constexpr (F::kCodes == CodeKind::int4) {
      return word >> (reg / 2 * 8) & (reg % 2 == 0 ? 0x000F000F : 0x00F000F0);
    } else if constexpr (F::kCodes == CodeKind::int8) {
      return __byte_perm(word, 0, reg % 2 == 0 ? 0x4240 : 0x4341);
    } else if constexpr (F::kCodes == CodeKind::fp4) {
      if (reg < 3) return word << (3 * reg) & 0x81C081C0;
      return mask_and_flip(word << 1, 0x80008000, mask_and_flip(word >> 5, 0x01000100, word >> 4 & 0x00C000C0));
    } else if constexpr (F::kCodes == CodeKind::table4) {
      // A shuffle reads five bits of the lane number, and the fifth does not matter.
      return __byte_perm(__shfl_sync(kAllLanes, decoding_.table_entry, static_cast<int>(word >> (4 * reg))),
                         __shfl_sync(kAllLanes, decoding_.table_entry, static_cast<int>(word >> (4 * reg + 16))),
                         0x5410);
    } else if constexpr (F::kCodes == CodeKind::fp8) {
      return raw_odd_e4m3(reg % 2 == 0 ? word << 8 : word);
    } else if constexpr (F::kCodes == CodeKind::f16) {
      return pack_bf16(from_f16(word), from_f16(word >> 16));
    } else if constexpr (F::kCodes == CodeKind::f32) {
      return pack_bf16(__uint_as_float(word), __uint_as_float(words_[first_word + 2 * reg + 1]));
    } else {
      return word;
    }
  }

  const std::byte* unit_;
  const LaneDecoding& decoding_;
  uint32_t words_[F::kSteps * F::kStepWords];
};

}  // namespace nibble::cuda
