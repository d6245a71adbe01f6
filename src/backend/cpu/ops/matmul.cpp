#include "backend/cpu/ops/matmul.h"

#include <array>

namespace nibble::cpu {
namespace {

// A task takes one slab through this many rows, whose inputs then stay in cache for the thread's next slab.
constexpr int kTaskRows = 256;
// The results of this many rows stay in the first-level cache.
constexpr int kBatchRows = 48;
static_assert(kTaskRows % kPaddedTokens == 0 && kBatchRows % kPaddedTokens == 0 && kPaddedTokens % kTileTokens == 0);

bool rotates_output(const Product& product) {
  return product.matrix->transforms.output || (product.up != nullptr && product.up->transforms.output);
}

bool same_rows(const InputRows& a, const InputRows& b) {
  // Within a batch, rows that start at the same place have the same norm.
  if (a.data != b.data || a.count != b.count || a.factors != b.factors) return false;
  if (a.picks == nullptr || b.picks == nullptr) return a.picks == b.picks;
  return std::equal(a.picks, a.picks + a.count, b.picks);  // as a lone token's experts all do
}

bool same_columns(const CpuMatrix& a, const CpuMatrix& b) {
  const Rotation& first = a.transforms.input;
  const Rotation& second = b.transforms.input;
  return a.inputs == b.inputs && a.column_order == b.column_order &&
         a.transforms.input_factors == b.transforms.input_factors && first.size == second.size &&
         first.matrix == second.matrix && first.before == second.before;
}

// The entry to which a task belongs.
template <class Entry>
const Entry& owner_of(const std::vector<Entry>& entries, int64_t task) {
  return *(std::ranges::upper_bound(entries, task, {}, &Entry::first_task) - 1);
}

// Calls take(place in the results, row, first column of the output, width) for each row of each slab.
template <class Take>
void for_each_result(const CpuMatrix& matrix, const SlabSet& slabs, int64_t rows, const Take& take) {
  for (int index = 0; index < slabs.count; ++index) {
    const int64_t col = slabs[index] * kSlabRows;
    const int64_t width = std::min<int64_t>(kSlabRows, matrix.weights.rows - col);
    for (int64_t row = 0; row < rows; ++row) take((index * rows + row) * kSlabRows, row, col, width);
  }
}

// Writes the matrix's `inputs` values for a row.
void transform_input(const Context& context, const InputRows& input, int index, const CpuMatrix& matrix,
                     float* values) {
  const Transforms& transforms = matrix.transforms;
  const float* row = input.data + (input.picks == nullptr ? index : input.picks[index]) * input.stride;
  float* own_part = std::fill_n(values, transforms.input.before, 0.0F);
  context.normalize(input.norm, row, matrix.input_width(), input.factors == nullptr ? 1 : input.factors[index],
                    own_part);
  std::fill_n(own_part + matrix.input_width(), transforms.input.after, 0.0F);
  for (size_t at = 0; at < transforms.input_factors.size(); ++at) own_part[at] *= transforms.input_factors[at];
  rotate(transforms.input, std::span(values, matrix.inputs));
}

}  // namespace

Matmul::Matmul(const Context& context) : context_(context), row_scratch_(context.pool.size()) {}

int64_t Matmul::scratch_bytes(const WorkShape& work, const StepLimits& limits) {
  const int64_t rows = std::min<int64_t>(kMaxRows, int64_t{limits.tokens} * std::max(work.top_k, 1));
  // Only the products of the hidden state have more than two siblings.
  int64_t floats = 2 * (work.product_cols + std::max(work.hidden, work.pooled_width));
  if (work.transforms) floats += std::max({work.product_rows, 2 * work.expert_width, int64_t{work.vocab}});
  return rows * floats * int64_t{sizeof(float)};
}

void Matmul::run(std::span<const Product> products) {
  for (const Product& product : products) {
    if (!rotates_output(product)) add_job(product);
  }
  run_jobs();
  for (const Product& product : products) {
    if (rotates_output(product)) run_rotated(product);
  }
}

// A rotation mixes the results of different slabs, so they all have to be stored first.
void Matmul::run_rotated(const Product& product) {
  const CpuMatrix& matrix = *product.matrix;
  const int64_t width = matrix.weights.rows + (product.up == nullptr ? 0 : product.up->weights.rows);
  auto* results = unrotated_.fit<float>(product.input.count * width);
  const std::array<Product, 2> parts = {{
      {.input = product.input, .matrix = &matrix, .output = results, .stride = width},
      {.input = product.input, .matrix = product.up, .output = results + matrix.weights.rows, .stride = width},
  }};
  for (const Product& part : parts) {
    if (part.matrix != nullptr) add_job(part);
  }
  run_jobs();
  context_.for_each(product.input.count, width, [&](int64_t row, int) {
    const auto rotated = [&](const Product& part) -> const float* {
      if (part.matrix == nullptr) return nullptr;
      const Rotation& rotation = part.matrix->transforms.output;
      rotate(rotation, std::span(part.output + row * width, part.matrix->weights.rows));
      return part.output + row * width + rotation.before;
    };
    emit(product, rotated(parts[0]), rotated(parts[1]), matrix.output_width(), product.output + row * product.stride);
  });
}

void Matmul::add_job(const Product& product) {
  Job job = {.product = &product, .operand = find_operand(product.input, *product.matrix)};
  if (product.up != nullptr) job.up_operand = find_operand(product.input, *product.up);
  jobs_.push_back(job);
}

// A product of one row takes several slabs in a task, as long as every thread still has some tasks.
int64_t Matmul::deal_tasks() {
  constexpr int64_t kTasksPerThread = 4;
  int64_t slabs = 0;
  for (const Job& job : jobs_) slabs += job.product->matrix->slabs();
  const int64_t streams = std::clamp<int64_t>(slabs / (kTasksPerThread * context_.pool.size()), 1, kMaxStreams);
  int64_t tasks = 0;
  for (Job& job : jobs_) {
    const int rows = job.product->input.count;
    const bool streamed = context_.kernels.multiply_one_token != nullptr && rows == 1 &&
                          operands_[job.operand].form.type == InputType::int8;
    job.slab_sets = ceil_div(job.product->matrix->slabs(), streamed ? streams : 1);
    job.first_task = tasks;
    // Each task rounds its slab anew.
    const bool narrows = operands_[job.operand].form.type == InputType::int16;
    job.task_rows = narrows && slabs >= (kTasksPerThread - 1) * context_.pool.size() ? kMaxRows : kTaskRows;
    tasks += job.slab_sets * ceil_div(rows, job.task_rows);
  }
  return tasks;
}

size_t Matmul::find_operand(const InputRows& input, const CpuMatrix& matrix) {
  const InputForm form =
      context_.kernels.input_form(matrix.weights, input.count, context_.precision == Precision::fast);
  for (size_t index = operands_.size(); index-- > 0 && same_rows(*operands_[index].input, input);) {
    if (operands_[index].form == form && same_columns(*operands_[index].matrix, matrix)) return index;
  }
  operands_.push_back({&input, &matrix, form, operand_bytes_, prepare_tasks_});
  operand_bytes_ += round_up(input.count * form.token_bytes, 64);
  prepare_tasks_ += ceil_div(input.count, kTileTokens);
  return operands_.size() - 1;
}

void Matmul::run_jobs() {
  int64_t padding = 0;
  for (const Operand& operand : operands_) padding = std::max(padding, kPaddedTokens * operand.form.token_bytes);
  operand_memory_.fit<std::byte>(operand_bytes_ + padding);
  context_.for_each(
      prepare_tasks_, operand_bytes_ / std::max<int64_t>(prepare_tasks_, 1), [&](int64_t task, int thread) {
        const Operand& operand = owner_of(operands_, task);
        prepare_tile(operand, static_cast<int>(task - operand.first_task) * kTileTokens, row_scratch_[thread]);
      });
  context_.pool.for_each(deal_tasks(), [&](int64_t task, int thread) {
    const Job& job = owner_of(jobs_, task);
    run_task(job, task - job.first_task, row_scratch_[thread]);
  });
  operands_.clear();
  jobs_.clear();
  operand_bytes_ = prepare_tasks_ = 0;
}

void Matmul::prepare_tile(const Operand& operand, int first, Memory& scratch) const {
  const CpuMatrix& matrix = *operand.matrix;
  const int64_t cols = matrix.weights.cols;
  const int count = std::min(kTileTokens, operand.input->count - first);
  std::byte* tile = operand_memory_.data() + operand.offset + first * operand.form.token_bytes;
  auto* columns = scratch.fit<float>(cols + matrix.inputs);
  for (int token = 0; token < count; ++token) {
    if (matrix.column_order.empty()) {
      transform_input(context_, *operand.input, first + token, matrix, columns);
      std::fill(columns + matrix.inputs, columns + cols, 0.0F);
    } else {
      float* values = columns + cols;
      transform_input(context_, *operand.input, first + token, matrix, values);
      for (int64_t col = 0; col < cols; ++col) {
        columns[col] = matrix.column_order[col] < 0 ? 0 : values[matrix.column_order[col]];
      }
    }
    context_.kernels.prepare(columns, operand.form, tile, token, count);
  }
}

Matmul::Factor Matmul::factor_of(const CpuMatrix& matrix, const Operand& operand, const SlabSet& slabs,
                                 std::byte* room) const {
  Factor factor{matrix, operand, matrix.weights};
  if (operand.form.type != InputType::int16) return factor;
  context_.kernels.narrow_slab(matrix.weights, slabs.first, room);
  factor.weights.data = room;
  return factor;
}

void Matmul::run_task(const Job& job, int64_t task, Memory& scratch) const {
  const Product& product = *job.product;
  const CpuMatrix& matrix = *product.matrix;
  // The next task's slabs follow this one's in memory.
  SlabSet slabs = {.first = task % job.slab_sets, .step = job.slab_sets};
  slabs.count = static_cast<int>(ceil_div(matrix.slabs() - slabs.first, slabs.step));
  const int start = static_cast<int>(task / job.slab_sets) * job.task_rows;
  const int end = std::min(start + job.task_rows, product.input.count);
  const bool paired = product.up != nullptr && product.up != &matrix;
  const int64_t room_bytes = narrowed_bytes(std::max(matrix.weights.cols, paired ? product.up->weights.cols : 0));
  auto* room = scratch.fit<std::byte>(2 * room_bytes);
  const Factor own = factor_of(matrix, operands_[job.operand], slabs, room);
  const Factor up = paired ? factor_of(*product.up, operands_[job.up_operand], slabs, room + room_bytes) : own;
  alignas(64) std::array<float, size_t{kBatchRows} * kSlabRows> values;
  alignas(64) std::array<float, size_t{kBatchRows} * kSlabRows> ups;
  for (int first = start; first < end; first += kBatchRows) {
    const int count = std::min(kBatchRows, end - first);
    multiply(own, slabs, first, count, values.data());
    if (paired) multiply(up, slabs, first, count, ups.data());
    for_each_result(matrix, slabs, count, [&](int64_t at, int64_t row, int64_t col, int64_t width) {
      emit(product, &values[at], paired ? &ups[at] : &values[at], width,
           product.output + (first + row) * product.stride + col);
    });
  }
}

void Matmul::multiply(const Factor& factor, const SlabSet& slabs, int first, int count, float* results) const {
  const CpuMatrix& matrix = factor.matrix;
  const Operand& operand = factor.operand;
  const std::byte* inputs = operand_memory_.data() + operand.offset + first * operand.form.token_bytes;
  if (slabs.count > 1) {
    context_.kernels.multiply_one_token(factor.weights, slabs, operand.form, inputs, results);
  } else {
    context_.kernels.multiply(factor.weights, slabs.first, operand.form, inputs, count, results);
  }
  if (matrix.bias.empty()) return;
  for_each_result(matrix, slabs, count, [&](int64_t at, int64_t /*row*/, int64_t col, int64_t width) {
    for (int64_t index = 0; index < width; ++index) results[at + index] += matrix.bias[col + index];
  });
}

void Matmul::emit(const Product& product, const float* values, const float* ups, int64_t count, float* output) const {
  if (product.up != nullptr) {
    context_.kernels.activate(product.activation, values, ups, output, count);
  } else if (product.accumulate) {
    for (int64_t col = 0; col < count; ++col) output[col] += values[col];
  } else {
    std::copy_n(values, count, output);
  }
}

}  // namespace nibble::cpu
