#include "backend/cuda/offload/host_product.h"

#include <algorithm>

#include "backend/cuda/offload/lines.h"

namespace nibble::cuda {

std::vector<TileProduct*> supported_tile_products() {
  std::vector<TileProduct*> products = {multiply_tile_portable};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) products.push_back(multiply_tile_avx2);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    products.push_back(multiply_tile_avx512);
  }
#endif
  return products;
}

void arrange_input(const MatrixView& matrix, const float* input, float factor, float* arranged) {
  with_codes(matrix.layout.codes, [&]<CodeKind kCodes> {
    static constexpr std::array kColumns = Lines<kCodes>::columns();
    for (int first = 0; first < matrix.cols; first += unit_cols(kCodes)) {
      for (const int within : kColumns) {
        const int col = matrix.column_order == nullptr ? first + within : matrix.column_order[first + within];
        *arranged++ = col >= 0 && col < matrix.inputs ? input[col] * factor : 0;
      }
    }
  });
}

TileResults multiply_tile(const MatrixView& matrix, int tile, std::span<const float* const> inputs,
                          TileProduct* product) {
  TileResults results = product(matrix, tile, inputs);
  for (int at = 0; at < std::min(kTileRows, matrix.rows - tile * kTileRows); ++at) {
    const int row = tile * kTileRows + at;
    const float scale = (matrix.row_scales == nullptr ? 1 : matrix.row_scales[row]) * matrix.global_scale;
    const float bias = matrix.bias == nullptr ? 0 : matrix.bias[row];
    for (size_t input = 0; input < inputs.size(); ++input) results[input][at] = results[input][at] * scale + bias;
  }
  return results;
}

}  // namespace nibble::cuda
