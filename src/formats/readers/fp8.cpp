#include "formats/byte_codes.h"
#include "formats/name_rules.h"
#include "formats/readers.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

class Fp8 final : public Format {
 public:
  explicit Fp8(const Config& config) : in_blocks_(config["weight_block_size"]) {
    if (config["fmt"].lowercase_or("e4m3") != "e4m3") config["fmt"].refuse("nibble reads only e4m3");
    hints_.set_block(config["weight_block_size"]);
    for (const Config& name : config.any_of({"ignored_layers", "modules_to_not_convert"}).items()) {
      skipped_.add_glob(name.text());
    }
  }

 private:
  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    const std::optional<Grid> codes = take_narrow_weight(module);
    if (!codes) return std::nullopt;
    // Some checkpoints under this label hold their experts as MXFP4.
    const bool fp4 = is_integer(codes->dtype());
    QuantMatrix matrix = fp4 ? fp4_matrix(module, *codes) : byte_matrix(module, *codes);
    std::optional<Grid> scales = module.take("weight_scale_inv");  // it multiplies, whatever its name says
    if (!scales) scales = module.take("scale");
    if (!scales) scales = module.take("weight_scale");
    if (!scales) scales = module.need(in_blocks_ ? "weight_scale_inv" : "weight_scale", *codes);
    attach_scales(module, matrix, *scales, hints_);
    if (fp4 && matrix.scales.element != Element::e8m0) {
      codes->refuse("an fp8 checkpoint holds F8_E4M3 or MXFP4 weights");
    }
    return matrix;
  }

  int declared_bits(const Module& module) const override {
    return skipped_.matches(module.name()) ? kUnquantizedBits : 8;
  }

  bool in_blocks_;
  ScaleHints hints_;
  NameRules skipped_;
};

}  // namespace

std::unique_ptr<Format> open_fp8(const QuantSettings& settings) { return std::make_unique<Fp8>(settings.config); }

}  // namespace nibble
