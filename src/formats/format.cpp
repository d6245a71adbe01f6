#include "formats/format.h"

#include <algorithm>

#include "base/strings.h"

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
    throw MissingTensor(module.name() + ".weight", "the scales beside it need it");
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
  matrix.quantized_input = matrix.codes.bits == 8 && quantizes_input(module);
  add_transforms(module, matrix);
  note_contradiction(module, matrix, declared_bits(module), notes);
  note_doubts(module, matrix, notes);
  return matrix;
}

std::string_view Format::reason_to_set_aside(std::string_view tensor) const {
  const auto ends_with_any = [&](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(endings, [&](std::string_view ending) { return tensor.ends_with(ending); });
  };
  if (ends_with_any({"input_scale", "input_scale_2", "input_scale_inv", "input_zero_point", "input_global_scale",
                     "activation_scale", ".act_scale", "input_scale_ub", "output_scale", "output_zero_point", "q_scale",
                     "q_zero_point", "prob_scale", "input_quantizer.scale", "input_quantizer.zero_point",
                     "output_quantizer.scale", "output_quantizer.zero_point"})) {
    return "scales for quantizing activations, which nibble keeps more exact";
  }
  if (ends_with_any({"_amax", ".amax", "quantizer._bias_value", ".act_max", ".imatrix", ".imatrix_cnt"}) ||
      contains(tensor, "_observer.") || contains(tensor, "quantizer.observer.")) {
    return "statistics that calibration left behind";
  }
  return "";
}

std::optional<Grid> Format::take_narrow_weight(const Module& module) {
  const Tensor* weight = module.find("weight");
  return weight == nullptr || is_wide_float(weight->dtype) ? std::nullopt : module.take("weight");
}

}  // namespace nibble
