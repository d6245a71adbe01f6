#include "backend/cpu/cpu_backend.h"

#include <unistd.h>

#include <atomic>
#include <chrono>

#include "backend/cpu/attention.h"
#include "backend/cpu/head.h"
#include "backend/cpu/moe.h"
#include "backend/cpu/sketch.h"
#include "backend/resource_owner.h"
#include "base/error.h"
#include "base/os/system.h"

namespace nibble {
namespace cpu {
namespace {

class CpuCosts final : public DeviceCosts {
 public:
  explicit CpuCosts(Precision precision) : precision_(precision) {}

  int column_multiple() const override { return kColumnMultiple; }
  int64_t matrix_bytes(const Encoding& encoding) const override { return stored_bytes(encoding); }
  int64_t page_bytes(const CacheShape& shape) const override { return CpuCache::page_bytes(shape, precision_); }

  int64_t buffer_bytes(const BufferShape& shape, int tokens) const override {
    return int64_t{shape.width} * tokens * int64_t{sizeof(float)};
  }

  int64_t scratch_bytes(const WorkShape& work) const override {
    return Matmul::scratch_bytes(work) + Attention::scratch_bytes(work) + Moe::scratch_bytes(work) +
           Head::scratch_bytes(work) + (precision_ == Precision::fast ? sketch_bytes(work.vocab, work.hidden) : 0);
  }

 private:
  Precision precision_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : context_{choose_kernels(), options.pool != nullptr ? *options.pool : caller_alone_, options.precision},
        comm_(options.comm),
        costs_(options.precision),
        row_scratch_(context_.pool.size()) {}

  std::string name() const override {
    const int threads = context_.pool.size();
    return fmt::format("CPU ({}, {} thread{})", context_.kernels.name, threads, threads == 1 ? "" : "s");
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

  double head_share_read() const override { return head_.share_read(); }

  void reserve(const WorkShape& work) override { most_tokens_ = work.limits.tokens; }

  std::vector<const Matrix*> load_matrices(std::span<const MatrixLoad> loads) override {
    std::vector<const Matrix*> matrices;
    for (auto& matrix : cpu::load_matrices(loads, context_.pool)) {
      matrices.push_back(resources_.keep(std::move(matrix)));
    }
    return matrices;
  }

  const Vector* load_vector(std::span<const float> values) override {
    auto* vector = resources_.keep(std::make_unique<CpuVector>());
    vector->values.assign(values.begin(), values.end());
    return vector;
  }

  const ExpertSet* group_experts(std::span<const Expert> experts) override {
    auto* set = resources_.keep(std::make_unique<CpuExperts>());
    set->experts.assign(experts.begin(), experts.end());
    for (const Expert& expert : experts) {
      if (expert.gate == nullptr) continue;
      set->widest = std::max(set->widest, own(expert.gate)->output_width());
      set->output_width = own(expert.down)->output_width();
    }
    return set;
  }

  KvCache* make_cache(const CacheShape& shape, int pages, const CacheScales& scales) override {
    return resources_.keep(std::make_unique<CpuCache>(shape, context_.precision, pages, scales));
  }

  Buffer* make_buffer(const BufferShape& shape) override {
    auto* buffer = resources_.keep(std::make_unique<CpuBuffer>());
    buffer->width = shape.width;
    buffer->memory.fit<float>(buffer->width * most_tokens_);
    return buffer;
  }

  void run(const Step& step, FunctionRef<void()> ops) override {
    rows_ = static_cast<int>(step.tokens.size());
    if (rows_ > most_tokens_) fail("A step has {} tokens, but only {} were reserved.", rows_, most_tokens_);
    step_ = &step;
    head_.forget();
    ops();
  }

  void embed(const EmbedOp& op) override {
    const CpuMatrix& table = *own(op.table);
    context_.for_each(rows_, 4 * table.inputs, [&](int64_t row, int) {
      float* output = row_of(op.output, row);
      const int64_t index = step_->tokens[row] - op.first_token;
      if (index < 0 || index >= table.weights.rows) {
        std::fill_n(output, table.inputs, 0.0F);
        return;
      }
      table.look_up(index, output);
      head_.after_looking_up(table, index);
      context_.normalize(std::nullopt, output, table.inputs, op.scale, output);
    });
  }

  void project(const ProjectOp& op) override {
    for (int first = 0; first < rows_; first += kMaxRows) {
      products_.clear();
      float* output = row_of(op.output, first);
      for (const Matrix* matrix : op.matrices) {
        products_.push_back({.input = rows_from(op.input, op.norm, first),
                             .matrix = own(matrix),
                             .output = output,
                             .stride = stride_of(op.output),
                             .accumulate = op.accumulate});
        output += own(matrix)->output_width();
      }
      matmul_.run(products_);
    }
  }

  void gated(const GatedOp& op) override {
    for (int first = 0; first < rows_; first += kMaxRows) {
      const Product product = {.input = rows_from(op.input, op.norm, first),
                               .matrix = own(op.gate),
                               .up = own(op.up),
                               .activation = op.activation,
                               .output = row_of(op.output, first),
                               .stride = stride_of(op.output)};
      matmul_.run({&product, 1});
    }
  }

  void attend(const AttentionOp& op) override { attention_.run(op, *step_); }
  void experts(const ExpertsOp& op) override { moe_.run(op, rows_); }

  void add(const AddOp& op) override {
    const int run = op.norm && op.norm_width != 0 ? op.norm_width : op.width;
    context_.for_each(rows_, op.width, [&](int64_t row, int thread) {
      auto* added = row_scratch_[thread].fit<float>(op.width);
      for (int col = 0; col < op.width; col += run) {
        context_.normalize(op.norm, row_of(op.input, row) + col, run, 1, added + col);
      }
      float* output = row_of(op.output, row);
      if (!op.accumulate) std::fill_n(output, op.width, 0.0F);
      for (int col = 0; col < op.width; ++col) output[col] = (output[col] + added[col]) * op.scale;
    });
  }

  void modulate(const ModulateOp& op) override {
    context_.for_each(rows_, op.width, [&](int64_t row, int) {
      float* values = row_of(op.values, row);
      context_.kernels.activate(op.activation, values, row_of(op.factors, row) + op.first_factor, values, op.width);
    });
  }

  void all_reduce(const AllReduceOp& op) override {
    if (comm_ == nullptr) return;
    const int64_t width = op.width;
    if (width == stride_of(op.values)) return comm_->all_reduce(std::span(row_of(op.values, 0), rows_ * width));
    std::vector<float> sums = read_buffer(*op.values, op.width);
    comm_->all_reduce(sums);
    for (int row = 0; row < rows_; ++row) std::copy_n(&sums[row * width], width, row_of(op.values, row));
  }

  void logits(const LogitsOp& op) override { head_.start(op, step_->output_rows); }
  std::span<const BestToken> best_tokens() override { return head_.best_tokens(); }
  std::span<const float> all_logits() override { return head_.all_logits(); }

  std::vector<float> read_buffer(const Buffer& buffer, int width) override {
    std::vector<float> values(static_cast<size_t>(rows_) * width);
    for (int64_t row = 0; row < rows_; ++row) std::copy_n(row_of(&buffer, row), width, values.begin() + row * width);
    return values;
  }

 private:
  InputRows rows_from(const Buffer* input, const std::optional<Norm>& norm, int first) const {
    return {row_of(input, first), stride_of(input), std::min(kMaxRows, rows_ - first), norm};
  }

  ThreadPool caller_alone_{1};
  Context context_;
  Communicator* comm_;
  CpuCosts costs_;
  Matmul matmul_{context_};
  Attention attention_{context_};
  Moe moe_{context_, matmul_};
  Head head_{context_, matmul_};
  ResourceOwner resources_;
  std::vector<Product> products_;
  std::vector<Memory> row_scratch_;  // for each thread
  const Step* step_ = nullptr;
  int rows_ = 0;
  int most_tokens_ = 0;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> open_cpu_backend(const BackendOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options);
}

std::unique_ptr<DeviceCosts> cpu_costs(Precision precision) { return std::make_unique<cpu::CpuCosts>(precision); }

}  // namespace nibble
