#include "backend/cuda/executable.h"

#include <algorithm>
#include <array>
#include <map>

#include "backend/bind_ops.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/ops/mixers.h"
#include "backend/cuda/ops/moe.h"
#include "backend/cuda/ops/pooler.h"
#include "backend/cuda/ops/sampler.h"
#include "base/numbers.h"

namespace nibble::cuda {
namespace {

Storage allocate_storage(const Device& device, const Program& program, std::span<const Matrix* const> matrices,
                         const StepLimits& limits) {
  const bool plain = device.precision == Precision::float32;
  Storage storage{
      .pool = device.pool, .pool_shape = device.pool_shape, .first_state_table = limits.cache_groups - kStateTables};
  for (const Matrix* matrix : matrices) storage.matrices.push_back(static_cast<const GpuMatrix*>(matrix));
  for (const ProgramVector& vector : program.vectors) {
    storage.vectors.push_back(device.gpu.upload<float>(vector.values));
  }
  for (const BufferShape& shape : program.buffers) {
    storage.buffers.push_back({device.gpu.allocate_zeros(device.costs.buffer_bytes(shape, limits.tokens)),
                               row_stride(shape.width), shape.float32 || plain});
  }
  for (const KvCache& cache : program.caches) {
    const CacheType type = cache.fp8 ? CacheType::fp8 : plain ? CacheType::float32 : CacheType::bf16;
    const int64_t element_bytes = device.costs.page_bytes(cache) / page_elements(cache);
    const bool latent = cache.latent_rank != 0;
    storage.caches.push_back({device.pool + device.pool_shape.offset_of(cache), type, cache.group, cache.part_heads(),
                              static_cast<int>(device.pool_shape.slot_bytes / element_bytes), cache.key_scale,
                              latent ? cache.key_scale : cache.value_scale, latent});
  }
  return storage;
}

// Nothing here waits for the GPU but output() and read(), so that the host can stay a step ahead of it.
class CudaExecutable final : public Executable {
 public:
  CudaExecutable(const Device& device, Program program, std::span<const Matrix* const> matrices,
                 const StepLimits& limits)
      : device_(device),
        program_(std::move(program)),
        limits_(limits),
        sizes_(device.costs.scratch_sizes(work_shape(program_), limits)),
        storage_(allocate_storage(device, program_, matrices, limits)),
        ops_(program_, *this, "CUDA") {
    std::vector<ExpertLayer> host_layers;
    for (const MoeOp* moe : program_.all<MoeOp>()) {
      const ExpertSet& set = expert_sets_.try_emplace(moe, gpu_, storage_, *moe).first->second;
      if (set.in_host) host_layers.emplace_back(*moe, storage_, set.views);
    }
    if (!host_layers.empty()) {
      host_experts_ = std::make_unique<HostExperts>(gpu_, std::move(host_layers), program_.expert_cache, limits.tokens,
                                                    device.threads, device.precision);
    }
    for (const PoolOp* pool : program_.all<PoolOp>()) {
      pooler_.emplace(gpu_, device.all_reduce, pool->width, limits.output_rows);
    }
  }

  ~CudaExecutable() override { cudaSetDevice(gpu_.index()); }
  CudaExecutable(const CudaExecutable&) = delete;
  CudaExecutable& operator=(const CudaExecutable&) = delete;

  bool asynchronous() const override { return true; }

  void forward(const Step& step) override {
    gpu_.select();
    if (device_.host_pages != nullptr) device_.host_pages->save(step);
    // The upload comes between these and the ops, which would otherwise start early and read the pages too soon.
    for (const PageCopy& copy : step.copies) copy_page(copy);
    if (device_.host_pages != nullptr) device_.host_pages->load(step);
    own_rows_ = static_cast<int>(step.tokens.size());
    host_step_ = &step;
    sampler_.begin_step();
    matmul_.begin_step();
    const auto launch_all = [&] {
      ops_.run(step.pass);
      gpu_.launcher().release();
    };
    const bool streams = host_experts_ && step.pass == Pass::model && host_experts_->begin_step(own_rows_);
    const bool records = device_.graphs && !streams && step.image_rows.empty() &&
                         (device_.all_reduce == nullptr || device_.all_reduce->can_be_recorded());
    step_ = uploader_.upload(step, records);
    lora_.begin_step(step_.lora, rows());
    const Graphs::Shape shape = step_.shape(step.pass);
    if (!records || step_.view.prompts != 0 || (step_.view.width > 1 && !graphs_.has_room_for(shape))) {
      return launch_all();
    }
    graphs_.run(gpu_.stream(), shape, launch_all, [&] {
      if (device_.all_reduce != nullptr) device_.all_reduce->finish_allocating();
    });
  }

  void sample(const Sampling& sampling) override {
    gpu_.select();
    if (pooler_) return pooler_->fetch(std::ssize(sampling.rows));
    sampler_.sample(sampling);
  }

  StepOutput output() override {
    gpu_.select();
    return pooler_ ? pooler_->output() : sampler_.output();
  }

  std::span<const int32_t> drafts() override { return sampler_.drafts(); }

  void reserve_adapters(const AdapterLayout& layout) override {
    gpu_.select();
    lora_.reserve(layout, storage_, device_.costs, limits_.tokens,
                  limits_.tokens * std::max(work_shape(program_).top_k, 1));
    for (const auto& [op, set] : expert_sets_) {
      lora_.add_experts(set.gate, *op, &Expert::gate);
      lora_.add_experts(set.up, *op, &Expert::up);
      lora_.add_experts(set.down, *op, &Expert::down);
    }
  }

  void load_adapter(int slot, std::span<const std::byte> bytes) override {
    gpu_.select();
    lora_.load(slot, bytes);
  }

  std::vector<float> read(BufferRef buffer, int width) override {
    gpu_.select();
    const Rows& from = storage_.buffers[buffer];
    const size_t size = from.element_bytes();
    std::vector<float> values(size_t{1} * own_rows_ * width);
    std::vector<uint16_t> narrow(from.float32 ? 0 : values.size());
    void* to = from.float32 ? static_cast<void*>(values.data()) : narrow.data();
    copy_rows(to, width * size, from.data, from.stride * size, width * size, own_rows_);
    gpu_.wait();
    std::ranges::transform(narrow, values.begin(), bf16_to_float);
    return values;
  }

  void write(BufferRef buffer, int width, std::span<const float> values) override {
    gpu_.select();
    const Rows& to = storage_.buffers[buffer];
    const size_t size = to.element_bytes();
    std::vector<uint16_t> narrow(to.float32 ? 0 : values.size());
    std::ranges::transform(values.first(narrow.size()), narrow.begin(), float_to_bf16);
    const void* from = to.float32 ? static_cast<const void*>(values.data()) : narrow.data();
    copy_rows(to.data, to.stride * size, from, width * size, width * size, values.size() / width);
  }

  void run(const EmbedOp& op) {
    embed_rows(gpu_.launcher(),
               {storage_.matrices[op.table]->view, step_.tokens, step_.feeds, sampler_.sampled(), step_.view, op,
                storage_.buffers[op.output]},
               rows());
  }

  void run(const InjectOp& op) {
    const Rows& to = storage_.buffers[op.values];
    const size_t bytes = op.width * sizeof(float);
    const float* values = host_step_->image_values.data();
    for (const Range run : host_step_->image_rows) {
      copy_rows(to.at(static_cast<int>(run.first), 0), to.stride * sizeof(float), values, bytes, bytes, run.count);
      values += run.count * op.width;
    }
  }

  void run(const ProjectOp& op) {
    std::vector<const Operand*> operands;
    for (const MatrixRef matrix : op.matrices) operands.push_back(storage_.matrices[matrix]);
    const ProductOutput output{storage_.buffers[op.output], op.accumulate ? OutputMode::accumulate : OutputMode::store};
    lora_.side_by_side({{storage_.buffers[op.input], storage_.norm(op.norm)}, output, rows()}, operands);
  }

  void run(const GatedOp& op) {
    if (ignores_value(op.activation)) {
      run(ProjectOp{op.input, op.norm, {op.up}, op.output});
      return activate_rows(gpu_.launcher(),
                           {storage_.buffers[op.output], storage_.matrices[op.up]->output_width, op.activation},
                           rows());
    }
    const ProductOutput output{.rows = storage_.buffers[op.output], .gating = gating_of(op.activation)};
    const Operand* gate = op.gate == kAbsent ? nullptr : storage_.matrices[op.gate];
    const Operand& up = *storage_.matrices[op.up];
    lora_.gated({{storage_.buffers[op.input], storage_.norm(op.norm)}, output, rows()}, gate, up,
                gate != nullptr && can_pair(*gate, up));
  }

  void run(const AttentionOp& op) { mixers_.run(op, step_.view); }
  void run(const LatentAttentionOp& op) { mixers_.run(op, step_.view); }
  void run(const RecurrentOp& op) { mixers_.run(op, step_.view); }
  void run(const MoeOp& op) { moe_.run(op, expert_sets_.at(&op), storage_, step_, host_experts_.get()); }

  void run(const MeanSquareOp& op) {
    const Rows& means = storage_.buffers[op.means];
    check(cudaMemsetAsync(means.data, 0, means.at(rows(), 0) - means.data, gpu_.stream()), "clearing sums");
    for (const NormSpan& span : op.spans) sum_squares(gpu_.launcher(), span_norm(span, op.values, op.means), rows());
  }

  void run(const NormOp& op) {
    for (const NormSpan& span : op.spans) normalize_rows(gpu_.launcher(), span_norm(span, op.values, op.means), rows());
  }

  void run(const LayerNormOp& op) {
    layer_norm_rows(gpu_.launcher(),
                    {storage_.buffers[op.values], op.width, storage_.norm(op.norm), storage_.values(op.bias)}, rows());
  }

  void run(const AddOp& op) {
    const int run_width = op.norm ? op.norm_width : op.width;
    add_rows(gpu_.launcher(),
             {storage_.buffers[op.input], storage_.norm(op.norm), op.width, run_width,
              storage_.buffers[op.output].from_column(op.first_output), op.accumulate, storage_.values(op.scale),
              op.factor, op.gathered ? step_.state_rows : nullptr},
             rows());
  }

  void run(const ModulateOp& op) {
    const Rows factors = storage_.buffers[op.factors].from_column(op.first_factor);
    modulate_rows(gpu_.launcher(), {storage_.buffers[op.values], factors, op.width, gating_of(op.activation)}, rows());
  }

  void run(const MergeOp& op) {
    const Rows& input = storage_.buffers[op.input];
    const bool sums = op.factor != 0;
    for (int part = 0; part < op.rows; ++part) {
      add_rows(gpu_.launcher(),
               {.input = {input.at(part, 0), input.stride * op.rows, true},
                .width = op.width,
                .run_width = op.width,
                .output = storage_.buffers[op.output].from_column(sums ? 0 : part * op.width),
                .accumulate = sums && part != 0,
                .factor = sums ? op.factor : 1},
               rows());
    }
  }

  void run(const RescaleOp& op) {
    rescale_rows(
        gpu_.launcher(),
        {storage_.buffers[op.input], storage_.buffers[op.output].from_column(op.first_output), op.width,
         storage_.values(op.offsets), storage_.values(op.factors), storage_.values(op.low), storage_.values(op.high)},
        rows());
  }

  void run(const AllReduceOp& op) {
    const Rows& values = storage_.buffers[op.values];
    if (device_.all_reduce != nullptr) device_.all_reduce->sum(values.data, int64_t{rows()} * values.stride);
  }

  void run(const LogitsOp& op) {
    if (step_.outputs == 0) return;
    multiply_head(op, sampler_.logits_for(op, storage_.matrices[op.head]->output_width, step_.outputs));
  }

  void run(const DraftOp& op) {
    const Rows logits = sampler_.draft_logits(storage_.matrices[op.logits.head]->output_width);
    multiply_head(op.logits, logits);
    sampler_.draft(op, logits, storage_.values(op.token_offsets), step_.first_draft, step_.outputs);
  }

  void run(const PoolOp& op) { pooler_->run(op, storage_, step_); }

 private:
  bool plain() const { return device_.precision == Precision::float32; }
  int rows() const { return step_.view.rows; }

  void multiply_head(const LogitsOp& op, const Rows& logits) {
    const Operand* head = storage_.matrices[op.head];
    const ProductInput input{
        .rows = storage_.buffers[op.input], .norm = storage_.norm(op.norm), .row_map = step_.output_rows};
    matmul_.side_by_side({input, {logits}, step_.outputs}, std::array{head});
  }

  SpanNorm span_norm(const NormSpan& span, BufferRef values, BufferRef means) const {
    return {storage_.buffers[values].from_column(span.first),
            span.run,
            span.runs,
            storage_.norm(span.norm),
            means == kAbsent ? Rows{} : storage_.buffers[means].from_column(span.mean_column),
            span.share};
  }

  void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t bytes, size_t count) {
    check(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, bytes, count, cudaMemcpyDefault, gpu_.stream()),
          "copying rows");
  }

  void copy_page(const PageCopy& copy) {
    const PoolShape& shape = device_.pool_shape;
    copy_planes(gpu_.launcher(),
                {device_.pool + copy.from * shape.slot_bytes, device_.pool + copy.to * shape.slot_bytes,
                 shape.slot_bytes, shape.plane_bytes()},
                shape.planes);
  }

  Device device_;
  Gpu& gpu_ = device_.gpu;
  Program program_;
  StepLimits limits_;
  ScratchSizes sizes_;
  Storage storage_;
  std::map<const MoeOp*, ExpertSet> expert_sets_;
  StepUploader uploader_{gpu_, limits_, sizes_.step};
  Matmul matmul_{gpu_, device_.precision, sizes_};
  Lora lora_{gpu_, device_.precision, matmul_};
  Moe moe_{gpu_, device_.precision, matmul_, lora_, sizes_};
  Sampler sampler_{gpu_, device_.all_reduce, limits_.output_rows, sizes_};
  std::optional<Pooler> pooler_;
  Mixers mixers_{gpu_, device_.precision, program_, storage_, matmul_, sizes_};
  BoundOps ops_;
  Graphs graphs_;
  std::unique_ptr<HostExperts> host_experts_;
  UploadedStep step_;
  const Step* host_step_ = nullptr;  // during forward()
  int own_rows_ = 0;                 // without padding
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Device& device, Program program,
                                            std::span<const Matrix* const> matrices, const StepLimits& limits) {
  return std::make_unique<CudaExecutable>(device, std::move(program), matrices, limits);
}

}  // namespace nibble::cuda
