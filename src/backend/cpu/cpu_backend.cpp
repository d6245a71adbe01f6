#include "backend/cpu/cpu_backend.h"

#include <unistd.h>

#include <atomic>
#include <chrono>

#include "backend/cpu/executable.h"
#include "backend/cpu/ops/latent_attention.h"
#include "backend/cpu/ops/lm_head.h"
#include "backend/cpu/ops/moe.h"
#include "backend/cpu/ops/recurrent.h"
#include "backend/cpu/ops/sketch.h"
#include "base/error.h"
#include "base/os/limits.h"

namespace nibble {
namespace cpu {
namespace {

class CpuCosts final : public DeviceCosts {
 public:
  explicit CpuCosts(Precision precision) : precision_(precision) {}

  int column_multiple() const override { return kColumnMultiple; }
  CodeKind decoded_codes() const override { return precision_ == Precision::fast ? CodeKind::bf16 : CodeKind::f32; }
  int64_t matrix_bytes(const Encoding& encoding) const override { return stored_bytes(encoding); }
  int64_t page_bytes(const KvCache& cache) const override { return CpuCache::page_bytes(cache, precision_); }

  int64_t buffer_bytes(const BufferShape& shape, int tokens) const override {
    return shape.width * shape.rows(tokens) * int64_t{sizeof(float)};
  }

  int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits) const override {
    return Matmul::scratch_bytes(work, limits) + Attention::scratch_bytes(work) + Moe::scratch_bytes(work, limits) +
           LatentAttention::scratch_bytes(work, limits) + Recurrent::scratch_bytes(work, limits) +
           LmHead::scratch_bytes(work, limits) +
           (precision_ == Precision::fast ? sketch_bytes(work.vocab, work.hidden) : 0);
  }

 private:
  Precision precision_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : context_{choose_kernels(), options.pool != nullptr ? *options.pool : caller_alone_, options.precision},
        comm_(options.comm),
        costs_(options.precision) {}

  std::string name() const override {
    const int threads = context_.pool.size();
    return fmt::format("CPU ({}, {})", context_.kernels.name, counted(threads, "thread"));
  }

  const DeviceCosts& costs() const override { return costs_; }

  DeviceMemory memory() const override {
    return {.total = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE), .free = available_memory()};
  }

  // The best of several passes, as processors differ in how many streams suit them.
  double measure_read_bandwidth() override {
    constexpr int64_t kPiece = 4 << 20;
    const int64_t pieces = std::clamp<int64_t>(available_memory() / 4 / kPiece, 16, 256);
    const Memory buffer(pieces * kPiece);
    context_.pool.for_each(pieces, [&](int64_t piece, int) { std::memset(buffer.data() + piece * kPiece, 1, kPiece); });
    double best = 0;
    std::atomic<int32_t> checksum = 0;
    for (const int streams : {1, 2, 4, 8, 1, 2, 4, 8}) {
      const auto start = std::chrono::steady_clock::now();
      context_.pool.for_each(pieces, [&](int64_t piece, int) {
        checksum ^= context_.kernels.read_through(buffer.data() + piece * kPiece, kPiece, streams);
      });
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      best = std::max(best, static_cast<double>(pieces * kPiece) / time.count());
    }
    return best;
  }

  std::vector<const Matrix*> load_matrices(std::span<const MatrixLoad> loads) override {
    std::vector<const Matrix*> matrices;
    for (auto& matrix : cpu::load_matrices(loads, context_.pool)) {
      matrices.push_back(matrices_.emplace_back(std::move(matrix)).get());
    }
    return matrices;
  }

  void allocate_pool(const PoolShape& pool) override {
    pool_shape_ = pool;
    pool_ = pools_.emplace_back(pool.bytes()).data();
  }

  void allocate_host_pages(int pages) override {
    host_pages_ = Memory(pool_shape_.slot_bytes * pool_shape_.planes * pages);
  }

  std::unique_ptr<Executable> compile(Program program, std::span<const Matrix* const> matrices,
                                      const StepLimits& limits) override {
    Storage storage{.program = std::move(program), .pool_shape = pool_shape_, .pool = pool_};
    storage.host_pages = host_pages_.data();
    for (const Matrix* matrix : matrices) storage.matrices.push_back(static_cast<const CpuMatrix*>(matrix));
    return make_executable(context_, comm_, std::move(storage), limits);
  }

 private:
  ThreadPool caller_alone_{1};
  Context context_;
  Communicator* comm_;
  CpuCosts costs_;
  std::vector<std::unique_ptr<CpuMatrix>> matrices_;
  PoolShape pool_shape_;
  std::vector<Memory> pools_;
  std::byte* pool_ = nullptr;  // the last
  Memory host_pages_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> open_cpu_backend(const BackendOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options);
}

std::unique_ptr<DeviceCosts> cpu_costs(Precision precision) { return std::make_unique<cpu::CpuCosts>(precision); }

}  // namespace nibble
