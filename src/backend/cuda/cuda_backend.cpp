#include <algorithm>
#include <optional>

#include "backend/cuda/graphs.h"
#include "backend/cuda/kernels/loading.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/matrix_loader.h"
#include "backend/cuda/module.h"
#include "backend/cuda/ops/all_reduce.h"
#include "backend/cuda/ops/lm_head.h"
#include "backend/cuda/ops/moe.h"
#include "backend/resource_owner.h"
#include "base/numbers.h"

namespace nibble::cuda {
namespace {

// What reserve() makes.
struct Workspace {
  WorkShape shape;
  StepUploader steps;
  Matmul matmul;
  Moe moe;
  LmHead head;
  ScratchArea queries;
  uint32_t* attention_counters;

  Workspace(Gpu& gpu, Precision precision, const WorkShape& work, const ScratchSizes& sizes)
      : shape(work),
        steps(gpu, work.limits.cache_groups, sizes.step),
        matmul(gpu, precision, sizes),
        moe(gpu, precision, matmul, sizes),
        head(gpu, matmul, work.limits.output_rows, sizes.logits),
        queries(gpu, sizes.queries),
        attention_counters(reinterpret_cast<uint32_t*>(gpu.allocate_zeros(kAttentionCounters * sizeof(uint32_t)))) {}
};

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

  bool draws_tokens() const override { return true; }

  DeviceMemory memory() const override {
    gpu_.select();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking about memory");
    return {static_cast<int64_t>(total), static_cast<int64_t>(free)};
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

  void reserve(const WorkShape& work) override {
    gpu_.select();
    loader_.reset();
    work_.emplace(gpu_, options_.precision, work, costs_.scratch_sizes(work));
  }

  std::vector<const Matrix*> load_matrices(std::span<const MatrixLoad> loads) override {
    gpu_.select();
    if (!loader_) loader_.emplace(gpu_, costs_, *options_.pool, for_each_);
    std::vector<const Matrix*> matrices;
    for (std::unique_ptr<GpuMatrix>& matrix : loader_->load(loads)) {
      matrices.push_back(resources_.keep(std::move(matrix)));
    }
    return matrices;
  }

  const Vector* load_vector(std::span<const float> values) override {
    gpu_.select();
    GpuVector* vector = resources_.keep(std::make_unique<GpuVector>());
    vector->values = gpu_.upload(values);
    return vector;
  }

  const ExpertSet* group_experts(std::span<const Expert> experts) override {
    gpu_.select();
    return resources_.keep(make_expert_set(gpu_, experts));
  }

  KvCache* make_cache(const CacheShape& shape, int pages, const CacheScales& scales) override {
    gpu_.select();
    GpuCache* cache = resources_.keep(std::make_unique<GpuCache>());
    std::byte* data = gpu_.allocate(pages * costs_.page_bytes(shape));
    cache->view = shape.fp8 ? CacheView{data, CacheType::fp8, shape.group, scales.key, scales.value}
                            : CacheView{data, plain() ? CacheType::float32 : CacheType::bf16, shape.group};
    return cache;
  }

  Buffer* make_buffer(const BufferShape& shape) override {
    gpu_.select();
    GpuBuffer* buffer = resources_.keep(std::make_unique<GpuBuffer>());
    buffer->rows = {gpu_.allocate_zeros(costs_.buffer_bytes(shape, work_->shape.limits.tokens)),
                    row_stride(shape.width), shape.float32 || plain()};
    return buffer;
  }

  void run(const Step& step, FunctionRef<void()> ops) override {
    gpu_.select();
    loader_.reset();
    own_rows_ = static_cast<int>(step.tokens.size());
    own_outputs_ = step.output_rows.size();
    const StepLimits& most = work_->shape.limits;
    const bool only_decodes = std::ssize(step.sequences) == own_rows_ && std::ssize(step.output_rows) == own_rows_;
    if (!only_decodes || !options_.graphs || (all_reduce_ && !all_reduce_->can_be_recorded())) {
      step_ = work_->steps.upload(step, own_rows_);
      ops();
    } else {
      const int padded = std::min({graph_rows(own_rows_), most.tokens, most.sequences, most.output_rows});
      step_ = work_->steps.upload(step, std::max(padded, own_rows_));
      graphs_.run(gpu_.stream(), {rows(), step_.view.least_splits}, ops);
    }
    if (!step.draws.empty()) work_->head.draw(step_.draws, static_cast<int>(own_outputs_));
  }

  void embed(const EmbedOp& op) override {
    embed_rows(gpu_.launcher(), {on_gpu(op.table).view, step_.tokens, op.first_token, op.scale, rows_of(op.output)},
               rows());
  }

  void project(const ProjectOp& op) override {
    std::vector<const Operand*> operands;
    for (const Matrix* matrix : op.matrices) operands.push_back(&on_gpu(matrix));
    const ProductOutput output{rows_of(op.output), op.accumulate ? OutputMode::accumulate : OutputMode::store};
    work_->matmul.side_by_side({{rows_of(op.input), view_of(op.norm)}, output, rows()}, operands);
  }

  void gated(const GatedOp& op) override {
    const ProductOutput output{.rows = rows_of(op.output), .gating = gating_of(op.activation)};
    work_->matmul.gated({{rows_of(op.input), view_of(op.norm)}, output, rows()}, on_gpu(op.gate), on_gpu(op.up),
                        can_pair(on_gpu(op.gate), on_gpu(op.up)));
  }

  void attend(const AttentionOp& op) override {
    const Attention attention{
        .math = op.math,
        .step = step_.view,
        .cache = static_cast<const GpuCache*>(op.cache)->view,
        .projected = rows_of(op.projected),
        .q_norm = view_of(op.q_norm),
        .k_norm = view_of(op.k_norm),
        .v_norm = view_of(op.v_norm),
        .frequencies = values_of(op.frequencies),
        .sinks = values_of(op.sinks),
        .queries = work_->matmul.activations(work_->queries, rows(), op.math.q_heads * head_stride(op.math.head_dim)),
        .output = rows_of(op.output)};
    Launcher& launcher = gpu_.launcher();
    if (plain() || step_.view.prompts != 0) prepare_heads(launcher, attention, plain());
    if (plain()) return attend_plain(launcher, attention);
    if (step_.view.decoding != 0) {
      attend_decode(launcher, attention, work_->matmul.partial_sums(), work_->attention_counters);
    }
    if (step_.view.prompts != 0) attend_prefill(launcher, attention);
  }

  void experts(const ExpertsOp& op) override { work_->moe.run(op, step_.tokens, rows()); }

  void add(const AddOp& op) override {
    const int run_width = op.norm && op.norm_width != 0 ? op.norm_width : op.width;
    add_rows(gpu_.launcher(),
             {rows_of(op.input), view_of(op.norm), op.width, run_width, rows_of(op.output), op.accumulate, op.scale},
             rows());
  }

  void modulate(const ModulateOp& op) override {
    const Rows factors = rows_of(op.factors).from_column(op.first_factor);
    modulate_rows(gpu_.launcher(), {rows_of(op.values), factors, op.width, gating_of(op.activation)}, rows());
  }

  void all_reduce(const AllReduceOp& op) override {
    if (all_reduce_) all_reduce_->sum(rows_of(op.values), rows(), op.width);
  }

  void logits(const LogitsOp& op) override { work_->head.run(op, step_); }

  std::span<const BestToken> best_tokens() override {
    gpu_.select();
    return work_->head.best_tokens(own_outputs_);
  }

  std::span<const float> all_logits() override {
    gpu_.select();
    return work_->head.all_logits(own_outputs_);
  }

  std::vector<float> read_buffer(const Buffer& buffer, int width) override {
    gpu_.select();
    const Rows& from = rows_of(&buffer);
    const size_t size = from.element_bytes();
    std::vector<float> values(size_t{1} * own_rows_ * width);
    std::vector<uint16_t> narrow(from.float32 ? 0 : values.size());
    void* to = from.float32 ? static_cast<void*>(values.data()) : narrow.data();
    check(cudaMemcpy2DAsync(to, width * size, from.data, from.stride * size, width * size, own_rows_,
                            cudaMemcpyDeviceToHost, gpu_.stream()),
          "reading a buffer");
    gpu_.wait();
    std::ranges::transform(narrow, values.begin(), bf16_to_float);
    return values;
  }

 private:
  bool plain() const { return options_.precision == Precision::float32; }
  int rows() const { return step_.view.rows; }

  BackendOptions options_;
  ForEach for_each_;
  Costs costs_;
  Gpu gpu_;
  ResourceOwner resources_;
  std::optional<MatrixLoader> loader_;
  std::optional<Workspace> work_;
  std::unique_ptr<AllReduce> all_reduce_;
  Graphs graphs_;  // after all_reduce_: NCCL cannot close while a graph holds its launches
  UploadedStep step_;
  // The step's own, without padding.
  int own_rows_ = 0;
  size_t own_outputs_ = 0;
};

std::unique_ptr<Backend> open(const BackendOptions& options, ForEach for_each) {
  return std::make_unique<CudaBackend>(options, for_each);
}

}  // namespace
}  // namespace nibble::cuda

extern "C" __attribute__((visibility("default"))) const nibble::cuda::Module nibble_cuda_module = {
    NIBBLE_CUDA_MODULE_VERSION, nibble::cuda::count_gpus, nibble::cuda::open};
