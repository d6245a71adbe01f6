#include "export/stored_modules.h"

#include <algorithm>
#include <unordered_map>

#include "quant/matrix_values.h"
#include "quant/repacker.h"
#include "quant/sources/decode_source.h"

namespace nibble {

bool StoredModule::is_plain() const {
  return std::ranges::all_of(parts,
                             [](const Part& part) { return part.matrix->dense() && !part.matrix->has_transforms(); });
}

std::vector<StoredModule> list_modules(const LoadPlan& plan) {
  const Binding& binding = *plan.binding;
  std::vector<StoredModule> modules;
  std::unordered_map<std::string, size_t> index_of;
  for (MatrixId id = 0; id < std::ssize(binding.matrices); ++id) {
    if (id == plan.spec->decoder.head && binding.head_is_embedding) continue;
    const MatrixOrigin& origin = binding.origins[id];
    const MatrixSpec& spec = plan.spec->matrices[id];
    for (int expert = 0; expert < spec.copies; ++expert) {
      const Place& place = origin.places[origin.taken[expert]];
      const std::string source = origin.module(origin.taken[expert], expert);
      const bool stacked = place.shape.experts != 0;
      const std::string name = stacked || place.row_step != 1 ? origin.module(0, expert) : source;
      const auto [entry, fresh] = index_of.try_emplace(name, modules.size());
      if (fresh) modules.push_back({.name = name, .source = source, .stacked = stacked, .spec = &spec});
      modules[entry->second].parts.push_back({id, expert, &binding.matrices[id][expert]});
      modules[entry->second].rows += spec.rows;
    }
  }
  for (StoredModule& module : modules) {
    std::ranges::sort(module.parts, {}, [](const StoredModule::Part& part) { return part.matrix->rows.first; });
  }
  std::ranges::stable_sort(modules, {}, [](const StoredModule& module) { return module.spec->layer; });
  return modules;
}

std::vector<float> decode_module(const StoredModule& module, ThreadPool& pool) {
  constexpr int64_t kRows = 16;
  std::vector<float> weights(module.rows * module.cols());
  for (float* to = weights.data(); const StoredModule::Part& part : module.parts) {
    const Repacker source(*part.matrix, 8);
    const int64_t rows = part.matrix->rows.count;
    pool.for_each(ceil_div(rows, kRows), [&](int64_t run, int /*thread*/) {
      std::ranges::copy(decode_rows(source, run * kRows, std::min(kRows, rows - run * kRows)),
                        to + run * kRows * module.cols());
    });
    to += rows * module.cols();
  }
  require_finite(weights, module.source);
  return weights;
}

std::vector<float> read_bias(const StoredModule& module) {
  std::vector<float> bias;
  for (const StoredModule::Part& part : module.parts) {
    const QuantMatrix& matrix = *part.matrix;
    if (!matrix.bias) continue;
    std::ranges::copy(read_finite(matrix.bias, {matrix.rows.first, matrix.rows.count}, matrix.rows.step),
                      std::back_inserter(bias));
  }
  return bias;
}

}  // namespace nibble
