#include "backend/cuda/ops/pooler.h"

#include "backend/cuda/kernels/rows.h"

namespace nibble::cuda {

Pooler::Pooler(Gpu& gpu, AllReduce* all_reduce, int width, int max_rows)
    : gpu_(gpu),
      all_reduce_(all_reduce),
      row_bytes_(width * int64_t{sizeof(float)}),
      results_(gpu.allocate(max_rows * row_bytes_)),
      fetched_(allocate_pinned(max_rows * row_bytes_)) {}

void Pooler::run(const PoolOp& op, const Storage& storage, const UploadedStep& step) {
  if (step.outputs == 0) return;
  pool_rows(gpu_.launcher(),
            {storage.buffers[op.input], op, step.view, step.output_rows, reinterpret_cast<float*>(results_)},
            step.outputs);
}

void Pooler::fetch(int64_t rows) {
  constexpr const char* kFetching = "fetching pooled rows";
  fetched_bytes_ = rows * row_bytes_;
  check(cudaMemcpyAsync(fetched_.get(), results_, fetched_bytes_, cudaMemcpyDeviceToHost, gpu_.stream()), kFetching);
  check(cudaEventRecord(done_.get(), gpu_.stream()), kFetching);
}

StepOutput Pooler::output() {
  await(done_, all_reduce_);
  return {.pooled = {reinterpret_cast<const float*>(fetched_.get()), fetched_bytes_ / sizeof(float)}};
}

}  // namespace nibble::cuda
