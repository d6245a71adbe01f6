#include "cli/commands/compare/matrix_distance.h"

#include <algorithm>
#include <cmath>

#include "base/os/thread_pool.h"
#include "base/os/topology.h"
#include "quant/matrix_values.h"
#include "quant/sources/decode_source.h"
#include "quant/sources/rounded_source.h"

namespace nibble {
namespace {

constexpr int64_t kSampledWeights = 1 << 17;

struct SquaredError {
  double difference = 0;
  double size = 0;

  void add(double ours, double theirs) {
    difference += (ours - theirs) * (ours - theirs);
    size += theirs * theirs;
  }

  double relative() const {
    const double error = difference == 0 ? 0 : std::sqrt(difference / size);
    return std::isnan(error) ? INFINITY : error;
  }
};

double relative_error(const QuantMatrix& quantized, const QuantMatrix& original, std::optional<CodeKind> at_load = {}) {
  std::optional<RoundedSource> rounded;
  if (at_load) rounded.emplace(quantized, rounded_encoding(quantized.rows.count, quantized.cols.count, *at_load, 1));
  const MatrixValues ours(quantized);
  const MatrixValues theirs(original);
  const int64_t step = std::max<int64_t>(1, quantized.rows.count * quantized.cols.count / kSampledWeights) | 1;
  SquaredError error;
  for (int64_t row = 0; row < quantized.rows.count; row += step) {
    const std::vector<float> loaded = rounded ? decode_rows(*rounded, row, 1) : std::vector<float>();
    for (int64_t col = 0; col < quantized.cols.count; ++col) {
      error.add(rounded ? loaded[col] : ours.weight(row, col), theirs.weight(row, col));
    }
  }
  return error.relative();
}

void require_same_shape(const ModelSpec& ours, const ModelSpec& theirs) {
  const auto same = [](const MatrixSpec& a, const MatrixSpec& b) {
    return a.role == b.role && a.rows == b.rows && a.cols == b.cols && a.copies == b.copies;
  };
  if (!std::ranges::equal(ours.matrices, theirs.matrices, same) ||
      !std::ranges::equal(ours.vectors, theirs.vectors, {}, &VectorSpec::size, &VectorSpec::size)) {
    fail(
        "the two are different models: a {} of {} layers, {} wide, with {} tokens, and a {} of {} layers, {} wide, "
        "with {} tokens. Their matrices must have the same sizes",
        ours.family, ours.decoder.layers.size(), ours.decoder.hidden, ours.vocab, theirs.family,
        theirs.decoder.layers.size(), theirs.decoder.hidden, theirs.vocab);
  }
}

std::string find_caveat(const LoadPlan& quantized, const LoadPlan& original) {
  constexpr double kUnrelated = 0.7;
  constexpr double kMoreThanRounding = 0.02;
  const Binding& ours = *quantized.binding;
  const Binding& theirs = *original.binding;
  for (const std::vector<QuantMatrix>& copies : ours.matrices) {
    if (std::ranges::any_of(copies, &QuantMatrix::has_transforms)) {
      return "the export applies a rotation or smoothing factors at run time";
    }
  }
  const MatrixId embedding = quantized.spec->decoder.embedding;
  if (relative_error(ours.matrices[embedding].front(), theirs.matrices[embedding].front()) > kUnrelated) {
    return "the embedding is unlike the original's, as it is when a rotation was folded into the weights";
  }
  for (size_t id = 0; id < ours.vectors.size(); ++id) {
    SquaredError error;
    for (int64_t i = 0; i < quantized.spec->vectors[id].size; ++i) {
      error.add(ours.vectors[id].value(i, 0), theirs.vectors[id].value(i, 0));
    }
    if (error.relative() > kMoreThanRounding) {
      return fmt::format("{} differs from the original's, as it does when smoothing was folded into the weights",
                         printable(ours.vectors[id].name));
    }
  }
  return "";
}

}  // namespace

Distances measure_distances(const LoadPlan& quantized, const LoadPlan& original) {
  require_same_shape(*quantized.spec, *original.spec);
  std::vector<MatrixDistance> all;
  std::vector<std::pair<size_t, size_t>> places;
  for (size_t id = 0; id < quantized.spec->matrices.size(); ++id) {
    const MatrixSpec& spec = quantized.spec->matrices[id];
    for (size_t copy = 0; copy < quantized.binding->matrices[id].size(); ++copy) {
      const std::string tensor = printable(quantized.binding->matrices[id][copy].codes.name);
      // A fused or stacked tensor holds several matrices.
      const bool shared = tensor.find("gate_up_proj") != std::string::npos ||
                          tensor.find("qkv_proj") != std::string::npos || spec.copies > 1;
      all.push_back({!shared ? tensor
                             : fmt::format("{} ({}{})", tensor, spec.role,
                                           spec.copies > 1 ? fmt::format(", expert {}", copy) : "")});
      places.emplace_back(id, copy);
    }
  }
  ThreadPool(usable_cores()).for_each(std::ssize(all), [&](int64_t index, int /*thread*/) {
    const auto [id, copy] = places[index];
    all[index].error = relative_error(quantized.binding->matrices[id][copy], original.binding->matrices[id][copy],
                                      quantized.codes_at_load(static_cast<MatrixId>(id), static_cast<int>(copy)));
  });
  std::ranges::stable_sort(all, std::greater(), &MatrixDistance::error);
  const auto differing = std::ranges::find(all, 0, &MatrixDistance::error) - all.begin();
  const double median = all[differing / 2].error;
  return {std::move(all), median, find_caveat(quantized, original)};
}

}  // namespace nibble
