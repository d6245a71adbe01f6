#include <algorithm>
#include <optional>

#include "backend/cuda/executable.h"
#include "backend/cuda/kernels/loading.h"
#include "backend/cuda/matrix_loader.h"
#include "backend/cuda/module.h"

namespace nibble::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(const BackendOptions& options, ForEach for_each)
      : options_(options), for_each_(for_each), costs_(options.precision), gpu_(options.gpu) {
    // Before the memory is planned, as NCCL takes some.
    if (options.comm != nullptr) all_reduce_ = connect_ranks(gpu_, *options.comm);
  }

  ~CudaBackend() override { cudaSetDevice(options_.gpu); }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  std::string name() const override { return gpu_.name(); }
  const DeviceCosts& costs() const override { return costs_; }

  DeviceMemory memory() const override {
    gpu_.select();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking about memory");
    return {static_cast<int64_t>(total), static_cast<int64_t>(free), gpu_.integrated()};
  }

  double measure_read_bandwidth() override {
    constexpr const char* kDoing = "measuring bandwidth";
    constexpr int64_t kMaxBytes = int64_t{4} << 30;
    constexpr int kPasses = 4;
    const int64_t bytes = std::min(memory().free / 2, kMaxBytes);
    const DeviceBytes data = allocate_device(bytes);
    check(cudaMemsetAsync(data.get(), 0x5A, bytes, gpu_.stream()), kDoing);
    const Event start = make_event(cudaEventDefault);
    const Event end = make_event(cudaEventDefault);
    read_through(gpu_.launcher(), data.get(), bytes);
    check(cudaEventRecord(start.get(), gpu_.stream()), kDoing);
    for (int pass = 0; pass < kPasses; ++pass) read_through(gpu_.launcher(), data.get(), bytes);
    check(cudaEventRecord(end.get(), gpu_.stream()), kDoing);
    gpu_.wait();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), kDoing);
    return kPasses * static_cast<double>(bytes) / milliseconds * 1000;
  }

  std::vector<const Matrix*> load_matrices(std::span<const MatrixLoad> loads) override {
    gpu_.select();
    if (!loader_) loader_.emplace(gpu_, costs_, *options_.pool, for_each_);
    std::vector<const Matrix*> matrices;
    for (std::unique_ptr<GpuMatrix>& matrix : loader_->load(loads)) {
      matrices.push_back(matrices_.emplace_back(std::move(matrix)).get());
    }
    return matrices;
  }

  void allocate_pool(const PoolShape& pool) override {
    finish_loading();
    pool_shape_ = pool;
    pool_ = gpu_.allocate(pool.bytes());
  }

  void allocate_host_pages(int pages) override {
    host_pages_ = std::make_unique<HostPages>(gpu_, pool_shape_, pool_, pages);
  }

  std::unique_ptr<Executable> compile(Program program, std::span<const Matrix* const> matrices,
                                      const StepLimits& limits) override {
    finish_loading();
    // A tower runs on one rank, which must not wait for the others.
    const bool alone = !program.merge_ops.empty();
    return make_executable(
        {gpu_, costs_, options_.precision, options_.graphs && !alone, alone ? nullptr : all_reduce_.get(), pool_shape_,
         pool_, host_pages_.get(), options_.pool->size()},
        std::move(program), matrices, limits);
  }

 private:
  // The loader's memory is in no plan.
  void finish_loading() {
    gpu_.select();
    loader_.reset();
  }

  BackendOptions options_;
  ForEach for_each_;
  Costs costs_;
  Gpu gpu_;
  std::vector<std::unique_ptr<GpuMatrix>> matrices_;
  std::optional<MatrixLoader> loader_;
  std::unique_ptr<AllReduce> all_reduce_;
  PoolShape pool_shape_;
  std::byte* pool_ = nullptr;
  std::unique_ptr<HostPages> host_pages_;
};

std::unique_ptr<Backend> open(const BackendOptions& options, ForEach for_each) {
  return std::make_unique<CudaBackend>(options, for_each);
}

}  // namespace
}  // namespace nibble::cuda

extern "C" __attribute__((visibility("default"))) const nibble::cuda::Module nibble_cuda_module = {
    NIBBLE_CUDA_MODULE_VERSION, nibble::cuda::count_gpus, nibble::cuda::open};
