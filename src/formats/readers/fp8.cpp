#include "base/strings.h"
#include "formats/byte_codes.h"
#include "formats/name_rules.h"
#include "formats/readers.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

struct Fp8Scheme {
  bool in_blocks = false;
  bool scales_divide = false;
  ScaleHints hints;
};

// `rule` is the whole config, or one of GPTQModel's exceptions to it.
Fp8Scheme read_fp8_scheme(const Config& rule, const Config& config) {
  for (const Config& type : {rule["fmt"], rule["format"], rule["checkpoint_format"]}) {
    const std::string name = type.lowercase_or("e4m3");
    // The tensors show their own type, so only a name that is plainly another one matters.
    if (contains(name, "e5m2") || contains(name, "e8m0") || contains(name, "fnuz")) {
      type.refuse("nibble reads only e4m3");
    }
  }
  const auto key = [&](std::string_view name) { return rule[name].or_else(config[name]); };
  // Only GPTQModel writes these two keys, and its scales divide unless it says otherwise.
  const std::string semantics =
      key("weight_scale_semantics").lowercase_or(key("weight_scale_method") ? "inverse" : "multiplier");
  if (semantics != "inverse" && semantics != "multiplier") {
    key("weight_scale_semantics").refuse("nibble knows only inverse and multiplier");
  }
  if (const std::string method = key("weight_scale_method").lowercase_or("row");
      method != "tensor" && method != "row" && method != "block") {
    key("weight_scale_method").refuse("nibble knows only tensor, row and block");
  }
  Fp8Scheme scheme{.in_blocks = static_cast<bool>(key("weight_block_size")), .scales_divide = semantics == "inverse"};
  scheme.hints.set_block(key("weight_block_size"));
  return scheme;
}

class Fp8 final : public Format {
 public:
  explicit Fp8(const QuantSettings& settings) : Fp8(settings.config) {
    const std::string activations = settings.config["activation_scheme"].lowercase_or("");
    quantized_input_ = activations == "dynamic" || activations == "static" || settings.method == "fbgemm_fp8";
  }

 private:
  explicit Fp8(const Config& config) : schemes_{read_fp8_scheme(config, config)} {
    for (const Config& name : config.any_of({"ignored_layers", "modules_to_not_convert"}).items()) {
      skipped_.add_glob(name.text());
    }
    for (const auto& [pattern, rule] : config["dynamic"].members()) {
      if (pattern.starts_with("-:")) {
        skipped_.add_regex(pattern.substr(2));
        continue;
      }
      rules_.add_regex(pattern.substr(pattern.starts_with("+:") ? 2 : 0), static_cast<int>(schemes_.size()));
      schemes_.push_back(read_fp8_scheme(rule, config));
    }
  }

  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    const std::optional<Grid> codes = take_narrow_weight(module);
    if (!codes) return std::nullopt;
    const Fp8Scheme& scheme = schemes_[rules_.find(module.name()).value_or(0)];
    // Some checkpoints under this label hold their experts as MXFP4 or NVFP4.
    const bool fp4 = is_integer(codes->dtype());
    QuantMatrix matrix = fp4 ? fp4_matrix(module, *codes) : byte_matrix(module, *codes);
    attach_scales(module, matrix, module.need(scheme.in_blocks ? "weight_scale_inv" : "weight_scale", *codes),
                  scheme.hints);
    if (fp4 && is_wide_float(matrix.scales.element)) {
      codes->refuse("an fp8 checkpoint holds F8_E4M3, MXFP4 or NVFP4 weights");
    }
    if (fp4) attach_global_scale(module, matrix, "weight_scale_2", *codes);
    if (scheme.scales_divide) invert_scales(module, matrix);
    return matrix;
  }

  int declared_bits(const Module& module) const override {
    return skipped_.matches(module.name()) ? kUnquantizedBits : 8;
  }

  bool quantizes_input(const Module& /*module*/) const override { return quantized_input_; }

  bool quantized_input_ = false;
  std::vector<Fp8Scheme> schemes_;  // the general one first
  NameRules rules_;
  NameRules skipped_;
};

}  // namespace

std::unique_ptr<Format> open_fp8(const QuantSettings& settings) { return std::make_unique<Fp8>(settings); }

}  // namespace nibble
