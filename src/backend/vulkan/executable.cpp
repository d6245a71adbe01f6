#include "backend/vulkan/executable.h"

#include <algorithm>
#include <map>

#include "backend/bind_ops.h"
#include "backend/vulkan/matrix_loader.h"
#include "backend/vulkan/ops/attention.h"
#include "backend/vulkan/ops/moe.h"
#include "backend/vulkan/ops/recurrent.h"
#include "backend/vulkan/ops/sampler.h"

namespace nibble::vulkan {
namespace {

constexpr size_t kMaxRecordings = 64;

Storage allocate_storage(const Device& device, const Program& program, std::span<const Matrix* const> matrices,
                         const StepLimits& limits) {
  if (limits.tokens > kMaxWorkgroups) {
    fail("a step may have {} tokens, but Vulkan takes at most {}. Lower --max-num-batched-tokens", limits.tokens,
         kMaxWorkgroups);
  }
  Storage storage;
  for (const Matrix* matrix : matrices) storage.matrices.push_back(static_cast<const GpuMatrix*>(matrix));
  for (const ProgramVector& vector : program.vectors) {
    storage.vectors.push_back(device.gpu.upload<float>(vector.values));
  }
  Commands commands(device.gpu);
  for (const BufferShape& shape : program.buffers) {
    const int64_t bytes = device.costs.buffer_bytes(shape, limits.tokens);
    storage.buffers.push_back({device.gpu.allocate(bytes, "activations"), row_stride(shape.width)});
    commands.clear(storage.buffers.back().place, bytes);
  }
  commands.submit();
  return storage;
}

// The products that come just after experts, and add to the same rows as they do.
std::map<const MoeOp*, const ProjectOp*> find_shared_downs(const Program& program) {
  std::map<const MoeOp*, const ProjectOp*> found;
  for (const std::vector<Op>* ops : program.passes()) {
    for (size_t index = 1; index < ops->size(); ++index) {
      const auto* moe = std::get_if<MoeOp>(&(*ops)[index - 1]);
      const auto* down = std::get_if<ProjectOp>(&(*ops)[index]);
      if (moe == nullptr || down == nullptr) continue;
      if (moe->accumulate && down->accumulate && down->output == moe->output) found.emplace(moe, down);
    }
  }
  return found;
}

// Nothing here waits for the GPU but output(), read() and sums over ranks, so that the host can stay a step ahead.
class VulkanExecutable final : public Executable {
 public:
  VulkanExecutable(const Device& device, Program program, std::span<const Matrix* const> matrices,
                   const StepLimits& limits)
      : device_(device),
        program_(std::move(program)),
        limits_(limits),
        sizes_(device.costs.scratch_sizes(work_shape(program_), limits, device.gpu.traits().max_allocation)),
        storage_(allocate_storage(device, program_, matrices, limits)),
        ops_(program_, *this, "Vulkan") {
    for (const EmbedOp* op : program_.all<EmbedOp>()) prepare(op, {op->table});
    for (const ProjectOp* op : program_.all<ProjectOp>()) prepare(op, op->matrices);
    for (const LogitsOp* op : program_.all<LogitsOp>()) prepare(op, {op->head});
    for (const DraftOp* op : program_.all<DraftOp>()) prepare(&op->logits, {op->logits.head});
    for (const GatedOp* op : program_.all<GatedOp>()) {
      gated_sets_.emplace(op, gated(gpu_, storage_.matrix(op->gate), *storage_.matrix(op->up)));
    }
    gpu_.send_uploads();
  }

  ~VulkanExecutable() override { gpu_.drain(); }
  VulkanExecutable(const VulkanExecutable&) = delete;
  VulkanExecutable& operator=(const VulkanExecutable&) = delete;

  bool asynchronous() const override { return true; }

  void forward(const Step& step) override {
    step_ = uploader_.upload(step);
    host_step_ = &step;
    if (!device_.replays || step_.has_prompts || !step.image_rows.empty()) {
      Commands commands(gpu_);
      record(commands);
      const Ticket ticket = commands.submit();
      if (!step.image_rows.empty()) images_sent_ = ticket;
      return uploader_.sent(ticket);
    }
    if (recordings_.size() == kMaxRecordings && !recordings_.contains(step_)) recordings_.clear();
    const auto [recording, fresh] = recordings_.try_emplace(step_, gpu_, true);
    if (fresh) record(recording->second);
    uploader_.sent(recording->second.submit());
  }

  void sample(const Sampling& sampling) override { sampler_.sample(sampling); }
  StepOutput output() override { return sampler_.output(); }
  std::span<const int32_t> drafts() override { return sampler_.drafts(); }

  void reserve_adapters(const AdapterLayout& layout) override {
    lora_.reserve(layout, device_.costs, limits_.tokens);
    for (const ProjectOp* op : program_.all<ProjectOp>()) {
      lora_.add(sets_.at(op).front(), op->matrices, static_cast<int>(op->matrices.size()));
    }
    for (const auto& [op, sets] : gated_sets_) lora_.add(sets, {{Expert{op->gate, op->up}}});
    moe_.add_adapters();
    gpu_.send_uploads();
  }

  void load_adapter(int slot, std::span<const std::byte> bytes) override { lora_.load(slot, bytes); }

  std::vector<float> read(BufferRef buffer, int width) override {
    const Rows& from = storage_.buffers[buffer];
    const int64_t bytes = kWordBytes * step_.rows * from.stride;
    const Place& staging = staging_for(bytes);
    Commands commands(gpu_);
    commands.copy(staging, from.place, bytes);
    gpu_.wait(commands.submit());
    std::vector<float> values(size_t{1} * step_.rows * width);
    for (int64_t row = 0; row < step_.rows; ++row) {
      std::memcpy(&values[row * width], staging.host + row * from.stride * kWordBytes, width * kWordBytes);
    }
    return values;
  }

  void write(BufferRef buffer, int width, std::span<const float> values) override {
    const Rows& to = storage_.buffers[buffer];
    const Rows from{staging_for(std::ssize(values) * kWordBytes), width};
    std::ranges::copy(std::as_bytes(values), from.place.host);
    Commands commands(gpu_);
    const int64_t rows = std::ssize(values) / width;
    const int64_t together = to.stride == width ? rows : 1;
    for (int64_t row = 0; row < rows; row += together) {
      commands.copy(to.from(row).place, from.from(row).place, together * width * kWordBytes, Order::beside);
    }
    gpu_.wait(commands.submit());
  }

  // Each part after the first adds to it, as a key is in only one.
  void run(const EmbedOp& op) {
    const MatrixSet& parts = sets_.at(&op).front();
    const MatrixKind kind = MatrixKind::of(storage_.matrix(op.table)->view().kind);
    const Rows& output = storage_.buffers[op.output];
    const int threads = gpu_.threads(64);
    for (int part = 0; part < parts.entries; ++part) {
      commands().dispatch({&shaders::embed, threads, {kind.codes, kind.has_zeros, kind.piece_groups}},
                          {ceil_div(storage_.matrix(op.table)->view().cols / kind.piece_cols(), threads), step_.rows},
                          EmbedArgs{.table = parts.table + part * sizeof(MatrixView),
                                    .rows = step_.view.rows,
                                    .sampled = sampler_.sampled(),
                                    .target = output.address(),
                                    .target_stride = output.stride,
                                    .key = static_cast<int>(op.key),
                                    .first_key = op.first_key,
                                    .accumulate = op.accumulate || part != 0 ? 1 : 0,
                                    .scale = op.scale});
    }
  }

  void run(const InjectOp& op) {
    const std::span<const std::byte> values = std::as_bytes(std::span(host_step_->image_values));
    if (values.empty()) return;
    gpu_.wait(images_sent_);
    images_ = gpu_.heaps().allocate(std::ssize(values), Memory::host, "sending images");
    std::ranges::copy(values, images_->host);
    for (int64_t sent = 0; const Range rows : host_step_->image_rows) {
      for (int64_t row = rows.first; row < rows.end(); ++row, ++sent) {
        commands().copy(storage_.buffers[op.values].from(row).place, Rows{*images_, op.width}.from(sent).place,
                        op.width * kWordBytes, sent == 0 ? Order::after : Order::beside);
      }
    }
  }

  void run(const ProjectOp& op) {
    if (&op == std::exchange(ran_early_, nullptr)) return;
    project(op, order_of({op.input, op.output}, is_direct(op)));
  }

  void run(const GatedOp& op) {
    const GatedSets& sets = gated_sets_.at(&op);
    const bool direct = sets.pairs && !lora_.adapts(sets.ups) && matmul_.is_direct(*sets.pairs, step_.rows);
    const Order order = order_of({op.input, op.output}, direct);
    lora_.gate(*commands_, sets,
               {.input = storage_.buffers[op.input],
                .norm = storage_.norm(op.norm),
                .output = storage_.buffers[op.output],
                .rows = step_.rows,
                .activation = static_cast<int>(op.activation),
                .order = order});
  }

  void run(const AttentionOp& op) { attention_.run(commands(), op, step_); }
  void run(const LatentAttentionOp& op) { attention_.run(commands(), op, step_); }
  void run(const RecurrentOp& op) { recurrent_.run(commands(), op, step_); }

  // A shared expert's last product runs beside the routed ones'. That changes the order of the sums, so not in float32.
  void run(const MoeOp& op) {
    const auto shared = shared_downs_.find(&op);
    moe_.run(commands(), op, step_.rows, [&] {
      if (shared == shared_downs_.end() || device_.precision != Precision::fast || !is_direct(*shared->second)) return;
      project(*(ran_early_ = shared->second), Order::beside);
    });
  }

  void run(const MeanSquareOp& op) {
    const Rows& means = storage_.buffers[op.means];
    commands().clear(means.place, kWordBytes * step_.rows * means.stride);
    for (const NormSpan& span : op.spans) {
      NormArgs args = span_args(span, op.values, op.means);
      args.target = 0;
      args.factor = span.share;
      normalize(args, 1);
    }
  }

  void run(const NormOp& op) {
    for (const NormSpan& span : op.spans) normalize(span_args(span, op.values, op.means), span.runs);
  }

  void run(const LayerNormOp& op) {
    NormArgs args = span_args({.run = op.width, .norm = op.norm}, op.values, kAbsent);
    args.bias = storage_.values(op.bias);
    args.centers = 1;
    normalize(args, 1);
  }

  void run(const AddOp& op) {
    const Rows& input = storage_.buffers[op.input];
    const Rows output = storage_.buffers[op.output].from(0, op.first_output);
    const HeadNorm norm = storage_.norm(op.norm);
    const int run = op.norm ? op.norm_width : op.width;
    normalize({.source = input.address(),
               .target = output.address(),
               .weight = norm.weight,
               .scale = storage_.values(op.scale),
               .row_map = op.gathered ? step_.state_rows : 0,
               .source_stride = input.stride,
               .target_stride = output.stride,
               .run = run,
               .normalizes = norm.enabled,
               .accumulate = op.accumulate ? 1 : 0,
               .epsilon = norm.epsilon,
               .factor = op.factor},
              op.width / run);
  }

  void run(const ModulateOp& op) {
    const Rows& values = storage_.buffers[op.values];
    const Rows factors = storage_.buffers[op.factors].from(0, op.first_factor);
    const int threads = gpu_.threads(128);
    commands().dispatch({&shaders::combine, threads}, {ceil_div(op.width, threads), step_.rows},
                        CombineArgs{.gates = values.address(),
                                    .ups = factors.address(),
                                    .target = values.address(),
                                    .gate_stride = values.stride,
                                    .up_stride = factors.stride,
                                    .target_stride = values.stride,
                                    .width = op.width,
                                    .splits = 1,
                                    .activation = static_cast<int>(op.activation)});
  }

  void run(const MergeOp& op) {
    const Rows& input = storage_.buffers[op.input];
    const Rows& output = storage_.buffers[op.output];
    const bool sums = op.factor != 0;
    for (int64_t part = 0; part < op.rows; ++part) {
      normalize({.source = input.from(part).address(),
                 .target = output.from(0, sums ? 0 : part * op.width).address(),
                 .source_stride = input.stride * op.rows,
                 .target_stride = output.stride,
                 .run = op.width,
                 .accumulate = sums && part != 0 ? 1 : 0,
                 .factor = sums ? op.factor : 1},
                1);
    }
  }

  void run(const RescaleOp& op) {
    const Rows& input = storage_.buffers[op.input];
    const Rows output = storage_.buffers[op.output].from(0, op.first_output);
    const int threads = gpu_.threads(128);
    commands().dispatch(
        {&shaders::rescale, threads}, {ceil_div(op.width, threads), step_.rows},
        RescaleArgs{input.address(), output.address(), storage_.values(op.offsets), storage_.values(op.factors),
                    storage_.values(op.low), storage_.values(op.high), input.stride, output.stride, op.width});
  }

  void run(const AllReduceOp& op) {
    const Rows& values = storage_.buffers[op.values];
    all_reduce_.sum(commands(), values.place, int64_t{step_.rows} * values.stride);
  }

  void run(const LogitsOp& op) {
    multiply_head(op);
    sampler_.find_best(commands(), op, step_.outputs);
  }

  void run(const DraftOp& op) {
    multiply_head(op.logits);
    sampler_.draft(commands(), op, step_.first_draft, step_.outputs);
  }

  void run(const PoolOp& op) {
    const Rows& input = storage_.buffers[op.input];
    const int threads = gpu_.threads(64);
    commands().dispatch({&shaders::pool, threads}, {ceil_div(op.width, threads), step_.outputs},
                        PoolArgs{input.address(), sampler_.results(op.width).address(), step_.view.rows,
                                 step_.output_rows, input.stride, op.width, static_cast<int>(op.kind)});
  }

 private:
  // The buffers of a product.
  struct Use {
    BufferRef input = kAbsent;
    BufferRef output = kAbsent;
  };

  // A pipeline's stages read and write rows in every step.
  const Place& staging_for(int64_t bytes) {
    if (!staging_ || bytes > staging_bytes_) {
      staging_ = gpu_.heaps().allocate(staging_bytes_ = bytes, Memory::host, "reading and writing rows");
    }
    return *staging_;
  }

  void prepare(const void* op, const std::vector<MatrixRef>& refs) {
    sets_.emplace(op, side_by_side(gpu_, storage_.matrices_of(refs)));
  }

  void record(Commands& commands) {
    commands_ = &commands;
    lora_.begin_step(step_.has_adapters ? step_.slot_of_row : 0);
    running_.clear();
    ops_.run(step_.pass);
  }

  // For an op that waits for all before it.
  Commands& commands() {
    running_.clear();
    return *commands_;
  }

  bool is_direct(const ProjectOp& op) const {
    const std::vector<MatrixSet>& sets = sets_.at(&op);
    return sets.size() == 1 && !lora_.adapts(sets.front()) && matmul_.is_direct(sets.front(), step_.rows);
  }

  void project(const ProjectOp& op, Order order) {
    lora_.project(*commands_, sets_.at(&op),
                  {.input = storage_.buffers[op.input],
                   .norm = storage_.norm(op.norm),
                   .output = storage_.buffers[op.output],
                   .rows = step_.rows,
                   .accumulate = op.accumulate,
                   .order = order});
  }

  // Small products that do not depend on one another, such as a shared expert's and the router's, run together.
  Order order_of(Use use, bool direct) {
    const bool beside = direct && !running_.empty() && std::ranges::none_of(running_, [&](Use other) {
                          return other.output == use.input || other.output == use.output || other.input == use.output;
                        });
    if (!beside) running_.clear();
    if (direct) running_.push_back(use);
    return beside ? Order::beside : Order::after;
  }

  void multiply_head(const LogitsOp& op) {
    matmul_.project(commands(), sets_.at(&op),
                    {.input = storage_.buffers[op.input],
                     .norm = storage_.norm(op.norm),
                     .output = sampler_.results(storage_.matrix(op.head)->output_width()),
                     .rows = step_.outputs,
                     .row_map = step_.outputs == step_.rows ? 0 : step_.output_rows});
  }

  NormArgs span_args(const NormSpan& span, BufferRef values, BufferRef means) const {
    const Rows rows = storage_.buffers[values].from(0, span.first);
    const Rows mean = means == kAbsent ? Rows{} : storage_.buffers[means].from(0, span.mean_column);
    return {.source = rows.address(),
            .target = rows.address(),
            .weight = storage_.values(span.norm.weight),
            .means = mean.address(),
            .source_stride = rows.stride,
            .target_stride = rows.stride,
            .means_stride = mean.stride,
            .run = span.run,
            .weight_stride = span.run,
            .normalizes = 1,
            .epsilon = span.norm.epsilon,
            .factor = 1};
  }

  void normalize(const NormArgs& args, int runs) {
    const int threads = args.run <= 384 ? 64 : args.run <= 1536 ? 256 : 1024;
    commands().dispatch({&shaders::norm, gpu_.threads(threads)}, {runs, step_.rows}, args);
  }

  Device device_;
  Gpu& gpu_ = device_.gpu;
  Program program_;
  StepLimits limits_;
  ScratchSizes sizes_;
  Storage storage_;
  std::map<const void*, std::vector<MatrixSet>> sets_;  // by op
  std::map<const GatedOp*, GatedSets> gated_sets_;
  std::map<const MoeOp*, const ProjectOp*> shared_downs_ = find_shared_downs(program_);
  StepUploader uploader_{gpu_, device_.pool, limits_, sizes_.step, device_.tiles_prompts()};
  Matmul matmul_{gpu_, device_.precision, sizes_};
  Lora lora_{gpu_, matmul_};
  Moe moe_{gpu_, program_, storage_, matmul_, lora_, sizes_};
  Place mixer_ = gpu_.allocate(sizes_.mixer, "queries");
  Attention attention_{device_, program_, storage_, matmul_, sizes_, mixer_};
  Recurrent recurrent_{device_, program_, storage_, mixer_};
  AllReduce all_reduce_{gpu_, device_.comm};
  Sampler sampler_{gpu_, all_reduce_, program_, storage_, limits_.output_rows, sizes_};
  BoundOps ops_;
  std::map<StepShape, Commands> recordings_;
  Allocation staging_;
  int64_t staging_bytes_ = 0;
  Allocation images_;  // of the last step that had any
  Ticket images_sent_ = 0;
  // Of the step that is being recorded.
  const Step* host_step_ = nullptr;
  UploadedStep step_;
  Commands* commands_ = nullptr;
  const ProjectOp* ran_early_ = nullptr;
  std::vector<Use> running_;  // the products since the last barrier
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Device& device, Program program,
                                            std::span<const Matrix* const> matrices, const StepLimits& limits) {
  return std::make_unique<VulkanExecutable>(device, std::move(program), matrices, limits);
}

}  // namespace nibble::vulkan
