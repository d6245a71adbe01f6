#pragma once

#include "backend/cpu/kernels/integer_product.h"

// The integer product for one token, which only waits for memory. A core reads several runs of memory faster than one,
// so slabs that lie far apart take turns, a few cache lines at a time. The bits are those of multiply_quantized().
namespace nibble::cpu::NIBBLE_ISA {

// A core has only so many reads on their way, and the runs share them.
inline constexpr int kStreamPrefetchDistance = 256;

template <CodeKind Kind>
[[gnu::flatten]] void multiply_streams(const Weights& weights, const SlabSet& slabs, const std::byte* inputs, int block,
                                       float* products) {
  using Tile = IntegerTile<Kind, 1>;
  constexpr int kTileRows = Tile::kVectors * kLanes;
  constexpr int kTiles = kSlabRows / kTileRows;
  const int64_t apart = slabs.step * weights.slab_bytes;
  const auto for_each_slab = [&](const std::byte* in_first, const auto& take) {
#pragma GCC unroll 1
    for (int slab = 0; slab < slabs.count; ++slab) take(slab, in_first + slab * apart);
  };
  alignas(kCacheLine) float scales[kMaxStreams][kSlabRows];
  Tile tiles[kMaxStreams][kTiles];
  const std::byte* group = weights.data + slabs.first * weights.slab_bytes;
  for (const std::byte* end = group + weights.slab_bytes; group < end; group += weights.group_bytes) {
    for_each_slab(group, [&](int slab, const std::byte* own) {
      prefetch_group_header(weights, own, kStreamPrefetchDistance);
      load_integer_scales(weights, own, scales[slab]);
    });
    for (const std::byte* codes = group + weights.codes_offset; codes < group + weights.group_bytes;) {
      const std::byte* header = inputs;
      inputs += sizeof(BlockHeader);
      for_each_slab(group + weights.zeros_offset, [&](int slab, const std::byte* zeros) {
        for (int tile = 0; tile < kTiles; ++tile) {
          tiles[slab][tile].start(header, weights.has_zeros ? zeros + tile * kTileRows : nullptr);
        }
      });
      for (int col = 0; col < block; col += kStepColumns, inputs += kStepColumns, codes += kStepBytes<Kind>) {
        for_each_slab(codes, [&](int slab, const std::byte* own) {
          const std::byte* ahead = own + kStreamPrefetchDistance;
          NIBBLE_UNROLL
          for (int tile = 0; tile < kTiles; ++tile) {
            prefetch<kStepBytes<Kind> / kTiles>(ahead);
            NIBBLE_UNROLL
            for (int quad = 0; quad < kStepColumns / 4; quad += kQuads) {
              tiles[slab][tile].add_quads(own, quad, tile * kTileRows, inputs);
            }
          }
        });
      }
      for (int slab = 0; slab < slabs.count; ++slab) {
        for (int row = 0; row < kSlabRows; row += kTileRows) {
          tiles[slab][row / kTileRows].finish(header, scales[slab] + row, products + slab * kSlabRows + row);
        }
      }
    }
  }
}

inline void multiply_streamed(const Weights& weights, const SlabSet& slabs, const InputForm& form,
                              const std::byte* tile, float* products) {
  std::memset(products, 0, sizeof(float) * slabs.count * kSlabRows);
  auto* multiply = multiply_streams<CodeKind::int4>;
  if (weights.codes == CodeKind::int8) multiply = multiply_streams<CodeKind::int8>;
  if (weights.codes == CodeKind::fp4) multiply = multiply_streams<CodeKind::fp4>;
  multiply(weights, slabs, tile, form.block, products);
  for (int index = 0; index < slabs.count; ++index) {
    add_outliers(weights, slabs[index], tile + outlier_offset(form, 0, 1), products + index * kSlabRows);
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
