#include "export/dequantize.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/log/log.h"
#include "base/numbers.h"
#include "export/rewrite.h"
#include "quant/matrix_values.h"
#include "quant/sources/dense_source.h"

namespace nibble {
namespace {

using Modules = std::vector<const StoredModule*>;

// With its rotations and input factors folded in.
struct DenseModule {
  DenseModule(const StoredModule& module, ThreadPool& pool)
      : weights(module.rows * module.cols()), bias(read_bias(module)) {
    const QuantMatrix& first = *module.parts.front().matrix;
    if (!first.has_transforms()) {
      std::ranges::transform(decode_module(module, pool), weights.begin(), float_to_bf16);
      return;
    }
    for (uint16_t* to = weights.data(); const StoredModule::Part& part : module.parts) {
      const int64_t rows = part.matrix->rows.width();
      const DenseSource folded(*part.matrix, {.rows = rows, .inputs = module.cols(), .cols = module.cols()}, false);
      folded.read(0, rows, {reinterpret_cast<std::byte*>(std::exchange(to, to + rows * module.cols()))});
    }
    if (!bias.empty()) rotate(MatrixValues(first).transforms().output, bias);
  }

  std::vector<uint16_t> weights;
  std::vector<float> bias;
};

// Null if it is to be a module of its own. transformers stacks those itself, but never turns them inputs first.
const Place* place_in_stack(const LoadPlan& plan, const StoredModule::Part& part) {
  const MatrixOrigin& origin = plan.binding->origins[part.id];
  if (const Place& taken = origin.places[origin.taken[part.expert]]; taken.shape.experts != 0) return &taken;
  // The family's usual module is listed first, and there the fused form last.
  const auto parent = [](const Place& place) {
    return std::string_view(place.module).substr(0, place.module.rfind('.'));
  };
  const Place* found = nullptr;
  for (const Place& place : origin.places) {
    if (place.shape.inputs_first && (found == nullptr || parent(place) == parent(*found))) found = &place;
  }
  return found;
}

// An expert at a time, as a whole stack can take gigabytes.
void write_stack(const LoadPlan& plan, const Modules& modules, Rewrite& rewrite, ThreadPool& pool) {
  const Place& stack = *place_in_stack(plan, modules.front()->parts.front());
  const ModuleShape& shape = stack.shape;
  const auto [row_stride, col_stride] =
      shape.inputs_first ? std::pair(int64_t{1}, shape.rows) : std::pair(shape.cols, int64_t{1});
  std::vector<uint16_t> weights(shape.rows * shape.cols);
  std::vector<float> biases(shape.experts * shape.rows);
  rewrite.writer().begin(
      stack.module, DType::bf16,
      {shape.experts, shape.inputs_first ? shape.cols : shape.rows, shape.inputs_first ? shape.rows : shape.cols},
      shape.experts * std::ssize(weights) * 2);
  for (int expert = 0; expert < shape.experts; ++expert) {
    for (const StoredModule* module : modules) {
      if (module->parts.front().expert != expert) continue;
      const DenseModule dense(*module, pool);
      for (int64_t first = 0; const StoredModule::Part& part : module->parts) {
        const Place& place = *place_in_stack(plan, part);
        pool.for_each(part.matrix->rows.count, [&](int64_t row, int /*thread*/) {
          const int64_t to = place.first_row + row * place.row_step;
          for (int64_t col = 0; col < shape.cols; ++col) {
            weights[to * row_stride + col * col_stride] = dense.weights[(first + row) * shape.cols + col];
          }
          if (!dense.bias.empty()) biases[expert * shape.rows + to] = dense.bias[first + row];
        });
        first += part.matrix->rows.count;
      }
      rewrite.finish_module(*module, {});
    }
    rewrite.writer().append(std::as_bytes(std::span(weights)));
  }
  if (modules.front()->spec->needs_bias || std::ranges::count(biases, 0.0F) != std::ssize(biases)) {
    rewrite.writer().add_floats(stack.module + "_bias", DType::bf16, {shape.experts, shape.rows}, biases);
  }
}

}  // namespace

int64_t dequantize_checkpoint(const LoadPlan& plan, std::span<const StoredModule> all, const ExportOptions& output) {
  log_info("bf16 keeps 8 bits of each weight, so this rounds them, by up to 0.4%");
  Modules alone;
  std::map<std::string, Modules> stacks;
  for (const StoredModule& module : all) {
    if (const Place* place = place_in_stack(plan, module.parts.front())) {
      stacks[place->module].push_back(&module);
    } else if (!module.is_plain()) {
      alone.push_back(&module);
    }
  }
  Modules replaced = alone;
  for (const auto& [name, modules] : stacks) replaced.insert(replaced.end(), modules.begin(), modules.end());

  ThreadPool pool(output.threads);
  Rewrite rewrite(plan, all, replaced, nullptr, output);
  for (const StoredModule* module : alone) {
    const DenseModule dense(*module, pool);
    rewrite.writer().add(module->name + ".weight", DType::bf16, {module->rows, module->cols()}, dense.weights);
    rewrite.finish_module(*module, dense.bias);
  }
  for (const auto& [name, modules] : stacks) write_stack(plan, modules, rewrite, pool);
  return rewrite.finish();
}

}  // namespace nibble
