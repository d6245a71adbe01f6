#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "formats/byte_codes.h"
#include "formats/name_rules.h"
#include "formats/readers.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

constexpr std::array<std::string_view, 8> kFourBitAlgorithms = {
    "nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "nvfp4_awq", "w4a16_awq", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"};
constexpr std::array<std::string_view, 5> kEightBitAlgorithms = {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo",
                                                                 "mxfp8", "w8a16"};

void refuse_zero_points(const Config& rule) {
  if (rule["has_zero_point"].flag_or(false)) {
    rule["has_zero_point"].refuse("nibble reads only ModelOpt's symmetric weights");
  }
}

int bits_of(const Config& algorithm) {
  const std::string name = algorithm.lowercase_or("");
  if (std::ranges::count(kFourBitAlgorithms, name) != 0) return 4;
  if (std::ranges::count(kEightBitAlgorithms, name) != 0) return 8;
  algorithm.refuse(fmt::format("nibble reads only {}, {} and mixed_precision", fmt::join(kFourBitAlgorithms, ", "),
                               fmt::join(kEightBitAlgorithms, ", ")));
}

bool has_fp8_input(const Config& algorithm) {
  const std::string name = algorithm.lowercase_or("");
  return name == "fp8" || name == "fp8_per_channel_per_token" || name == "mxfp8";
}

class ModelOpt final : public Format {
 public:
  explicit ModelOpt(const Config& config) : fp8_input_(has_fp8_input(config["quant_algo"])) {
    refuse_zero_points(config);
    // Only the KV cache is quantized when there is no algorithm.
    if (config["quant_algo"].lowercase_or("mixed_precision") != "mixed_precision") {
      bits_ = bits_of(config["quant_algo"]);
    }
    hints_.add_group(config["group_size"]);
    for (const auto& [name, rule] : config["quantized_layers"].members()) {
      refuse_zero_points(rule);
      rules_.add_name(name, bits_of(rule["quant_algo"]));
      if (has_fp8_input(rule["quant_algo"])) fp8_inputs_.add_name(name, 0);
      hints_.add_group(rule["group_size"]);
    }
    hints_.groups.push_back(16);
    for (const Config& name : config.any_of({"exclude_modules", "ignore"}).items()) {
      rules_.add_glob(name.text(), kUnquantizedBits);
    }
  }

 private:
  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    std::optional<Grid> codes = take_narrow_weight(module);
    if (!codes) codes = module.take("weight_packed");
    if (!codes) return std::nullopt;
    QuantMatrix matrix = read_codes(module, *codes);
    attach_scales(module, matrix, module.need("weight_scale", *codes), hints_);
    attach_global_scale(module, matrix, "weight_scale_2", *codes);
    return matrix;
  }

  static QuantMatrix read_codes(const Module& module, const Grid& codes) {
    if (codes.dtype() != DType::u8) return byte_matrix(module, codes);
    // W4A16_AWQ pairs outputs, where FP4 pairs inputs.
    if (codes.is(ceil_div(module.rows(), 2), module.cols())) {
      return module.matrix(codes.packed_down_columns(Element::signed_int, 4));
    }
    return fp4_matrix(module, codes);
  }

  void add_transforms(const Module& module, QuantMatrix& matrix) override {
    if (const std::optional<Grid> factors = module.take("pre_quant_scale")) {
      matrix.input_factors = factors->float_list(module.cols());
    }
  }

  int declared_bits(const Module& module) const override { return rules_.find(module.name()).value_or(bits_); }

  bool quantizes_input(const Module& module) const override { return fp8_input_ || fp8_inputs_.matches(module.name()); }

  bool fp8_input_;
  NameRules fp8_inputs_;  // with mixed precision
  int bits_ = 0;
  ScaleHints hints_;
  NameRules rules_;
};

}  // namespace

std::unique_ptr<Format> open_modelopt(const QuantSettings& settings) {
  return std::make_unique<ModelOpt>(settings.config);
}

}  // namespace nibble
