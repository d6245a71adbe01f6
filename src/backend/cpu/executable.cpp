#include "backend/cpu/executable.h"

#include "backend/bind_ops.h"
#include "backend/cpu/ops/latent_attention.h"
#include "backend/cpu/ops/lm_head.h"
#include "backend/cpu/ops/moe.h"
#include "backend/cpu/ops/recurrent.h"
#include "backend/formulas.h"

namespace nibble::cpu {
namespace {

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Context& device, Communicator* comm, Storage storage, const StepLimits& limits)
      : storage_(std::move(storage)),
        context_{device.kernels, device.pool, device.precision, &storage_},
        comm_(comm),
        max_rows_(limits.tokens),
        recurrent_(context_, limits.cache_groups),
        row_scratch_(device.pool.size()),
        ops_(storage_.program, *this, "a CPU") {
    for (const BufferShape& shape : storage_.program.buffers) {
      storage_.buffers.emplace_back().fit<float>(shape.width * shape.rows(max_rows_));
    }
  }

  bool asynchronous() const override { return false; }
  double head_share_read() const override { return head_.share_read(); }

  void forward(const Step& step) override {
    rows_ = static_cast<int>(step.tokens.size());
    if (rows_ > max_rows_) fail("A step has {} tokens, but only {} were reserved.", rows_, max_rows_);
    step_ = &step;
    lora_.begin_step(step);
    move_pages(step.saves, true);
    for (const PageCopy& copy : step.copies) copy_page(copy);
    move_pages(step.loads, false);
    ops_.run(step.pass);
  }

  void sample(const Sampling& sampling) override {
    output_ = pooled_ ? StepOutput{.pooled = *pooled_} : head_.sample(sampling);
  }
  StepOutput output() override { return output_; }
  std::span<const int32_t> drafts() override { return drafts_; }

  void reserve_adapters(const AdapterLayout& layout) override { lora_.reserve(layout); }
  void load_adapter(int slot, std::span<const std::byte> bytes) override { lora_.load(slot, bytes); }

  std::vector<float> read(BufferRef buffer, int width) override {
    std::vector<float> values(static_cast<size_t>(rows_) * width);
    for (int64_t row = 0; row < rows_; ++row) std::copy_n(context_.row(buffer, row), width, &values[row * width]);
    return values;
  }

  void write(BufferRef buffer, int width, std::span<const float> values) override {
    for (int64_t row = 0; row < std::ssize(values) / width; ++row) {
      std::copy_n(&values[row * width], width, context_.row(buffer, row));
    }
  }

  void run(const EmbedOp& op) {
    const CpuMatrix& table = *context_.matrix(op.table);
    context_.for_each(rows_, 4 * table.inputs, [&](int64_t row, int thread) {
      float* output = context_.row(op.output, row);
      if (!op.accumulate) std::fill_n(output, table.inputs, 0.0F);
      int key = step_->tokens[row];
      if (op.key != EmbedKey::token) {
        const StepSequence& sequence = Context::sequence_of(*step_, row);
        key = embed_key(op.key, sequence.first_position + static_cast<int>(row) - sequence.first_row,
                        sequence.second_segment);
      }
      const int64_t index = key - op.first_key;
      if (index < 0 || index >= table.weights.rows) return;
      auto* entry = row_scratch_[thread].fit<float>(table.inputs);
      table.look_up(index, entry);
      head_.after_looking_up(table, index);
      for (int64_t col = 0; col < table.inputs; ++col) output[col] += entry[col] * op.scale;
    });
  }

  void run(const InjectOp& op) {
    const float* values = step_->image_values.data();
    for (const Range rows : step_->image_rows) {
      for (int64_t row = rows.first; row < rows.end(); ++row, values += op.width) {
        std::copy_n(values, op.width, context_.row(op.values, row));
      }
    }
  }

  void run(const ProjectOp& op) {
    for (int first = 0; first < rows_; first += kMaxRows) {
      products_.clear();
      float* output = context_.row(op.output, first);
      for (const MatrixRef matrix : op.matrices) {
        const Product product = {.input = rows_from(op.input, op.norm, first),
                                 .matrix = context_.matrix(matrix),
                                 .output = output,
                                 .stride = context_.stride(op.output),
                                 .accumulate = op.accumulate};
        products_.push_back({.product = product, .matrix = matrix, .first_token = first});
        output += context_.matrix(matrix)->output_width();
      }
      lora_.run(products_);
    }
  }

  void run(const GatedOp& op) {
    for (int first = 0; first < rows_; first += kMaxRows) {
      const Product product =
          Product::gated(rows_from(op.input, op.norm, first), context_.matrix(op.gate), context_.matrix(op.up),
                         op.activation, context_.row(op.output, first), context_.stride(op.output));
      lora_.run({{{.product = product, .matrix = op.gate, .up = op.up, .first_token = first}}});
    }
  }

  void run(const AttentionOp& op) { attention_.run(op, *step_); }
  void run(const LatentAttentionOp& op) { latent_attention_.run(op, *step_); }
  void run(const RecurrentOp& op) { recurrent_.run(op, *step_); }
  void run(const MoeOp& op) { moe_.run(op, rows_); }

  void run(const MeanSquareOp& op) {
    context_.for_each(rows_, context_.stride(op.values), [&](int64_t row, int) {
      float* means = context_.row(op.means, row);
      std::fill_n(means, context_.stride(op.means), 0.0F);
      for (const NormSpan& span : op.spans) {
        means[span.mean_column] =
            context_.kernels.sum_squares(context_.row(op.values, row) + span.first, span.run) * span.share;
      }
    });
  }

  void run(const NormOp& op) {
    context_.for_each(rows_, context_.stride(op.values), [&](int64_t row, int) {
      for (const NormSpan& span : op.spans) {
        for (int first = 0; first < span.runs * span.run; first += span.run) {
          float* values = context_.row(op.values, row) + span.first + first;
          const float* weights = context_.values(span.norm.weight) + first;
          const float mean = op.means == kAbsent
                                 ? context_.kernels.sum_squares(values, span.run) / static_cast<float>(span.run)
                                 : context_.row(op.means, row)[span.mean_column];
          const float factor = 1 / std::sqrt(mean + span.norm.epsilon);
          for (int col = 0; col < span.run; ++col) values[col] *= factor * weights[col];
        }
      }
    });
  }

  void run(const LayerNormOp& op) {
    const float* bias = context_.values(op.bias);
    context_.for_each(rows_, op.width, [&](int64_t row, int) {
      float* values = context_.row(op.values, row);
      const float mean = context_.kernels.sum(values, op.width) / static_cast<float>(op.width);
      for (int col = 0; col < op.width; ++col) values[col] -= mean;
      context_.normalize(op.norm, values, op.width, 1, values);
      for (int col = 0; col < op.width; ++col) values[col] += bias[col];
    });
  }

  void run(const AddOp& op) {
    const int run = op.norm ? op.norm_width : op.width;
    const float scale = op.scale == kAbsent ? 1 : *context_.values(op.scale);
    context_.for_each(rows_, op.width, [&](int64_t row, int thread) {
      auto* added = row_scratch_[thread].fit<float>(op.width);
      const float* input = context_.row(op.input, op.gathered ? step_->state_rows[row] : row);
      for (int col = 0; col < op.width; col += run) {
        context_.normalize(op.norm, input + col, run, op.factor, added + col);
      }
      float* output = context_.row(op.output, row) + op.first_output;
      if (!op.accumulate) std::fill_n(output, op.width, 0.0F);
      for (int col = 0; col < op.width; ++col) output[col] = (output[col] + added[col]) * scale;
    });
  }

  void run(const ModulateOp& op) {
    context_.for_each(rows_, op.width, [&](int64_t row, int) {
      float* values = context_.row(op.values, row);
      context_.kernels.activate(op.activation, values, context_.row(op.factors, row) + op.first_factor, values,
                                op.width);
    });
  }

  void run(const MergeOp& op) {
    context_.for_each(rows_, int64_t{op.rows} * op.width, [&](int64_t row, int) {
      float* output = context_.row(op.output, row);
      std::fill_n(output, op.width, 0.0F);
      for (int64_t part = 0; part < op.rows; ++part) {
        const float* input = context_.row(op.input, row * op.rows + part);
        if (op.factor == 0) {
          std::copy_n(input, op.width, output + part * op.width);
        } else {
          for (int col = 0; col < op.width; ++col) output[col] += input[col] * op.factor;
        }
      }
    });
  }

  void run(const RescaleOp& op) {
    const float* offsets = context_.values(op.offsets);
    const float* factors = context_.values(op.factors);
    const float* low = context_.values(op.low);
    const float* high = context_.values(op.high);
    context_.for_each(rows_, op.width, [&](int64_t row, int) {
      const float* input = context_.row(op.input, row);
      float* output = context_.row(op.output, row) + op.first_output;
      for (int col = 0; col < op.width; ++col) output[col] = rescaled(input[col], col, offsets, factors, low, high);
    });
  }

  void run(const AllReduceOp& op) {
    if (comm_ != nullptr) comm_->all_reduce(std::span(context_.row(op.values, 0), rows_ * context_.stride(op.values)));
  }

  void run(const LogitsOp& op) { head_.run(op, step_->output_rows); }

  void run(const DraftOp& op) {
    head_.run(op.logits, step_->output_rows);
    const float* offsets = context_.values(op.token_offsets);
    drafts_.resize(step_->first_draft);
    for (const SampledToken& best : head_.sample({std::vector<SamplingRow>(step_->output_rows.size())}).tokens) {
      drafts_.push_back(draft_token(best.token, offsets));
    }
  }

  void run(const PoolOp& op) {
    std::vector<float>& pooled = pooled_.emplace(step_->output_rows.size() * op.width);
    context_.pool.for_each(std::ssize(step_->output_rows), [&](int64_t output, int) {
      const int last = step_->output_rows[output];
      const int first = Context::sequence_of(*step_, last).first_row;
      for (int col = 0; col < op.width; ++col) {
        pooled[output * op.width + col] =
            pooled_value(op.kind, first, last, [&](int row) { return context_.row(op.input, row)[col]; });
      }
    });
  }

 private:
  InputRows rows_from(BufferRef input, const std::optional<Norm>& norm, int first) const {
    return {context_.row(input, first), context_.stride(input), std::min(kMaxRows, rows_ - first), norm};
  }

  void copy_page(const PageCopy& copy) const {
    const PoolShape& shape = storage_.pool_shape;
    for (int plane = 0; plane < shape.planes; ++plane) {
      std::byte* slots = storage_.pool + plane * shape.plane_bytes();
      std::copy_n(slots + copy.from * shape.slot_bytes, shape.slot_bytes, slots + copy.to * shape.slot_bytes);
    }
  }

  void move_pages(std::span<const PageMove> moves, bool saves) const {
    const PoolShape& shape = storage_.pool_shape;
    context_.for_each(std::ssize(moves) * shape.planes, shape.slot_bytes / 4, [&](int64_t index, int) {
      const PageMove& move = moves[index / shape.planes];
      const int64_t plane = index % shape.planes;
      std::byte* slot = storage_.pool + plane * shape.plane_bytes() + move.page * shape.slot_bytes;
      std::byte* host = storage_.host_pages + (int64_t{move.host_page} * shape.planes + plane) * shape.slot_bytes;
      std::copy_n(saves ? slot : host, shape.slot_bytes, saves ? host : slot);
    });
  }

  Storage storage_;
  Context context_;
  Communicator* comm_;
  int max_rows_;
  Matmul matmul_{context_};
  Attention attention_{context_};
  LatentAttention latent_attention_{context_, matmul_, attention_};
  Recurrent recurrent_;
  Lora lora_{context_, matmul_};
  Moe moe_{context_, lora_};
  LmHead head_{context_, matmul_, comm_};
  std::vector<AdaptedProduct> products_;
  std::vector<Memory> row_scratch_;  // for each thread
  BoundOps ops_;
  const Step* step_ = nullptr;
  int rows_ = 0;
  std::optional<std::vector<float>> pooled_;
  StepOutput output_;
  std::vector<int32_t> drafts_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Context& device, Communicator* comm, Storage storage,
                                            const StepLimits& limits) {
  return std::make_unique<CpuExecutable>(device, comm, std::move(storage), limits);
}

}  // namespace nibble::cpu
