#include "formats/format.h"

#include <algorithm>
#include <array>

namespace nibble {
namespace {

QuantMatrix read_dense(const Module& module) {
  const std::optional<Grid> weight = module.take("weight");
  if (!weight) {
    for (const std::string_view codes : {"qweight", "weight_packed", "blocks"}) {
      if (const std::optional<Grid> grid = module.take(codes)) {
        grid->refuse("the config's quantization_config is missing, or names a format that has no such tensor");
      }
    }
    fail("{} has scales but no weights. The export or the download is incomplete", module.name());
  }
  if (!is_wide_float(weight->dtype())) {
    weight->refuse("the config's quantization_config is missing, or names a format that has no such weights");
  }
  module.expect(*weight, module.rows(), module.cols(), "an unquantized matrix");
  return module.matrix(weight->numbers());
}

void note_contradiction(const Module& module, const QuantMatrix& matrix, int declared, FindingList& notes) {
  const int stored = matrix.dense() ? kUnquantizedBits : matrix.codes.bits;
  if (declared == 0 || declared == stored) return;
  // No producer touches these unasked, so their lists often leave them out.
  const bool usually_plain =
      module.kind() != ModuleClass::linear || module.name().ends_with("lm_head") || module.rows() < 32;
  if (matrix.dense() && usually_plain) return;
  notes.add(
      fmt::format("{} is stored as {}, though the config {}. The tensors decide", module.name(), matrix.describe(),
                  declared == kUnquantizedBits ? "leaves it unquantized" : fmt::format("gives it {} bits", declared)));
}

}  // namespace

QuantMatrix Format::read(const Module& module, FindingList& notes) {
  std::optional<QuantMatrix> quantized = read_quantized(module);
  QuantMatrix matrix = quantized ? std::move(*quantized) : read_dense(module);
  if (const std::optional<Grid> bias = module.take("bias")) matrix.bias = bias->float_list(module.rows());
  add_transforms(module, matrix);
  note_contradiction(module, matrix, declared_bits(module), notes);
  note_doubts(module, matrix, notes);
  return matrix;
}

std::string_view Format::reason_to_set_aside(std::string_view tensor) const {
  constexpr std::array<std::string_view, 10> kActivationScales = {
      "input_scale",      "input_scale_2",    "input_zero_point", "input_global_scale",
      "activation_scale", "input_scale_ub",   "output_scale",     "output_zero_point",
      "q_scale",          "prob_output_scale"};
  const bool scales_activations =
      std::ranges::any_of(kActivationScales, [&](std::string_view end) { return tensor.ends_with(end); });
  return scales_activations ? "scales for quantizing activations, which nibble keeps more exact" : "";
}

std::optional<Grid> Format::take_narrow_weight(const Module& module) {
  const Tensor* weight = module.find("weight");
  return weight == nullptr || is_wide_float(weight->dtype) ? std::nullopt : module.take("weight");
}

}  // namespace nibble
