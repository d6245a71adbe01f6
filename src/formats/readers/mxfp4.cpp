#include "formats/byte_codes.h"
#include "formats/readers.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

// gpt-oss: only the stacked experts are quantized.
class Mxfp4 final : public Format {
  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    const std::optional<Grid> blocks = module.take("blocks");
    if (!blocks) return std::nullopt;
    QuantMatrix matrix = fp4_matrix(module, *blocks);
    const Grid scales = module.need("scales", *blocks);
    module.expect(scales, module.rows(), ceil_div(module.cols(), 32), "the scales' tensor in an MXFP4 matrix");
    attach_scales(module, matrix, scales, {.groups = {32}});
    return matrix;
  }

  int declared_bits(const Module& /*module*/) const override { return 0; }
};

}  // namespace

std::unique_ptr<Format> open_mxfp4(const QuantSettings& /*settings*/) { return std::make_unique<Mxfp4>(); }

}  // namespace nibble
