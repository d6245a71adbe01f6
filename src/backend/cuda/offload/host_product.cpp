#include "backend/cuda/offload/host_product.h"

#include <algorithm>

#include "backend/cuda/offload/lines.h"

namespace nibble::cuda {

std::vector<TileKernels> supported_tile_kernels() {
  std::vector<TileKernels> kernels = {tile_kernels_portable()};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(tile_kernels_avx2());
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    kernels.push_back(tile_kernels_avx512());
  }
#endif
  return kernels;
}

void arrange_input(const MatrixView& matrix, const float* input, float factor, float* arranged) {
  with_codes(matrix.layout.codes, [&]<CodeKind kCodes> {
    static constexpr std::array kColumns = Lines<kCodes>::columns();
    for (int first = 0; first < matrix.cols; first += unit_cols(kCodes)) {
      if (matrix.column_order == nullptr && first + unit_cols(kCodes) <= matrix.inputs) {
#pragma GCC unroll 128
        for (const int within : kColumns) *arranged++ = input[first + within] * factor;
        continue;
      }
      for (const int within : kColumns) {
        const int col = matrix.column_order == nullptr ? first + within : matrix.column_order[first + within];
        *arranged++ = col >= 0 && col < matrix.inputs ? input[col] * factor : 0;
      }
    }
  });
}

std::vector<int32_t> columns_of_inputs(const MatrixView& matrix) {
  if (matrix.column_order == nullptr) return {};
  std::vector<int32_t> columns(matrix.inputs);
  for (int col = 0; col < matrix.cols; ++col) {
    if (const int input = matrix.column_order[col]; input >= 0 && input < matrix.inputs) columns[input] = col;
  }
  return columns;
}

void arrange_part(const MatrixView& matrix, std::span<const int32_t> column_of_input, int first,
                  std::span<const float> values, float* arranged) {
  with_codes(matrix.layout.codes, [&]<CodeKind kCodes> {
    static constexpr std::array kPlaces = Lines<kCodes>::places();
    for (int input = first; input < std::min(first + static_cast<int>(values.size()), matrix.inputs); ++input) {
      const int col = column_of_input.empty() ? input : column_of_input[input];
      float* unit = arranged + int64_t{col / unit_cols(kCodes)} * kColumnMultiple;
      for (const int place : kPlaces[col % unit_cols(kCodes)]) unit[place] = values[input - first];
    }
  });
}

}  // namespace nibble::cuda
