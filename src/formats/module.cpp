#include "formats/module.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace nibble {

bool Module::exists() const {
  constexpr std::array<std::string_view, 7> kSuffixes = {"weight",       "weight_packed", "qweight", "blocks",
                                                         "weight_scale", "scales",        "qzeros"};
  return std::ranges::any_of(kSuffixes, [&](std::string_view suffix) { return find(suffix) != nullptr; });
}

const Tensor* Module::find(std::string_view suffix) const {
  thread_local std::string candidate;
  const auto lookup = [&](std::string_view separator, std::string_view ending) {
    return ledger_->store().find(candidate.assign(name_).append(separator).append(ending));
  };
  const Tensor* tensor = lookup(".", suffix);
  if (tensor != nullptr || shape_.experts == 0) return tensor;
  // A stack is a bare parameter, so its companions are its siblings: X, X_weight_scale, X_scale_inv.
  tensor = lookup("_", suffix);
  return tensor == nullptr && suffix.starts_with("weight") ? lookup("", suffix.substr(6)) : tensor;
}

std::optional<Grid> Module::take(std::string_view suffix) const {
  const Tensor* tensor = find(suffix);
  if (tensor == nullptr) return std::nullopt;
  ledger_->take(tensor->name);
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
  const std::string missing = fmt::format("{}{}{}", name_, shape_.experts == 0 ? "." : "_", suffix);
  fail("{} is missing, and the {} weights beside it in {} need it. {}The export or the download is incomplete", missing,
       dtype_name(beside.dtype()), beside.tensor->file, ledger_->store().explain_absence(missing));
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
