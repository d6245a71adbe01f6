#include <algorithm>
#include <array>

#include "base/strings.h"
#include "formats/byte_codes.h"
#include "formats/name_rules.h"
#include "formats/readers.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

struct WeightType {
  std::string_view name;
  Element element;
  int bits;
};

constexpr std::array<WeightType, 8> kWeightTypes = {{
    {"fp4", Element::e2m1, 4},
    {"fp6_e2m3", Element::e2m3, 6},
    {"fp6_e3m2", Element::e3m2, 6},
    {"fp8_e4m3", Element::e4m3, 8},
    {"int4", Element::signed_int, 4},
    {"uint4", Element::unsigned_int, 4},
    {"int8", Element::signed_int, 8},
    {"uint8", Element::unsigned_int, 8},
}};

struct Scheme {
  WeightType type{"", Element::bf16, kUnquantizedBits};
  bool grouped = false;
  bool symmetric = false;
  bool quantized_input = false;
  ScaleHints hints;
};

void require_usual_scales(const Config& spec) {
  for (const Config& type : {spec["scale_format"], spec["scale_type"]}) {
    if (contains(type.json(), "e5m3")) type.refuse("nibble does not read such scales");
  }
  if (spec["zero_point_type"].lowercase_or("int32") != "int32") {
    spec["zero_point_type"].refuse("nibble reads only integer zero points");
  }
  // In a square matrix, scales along the other axis have the same shape.
  const std::string scheme = spec["qscheme"].text_or("");
  const int64_t axis = spec["ch_axis"].integer_or(scheme == "per_group" ? 1 : 0);
  const bool along_inputs = axis == 1 || axis == -1;
  if (scheme == "per_channel" && along_inputs) spec["ch_axis"].refuse("nibble reads only a scale for each output (0)");
  if (scheme == "per_group" && !along_inputs) spec["ch_axis"].refuse("nibble reads only groups of inputs (1 or -1)");
}

Scheme read_scheme(const Config& config) {
  if (config["bias"]) config["bias"].refuse("nibble does not read quantized biases");
  const std::vector<Config> steps = config["weight"].items();
  if (steps.empty()) return {};
  if (steps.size() > 2 || (steps.size() == 2 && !steps[1]["is_scale_quant"].flag_or(false))) {
    config["weight"].refuse("nibble does not read weights that were quantized in two steps");
  }
  const Config& spec = steps.front();
  const std::string name = spec["dtype"].lowercase_or("");
  if (name == "bfloat16" || name == "float16") return {};
  const auto* type = std::ranges::find(kWeightTypes, name, &WeightType::name);
  if (type == kWeightTypes.end()) {
    spec["dtype"].refuse("nibble reads only fp4, fp6_e2m3, fp6_e3m2, fp8_e4m3, int4, uint4, int8 and uint8");
  }
  require_usual_scales(spec);
  if (steps.size() == 2 && steps[1]["dtype"].lowercase_or("fp8_e4m3") != "fp8_e4m3") {
    steps[1]["dtype"].refuse("nibble reads quantized scales only as fp8_e4m3");
  }
  Scheme scheme{.type = *type, .grouped = spec["qscheme"].text_or("") == "per_group"};
  scheme.symmetric = type->element == Element::signed_int && spec["symmetric"].flag_or(false);
  const std::vector<Config> input = config["input_tensors"].items();
  scheme.quantized_input = !input.empty() && input.front()["dtype"].lowercase_or("") == name;
  scheme.hints.add_group(spec["group_size"]);
  scheme.hints.set_block(spec["block_size"]);
  return scheme;
}

// Smoothing and GPTQ only choose the values, but these must also run at inference.
void refuse_online_algorithms(const Config& algorithms) {
  for (const Config& algorithm : algorithms.items()) {
    if (algorithm["name"].lowercase_or("") == "svdquant") {
      algorithm["name"].refuse("nibble does not implement its low-rank branch");
    }
    for (const std::string_view key : {"online_r1_rotation", "r3", "r4", "online_had", "online_config"}) {
      const Config value = algorithm[key];
      if (value && value.json() != "false") value.refuse("nibble does not implement Quark's run-time rotations");
    }
  }
}

class Quark final : public Format {
 public:
  explicit Quark(const Config& config) {
    refuse_online_algorithms(config["algo_config"]);
    const Config exported = config["export"];
    const std::string pack_method = exported["pack_method"].text_or("reorder");
    if (pack_method != "order" && pack_method != "reorder") {
      exported["pack_method"].refuse("it must be order or reorder");
    }
    order_ = pack_method == "order" ? FieldOrder::stream : FieldOrder::interleaved;
    if (exported["weight_format"].text_or("real_quantized") != "real_quantized") {
      exported["weight_format"].refuse("nibble reads only real_quantized exports");
    }
    schemes_.push_back(read_scheme(config["layer_type_quant_config"]["Linear"].or_else(config["global_quant_config"])));
    for (const auto& [glob, scheme] : config["layer_quant_config"].members()) {
      // The first match wins, so a plain name may not jump ahead of an earlier pattern.
      if (rules_.matches(glob)) continue;
      rules_.add_glob(glob, static_cast<int>(schemes_.size()));
      schemes_.push_back(read_scheme(scheme));
    }
    for (const Config& glob : config["exclude"].items()) excluded_.add_glob(glob.text());
  }

 private:
  const Scheme& scheme_of(const Module& module) const { return schemes_[rules_.find(module.name()).value_or(0)]; }

  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    const std::optional<Grid> codes = take_narrow_weight(module);
    if (!codes) return std::nullopt;
    const Scheme& scheme = scheme_of(module);
    const bool is_fp8 = !is_integer(codes->dtype());
    if (!is_fp8 && is_integer(scheme.type.element)) return read_integers(module, *codes, scheme);

    QuantMatrix matrix = is_fp8 ? byte_matrix(module, *codes) : read_packed_floats(module, *codes, scheme);
    attach_scales(module, matrix, module.need("weight_scale", *codes), scheme.hints);
    attach_global_scale(module, matrix, "weight_scale_2", *codes);
    return matrix;
  }

  static QuantMatrix read_packed_floats(const Module& module, const Grid& codes, const Scheme& scheme) {
    if (scheme.type.bits == 4) return fp4_matrix(module, codes);
    if (scheme.type.bits != 6) codes.refuse("its scheme in the config has no such weights");
    return fp6_matrix(module, codes, scheme.type.element);
  }

  // Grouped integers are stored inputs first, and packed along the outputs.
  QuantMatrix read_integers(const Module& module, const Grid& stored, const Scheme& scheme) const {
    const auto upright = [&](const Grid& grid) { return scheme.grouped ? grid.transposed() : grid; };
    const Element element = scheme.type.element;
    const int per_word = scheme.type.bits == 4 ? 8 : 1;
    if (stored.word_bits() != scheme.type.bits * per_word) {
      stored.refuse(fmt::format("the config makes it {}, which is not stored so", scheme.type.name));
    }
    const int64_t lines = scheme.grouped ? module.cols() : module.rows();
    module.expect(stored, lines, ceil_div(module.rows() + module.cols() - lines, per_word),
                  fmt::format("an {} matrix", scheme.type.name));
    const Grid codes = upright(stored);
    QuantMatrix matrix = module.matrix(per_word == 1    ? codes.packed_along_rows(element, 8)
                                       : scheme.grouped ? codes.packed_down_columns(element, 4, order_)
                                                        : codes.packed_along_rows(element, 4, order_));

    const Grid stored_scales = module.need("weight_scale", stored);
    const Grid scales = stored_scales.cols == module.rows() ? upright(stored_scales) : stored_scales;
    attach_scales(module, matrix, scales, scheme.hints);

    matrix.symmetric = scheme.symmetric;
    if (scheme.symmetric && module.find("weight_zero_point") == nullptr) return matrix;
    const Grid zeros = upright(module.need("weight_zero_point", stored));
    if (per_word == 1 || scales.size() == 1) {
      attach_plain_zeros(module, matrix, zeros, scales);
    } else {
      if (zeros.word_bits() != 32) zeros.refuse("4-bit zero points are packed in I32");
      module.expect(zeros, ceil_div(scales.rows, 8), scales.cols, "the zero points' tensor in a matrix");
      matrix.zeros = zeros.packed_down_columns(element, 4, order_);
    }
    return matrix;
  }

  int declared_bits(const Module& module) const override {
    return excluded_.matches(module.name()) ? kUnquantizedBits : scheme_of(module).type.bits;
  }

  bool quantizes_input(const Module& module) const override { return scheme_of(module).quantized_input; }

  FieldOrder order_ = FieldOrder::interleaved;
  std::vector<Scheme> schemes_;  // the global one first
  NameRules rules_;
  NameRules excluded_;
};

}  // namespace

std::unique_ptr<Format> open_quark(const QuantSettings& settings) { return std::make_unique<Quark>(settings.config); }

}  // namespace nibble
