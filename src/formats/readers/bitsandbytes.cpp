#include <bit>
#include <numeric>

#include "formats/byte_codes.h"
#include "formats/readers.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

// The power of two that cuts `count` values into the blocks that `grid` has. Reading it from the quant state
// would take more than the header.
int64_t block_size(const Module& module, const Grid& grid, int64_t count) {
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(count, grid.size()))));
  if (ceil_div(count, size) != grid.size() || grid.cols != 1) {
    module.refuse_shape(grid, "bitsandbytes block size in a matrix");
  }
  return size;
}

// Blocks run over the flattened matrix and their scales may be quantized again, so they are worked out once, on a
// grid fine enough that no cell crosses the end of a block or of a row.
struct FlatScales {
  Plane absmax;
  int64_t block = 0;
  int64_t cell = 0;
  int64_t cells = 0;
  const Tensor* state = nullptr;
  Plane nested_table;
  Plane nested_absmax;
  int64_t nested_block = 0;

  std::shared_ptr<const std::vector<float>> operator()() const {
    const Config settings =
        Config::parse({reinterpret_cast<const char*>(state->bytes.data()), state->bytes.size()}, state->name);
    if (cells * cell > block && settings["blocksize"].size() != block) {
      settings["blocksize"].refuse(fmt::format("the length of {} gives {}", absmax.name, block));
    }
    const auto offset = static_cast<float>(nested_table ? settings["nested_offset"].number() : 0);
    std::vector<float> scales(cells);
    for (int64_t i = 0; i < cells; ++i) {
      const int64_t at = i * cell / block;
      scales[i] = nested_table
                      ? nested_table.value(absmax.field(at, 0), 0) * nested_absmax.value(at / nested_block, 0) + offset
                      : absmax.value(at, 0);
    }
    return std::make_shared<const std::vector<float>>(std::move(scales));
  }
};

QuantMatrix read_four_bits(const Module& module, const Grid& codes) {
  const int64_t weights = module.rows() * module.cols();
  // Another bnb_4bit_quant_storage only relabels the bytes.
  if (std::ssize(codes.tensor->bytes) * 2 != weights || module.cols() % 2 != 0) {
    module.refuse_shape(codes, "4-bit bitsandbytes matrix");
  }
  QuantMatrix matrix = module.matrix({.data = codes.data,
                                      .name = codes.tensor->name.c_str(),
                                      .line_stride = module.cols() / 2,
                                      .word_stride = 1,
                                      .element = Element::table,
                                      .order = FieldOrder::high_first,
                                      .bits = 4,
                                      .word_bytes = 1});
  matrix.table = module.need("weight.quant_map", codes).float_list(16);

  const Grid state = module.need("weight.quant_state.bitsandbytes__nf4", codes);
  const Grid absmax = module.need("weight.absmax", codes);
  FlatScales scales{.block = block_size(module, absmax, weights), .state = state.tensor};
  scales.cell = std::gcd(scales.block, module.cols());
  scales.cells = weights / scales.cell;
  if (absmax.dtype() == DType::u8) {
    const Grid nested = module.need("weight.nested_absmax", codes);
    scales.absmax = absmax.numbers();
    scales.nested_table = module.need("weight.nested_quant_map", codes).float_list(256);
    scales.nested_absmax = nested.float_list(nested.size());
    scales.nested_block = block_size(module, nested, absmax.size());
  } else {
    scales.absmax = absmax.float_list(absmax.size());
  }

  matrix.rows.block = 1;
  matrix.cols.block = scales.cell;
  matrix.groups = module.cols() / scales.cell;
  matrix.scales = {
      .name = scales.absmax.name, .line_stride = 4 * matrix.groups, .word_stride = 4, .bits = 32, .word_bytes = 4};
  matrix.make_scales = scales;
  return matrix;
}

QuantMatrix read_eight_bits(const Module& module, const Grid& codes) {
  QuantMatrix matrix = byte_matrix(module, codes);
  attach_scales(module, matrix, module.need("SCB", codes), {});
  matrix.fixed_scale = 1.0F / 127;
  if (const std::optional<Grid> format = module.take("weight_format"); format && format->numbers().value(0, 0) != 0) {
    format->refuse("its value names a tiled layout, and nibble reads only rows (0)");
  }
  return matrix;
}

class BitsAndBytes final : public Format {
  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    const Tensor* weight = module.find("weight");
    if (weight == nullptr || (is_wide_float(weight->dtype) && module.find("weight.absmax") == nullptr)) {
      return std::nullopt;
    }
    const Grid codes = *module.take("weight");
    const bool eight_bits = codes.dtype() == DType::i8 && codes.is(module.rows(), module.cols());
    return eight_bits ? read_eight_bits(module, codes) : read_four_bits(module, codes);
  }

  int declared_bits(const Module& /*module*/) const override { return 0; }
};

}  // namespace

std::unique_ptr<Format> open_bitsandbytes(const QuantSettings& /*settings*/) {
  return std::make_unique<BitsAndBytes>();
}

}  // namespace nibble
