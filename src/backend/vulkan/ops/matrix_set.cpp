#include "backend/vulkan/ops/matrix_set.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace nibble::vulkan {
namespace {

bool same_input(const MatrixView& one, const MatrixView& other) {
  const auto input = [](const MatrixView& view) {
    const RotationView& turn = view.input_rotation;
    return std::tie(view.inputs, view.cols, view.first_input, view.column_order, view.input_factors, turn.matrix,
                    turn.size, turn.before, turn.after);
  };
  return input(one) == input(other);
}

bool rotates(const MatrixView& view) { return view.output_rotation.size != 0; }

// The views of both in turn, if every pair agrees.
std::optional<MatrixSet> pair_up(Gpu& gpu, std::span<const MatrixView> gates, std::span<const MatrixView> ups) {
  std::vector<MatrixView> pairs;
  if (gates.size() != ups.size()) return std::nullopt;
  for (size_t index = 0; index < ups.size(); ++index) {
    const MatrixView& gate = gates[index];
    const MatrixView& up = ups[index];
    if (gate.kind != up.kind || gate.rows != up.rows || !same_input(gate, up) || rotates(gate) || rotates(up)) {
      return std::nullopt;
    }
    pairs.insert(pairs.end(), {gate, up});
  }
  return MatrixSet(gpu, pairs, true);
}

std::vector<MatrixView> whole_views(std::span<const GpuMatrix* const> matrices) {
  std::vector<MatrixView> views;
  for (const GpuMatrix* matrix : matrices) {
    if (matrix != nullptr && matrix->parts.size() > 1) {
      fail(
          "a matrix of an expert or a head is larger than this GPU allocates at once. Use more ranks, or another "
          "--device");
    }
    views.push_back(matrix == nullptr ? MatrixView{} : matrix->view());
  }
  return views;
}

}  // namespace

MatrixSet::MatrixSet(Gpu& gpu, std::span<const MatrixView> views, bool in_pairs)
    : table(gpu.upload(views)), entries(static_cast<int>(views.size()) / (in_pairs ? 2 : 1)), paired(in_pairs) {
  const MatrixView* first = nullptr;
  for (size_t index = 0; index < views.size(); index += paired ? 2 : 1) {
    const MatrixView& view = views[index];
    if (view.rows == 0) continue;
    if (first == nullptr) {
      first = &view;
      first_present = table + index * sizeof(MatrixView);
    }
    if (std::ranges::count(kinds, view.kind) == 0) kinds.push_back(view.kind);
    max_rows = std::max(max_rows, view.rows);
    max_cols = std::max(max_cols, view.cols);
    tiles += ceil_div(view.rows, kTileRows);
    rows = std::max(rows, view.first_output + view.rows);
    width = std::max(width, view.first_output + view.rows - view.output_rotation.before - view.output_rotation.after);
    reads_in_place = reads_in_place && view.inputs == view.cols && view.first_input % 4 == 0 &&
                     view.column_order == 0 && view.input_factors == 0 && view.input_rotation.size == 0;
    shares_input = shares_input && same_input(*first, view);
    rotates_output = rotates_output || rotates(view);
  }
}

std::vector<MatrixSet> side_by_side(Gpu& gpu, std::span<const GpuMatrix* const> matrices) {
  std::vector<MatrixSet> sets;
  std::vector<MatrixView> run;
  int width = 0;
  for (const GpuMatrix* matrix : matrices) {
    if (!run.empty() && (!same_input(run.front(), matrix->view()) || rotates(run.front()) || rotates(matrix->view()))) {
      sets.emplace_back(gpu, std::exchange(run, {}));
      width = 0;
    }
    for (const MatrixView& part : matrix->parts) run.emplace_back(part).first_output += width;
    width += matrix->rows;
  }
  sets.emplace_back(gpu, run);
  return sets;
}

MatrixSet by_head(Gpu& gpu, std::span<const GpuMatrix* const> matrices, int input_stride, int output_stride) {
  std::vector<MatrixView> views = whole_views(matrices);
  for (int head = 0; MatrixView & view : views) {
    view.first_input = head * input_stride;
    view.first_output = head++ * output_stride;
  }
  return {gpu, views};
}

MatrixSet by_expert(Gpu& gpu, std::span<const GpuMatrix* const> matrices) { return {gpu, whole_views(matrices)}; }

GatedSets gated(Gpu& gpu, const GpuMatrix* gate, const GpuMatrix& up) {
  if (gate == nullptr) return {.ups = {gpu, up.parts}};
  return {MatrixSet(gpu, gate->parts), {gpu, up.parts}, pair_up(gpu, gate->parts, up.parts)};
}

GatedSets gated_experts(Gpu& gpu, std::span<const GpuMatrix* const> gates, std::span<const GpuMatrix* const> ups) {
  if (std::ranges::count(gates, nullptr) == std::ssize(gates)) return {.ups = by_expert(gpu, ups)};
  return {by_expert(gpu, gates), by_expert(gpu, ups), pair_up(gpu, whole_views(gates), whole_views(ups))};
}

}  // namespace nibble::vulkan
