#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/pages.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) stage_pages_kernel(const __grid_constant__ StagedPages args) {
  begin_kernel();
  const int64_t at = (int64_t{blockIdx.x} * kThreads + thread_index()) * kChunkBytes;
  if (at >= args.slot_bytes) return;
  auto& slot = as<uint4>(args.pool + blockIdx.y * args.plane_bytes + args.pages[blockIdx.z] * args.slot_bytes + at);
  auto& staged = as<uint4>(args.staging + (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * args.slot_bytes + at);
  if (args.gathers) {
    staged = slot;
  } else {
    slot = staged;
  }
}

}  // namespace

void stage_pages(Launcher& launcher, const StagedPages& staged, int pages, int planes) {
  const auto blocks = static_cast<unsigned>(divide_up<int64_t>(staged.slot_bytes, kThreads * kChunkBytes));
  launcher.launch(stage_pages_kernel, {dim3(blocks, planes, pages), kThreads}, staged);
}

}  // namespace nibble::cuda
