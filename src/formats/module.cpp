#include "formats/module.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace nibble {
namespace {

// The names in a row mean the same. weight_scale_inv multiplies too, unless a config says otherwise.
constexpr std::array<std::array<std::string_view, 4>, 9> kSpellings = {{
    {"weight_scale", "weight_scale_inv", "scale", "weight_quantizer.scale"},
    {"weight_zero_point", "weight_quantizer.zero_point"},
    {"pre_quant_scale", "input_quantizer._pre_quant_scale"},
    // bitsandbytes' own, and GPTQModel's for them
    {"weight.absmax", "weight_absmax"},
    {"weight.quant_map", "weight_quant_map"},
    {"weight.nested_absmax", "weight_nested_absmax"},
    {"weight.nested_quant_map", "weight_nested_quant_map"},
    {"weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4", "weight_quant_state"},
    {"SCB", "weight_scb"},
}};

}  // namespace

bool Module::exists() const {
  constexpr std::array<std::string_view, 7> kSuffixes = {"weight",       "weight_packed", "qweight", "blocks",
                                                         "weight_scale", "scales",        "qzeros"};
  return std::ranges::any_of(kSuffixes, [&](std::string_view suffix) { return find(suffix) != nullptr; });
}

const Tensor* Module::find(std::string_view suffix) const {
  if (const Tensor* tensor = find_spelled(suffix)) return tensor;
  for (const auto& spellings : kSpellings) {
    if (std::ranges::count(spellings, suffix) == 0) continue;
    for (const std::string_view other : spellings) {
      if (const Tensor* tensor = other.empty() ? nullptr : find_spelled(other)) return tensor;
    }
  }
  return nullptr;
}

const Tensor* Module::find_spelled(std::string_view suffix) const {
  thread_local std::string candidate;
  const auto lookup = [&](std::string_view separator, std::string_view ending) {
    return ledger_->store().find(candidate.assign(name_).append(separator).append(ending));
  };
  const Tensor* tensor = lookup(".", suffix);
  if (tensor != nullptr || (shape_.experts == 0 && !shape_.inputs_first)) return tensor;
  // A stack is a bare parameter, so its companions are its siblings: X, X_weight_scale, X_scale_inv.
  tensor = lookup("_", suffix);
  return tensor == nullptr && suffix.starts_with("weight") ? lookup("", suffix.substr(6)) : tensor;
}

std::optional<Grid> Module::take(std::string_view suffix) const {
  const Tensor* tensor = find(suffix);
  if (tensor == nullptr) return std::nullopt;
  ledger_->take(tensor->name);
  if (shape_.experts == 0 && shape_.inputs_first) return Grid::of(*tensor).transposed();
  if (shape_.experts == 0 || tensor->elements() <= 1) return Grid::of(*tensor);
  if (tensor->shape.front() != shape_.experts) {
    Grid::of(*tensor).refuse(fmt::format("its first axis must count the {} experts of the config", shape_.experts));
  }
  const Grid grid = Grid::of(*tensor, 1, std::ssize(tensor->bytes) / shape_.experts * shape_.expert);
  // Blocks and their scales are stored outputs first, whatever the unquantized model does.
  const bool transposed = shape_.inputs_first && tensor->shape.size() == 3 && suffix != "scales";
  return transposed ? grid.transposed() : grid;
}

Grid Module::need(std::string_view suffix, const Grid& beside) const {
  if (const std::optional<Grid> grid = take(suffix)) return *grid;
  throw MissingTensor(
      fmt::format("{}{}{}", name_, shape_.experts == 0 ? "." : "_", suffix),
      fmt::format("the {} weights beside it in {} need it", dtype_name(beside.dtype()), beside.tensor->file));
}

Grid Module::own_part(const Grid& grid) const {
  if (!grid.is(shape_.parts, 1) && !grid.is(1, shape_.parts)) return grid;
  return {grid.tensor,
          grid.data + shape_.part * (grid.rows == 1 ? grid.col_stride : grid.row_stride),
          1,
          1,
          grid.row_stride,
          grid.col_stride};
}

QuantMatrix Module::matrix(const Plane& codes) const {
  return {.rows = {.count = rows()}, .cols = {.count = cols()}, .codes = codes};
}

void Module::expect(const Grid& grid, int64_t rows, int64_t cols, std::string_view layout) const {
  if (grid.is(rows, cols)) return;
  grid.refuse(fmt::format("{} of {} outputs and {} inputs needs [{}, {}]{}. The weights do not match the config",
                          layout, shape_.rows, shape_.cols, rows, cols, shape_.experts == 0 ? "" : " for each expert"));
}

void Module::refuse_shape(const Grid& grid, std::string_view layout) const {
  grid.refuse(fmt::format("that fits no {} of {} outputs and {} inputs. The weights do not match the config", layout,
                          rows(), cols()));
}

}  // namespace nibble
