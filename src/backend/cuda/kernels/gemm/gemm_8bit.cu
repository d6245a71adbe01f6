#include "backend/cuda/kernels/gemm/gemm_mma.cuh"
#include "backend/cuda/kernels/gemm/gemm_wgmma.cuh"

// The product of quantized rows with weights of the same codes, FP8 or int8, at twice the rate of bf16.
namespace nibble::cuda {
namespace {

// A step is two of the layout's. The codes that a lane holds of 16 columns are not neighbours, as this instruction
// takes them to be, so quantize_input() puts the input's columns in the same order.
template <class SumType, bool kHasUnitScales>
class ByteReader {
 public:
  using Sum = SumType;
  static constexpr int kSteps = 4;
  static constexpr bool kScalesSums = kHasUnitScales;

  __device__ __forceinline__ ByteReader(const StageCursor& cursor, const ItemWeights& weights, int half) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      words_[step] = as<uint4>(staged_unit(cursor, weights, half) + word_offset(lane_index(), 4 * step));
    }
  }

  __device__ __forceinline__ void read_step(int step, uint32_t (&a)[4]) const {
    constexpr uint32_t kToSigned = std::is_integral_v<Sum> ? 0x80808080 : 0;
    const uint4 words = words_[step];
    a[0] = __byte_perm(words.x, words.y, 0x6420) ^ kToSigned;
    a[1] = __byte_perm(words.x, words.y, 0x7531) ^ kToSigned;
    a[2] = __byte_perm(words.z, words.w, 0x6420) ^ kToSigned;
    a[3] = __byte_perm(words.z, words.w, 0x7531) ^ kToSigned;
  }

  template <class Sums>
  __device__ __forceinline__ static void multiply(Sums& sums, const uint32_t (&a)[4], uint64_t b) {
    wgmma_bytes(sums, a, b);
  }

  __device__ __forceinline__ static void multiply(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    mma_bytes(sums, a, b0, b1);
  }

 private:
  uint4 words_[kSteps];
};

template <class Reader>
__global__ void __launch_bounds__(kGemmThreads, 1) mma_8bit_kernel(const __grid_constant__ GemmArgs args) {
  constexpr int kRows = 64;
  run_mma_gemm<kRows, typename Reader::Sum>(args, [](const ItemWeights& weights, StageCursor& cursor, auto& sums) {
    multiply_by_mma<kRows, Reader>(weights, cursor, sums);
  });
}

template <class Reader>
auto kernel_for(bool wgmma) {
  return wgmma ? gemm_wgmma_kernel<128, Reader> : mma_8bit_kernel<Reader>;
}

}  // namespace

void launch_gemm_8bit(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape) {
  const UnitLayout& layout = args.product.matrices.views[0].layout;
  const bool wgmma = tile_rows == 128;
  launcher.launch(layout.codes == CodeKind::int8     ? kernel_for<ByteReader<int32_t, false>>(wgmma)
                  : layout.scales == ScaleKind::none ? kernel_for<ByteReader<float, false>>(wgmma)
                                                     : kernel_for<ByteReader<float, true>>(wgmma),
                  shape, args);
}

}  // namespace nibble::cuda
