#include "backend/cuda/kernels/gemm/dequantize.cuh"
#include "backend/cuda/kernels/loading.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;

struct RepackArgs {
  StoredRows stored;
  MatrixView matrix;
};

// Two neighbouring codes, from an even column.
__device__ __forceinline__ uint2 stored_pair(const std::byte* codes, int bits, int64_t index) {
  const std::byte* at = codes + index * bits / 8;
  if (bits == 32) return as<uint2>(at);
  const uint32_t both = bits == 4 ? as<uint8_t>(at) : bits == 8 ? as<uint16_t>(at) : as<uint32_t>(at);
  return {both & ((1U << bits) - 1), both >> bits};
}

// A block takes a unit, and each of its warps a step.
__global__ void __launch_bounds__(kThreads) repack_kernel(const __grid_constant__ RepackArgs args) {
  await_earlier_kernels();
  const StoredRows& stored = args.stored;
  const MatrixView& matrix = args.matrix;
  const UnitLayout layout = matrix.layout;
  const int tile = static_cast<int>(blockIdx.x) / matrix.units_per_tile();
  const int index = static_cast<int>(blockIdx.x) % matrix.units_per_tile();
  std::byte* unit = matrix.unit(stored.first_row / kTileRows + tile, index);
  const auto stored_row = [&](int row) { return int64_t{min(tile * kTileRows + row, stored.rows - 1)}; };

  uint32_t word = 0;
  for (int reg = 0; reg < 4; ++reg) {
    FragmentPlace place{.step = warp_index(), .lane = lane_index(), .reg = reg};
    const uint2 pair =
        stored_pair(stored.codes, code_bits(layout.codes),
                    stored_row(place.row()) * matrix.cols + index * unit_cols(layout.codes) + place.col());
    for (; place.half != 2; ++place.half) {
      word |= place_code(layout.codes, place, place.half == 0 ? pair.x : pair.y);
      if ((2 * reg + place.half + 1) * code_bits(layout.codes) % 32 != 0) continue;
      as<uint32_t>(unit + word_offset(place.lane, code_word(layout.codes, place))) = word;
      word = 0;
    }
  }

  const int entry = thread_index();
  if (entry >= layout.groups * kTileRows) return;
  const int group = stored.groups == 1 ? 0 : index * layout.groups + entry / kTileRows;
  const int64_t source = stored_row(entry % kTileRows) * stored.groups + group;
  const int size = scale_bytes(layout.scales);
  for (int i = 0; i < size; ++i) {
    unit[unit_code_bytes(layout.codes) + entry * size + i] = stored.scales[source * size + i];
  }
  if (layout.has_zeros) unit[layout.zeros_at + entry] = stored.zeros[source];
  if (matrix.row_scales != nullptr && index == 0) {
    matrix.row_scales[stored.first_row + tile * kTileRows + entry] = scale_at(stored.scale_kind, stored.scales, source);
  }
}

struct ReadArgs {
  uint4* chunks = nullptr;
  int64_t count = 0;
};

__global__ void __launch_bounds__(kThreads) read_kernel(const __grid_constant__ ReadArgs args) {
  await_earlier_kernels();
  uint32_t seen = 0;
#pragma unroll 8
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < args.count; index += gridDim.x * kThreads) {
    const uint4 chunk = __ldcg(args.chunks + index);
    seen += chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  // The compiler would drop loads that nothing depends on.
  if (seen == 0x9E3779B9) atomicAdd(&args.chunks->x, 0);
}

}  // namespace

void repack(Launcher& launcher, const StoredRows& stored, const MatrixView& matrix) {
  const int units = divide_up(stored.rows, kTileRows) * matrix.units_per_tile();
  launcher.launch(repack_kernel, {dim3(units), unit_cols(matrix.layout.codes) / kStepCols * kWarpLanes},
                  RepackArgs{stored, matrix});
}

int code_architecture() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(read_kernel)),
        "looking for code that suits the GPU");
  return attributes.ptxVersion;
}

void read_through(Launcher& launcher, std::byte* data, int64_t bytes) {
  launcher.launch(read_kernel, {dim3(8 * launcher.limits().multiprocessors), kThreads},
                  ReadArgs{reinterpret_cast<uint4*>(data), bytes / kChunkBytes});
}

}  // namespace nibble::cuda
