#include "formats/scale_grid.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace nibble {
namespace {

int64_t group_size(const Module& module, const Grid& scales, const ScaleHints& hints) {
  const int64_t inputs = module.cols();
  const auto fits = [&](int64_t group) { return ceil_div(inputs, group) == scales.cols; };
  if (const auto declared = std::ranges::find_if(hints.groups, fits); declared != hints.groups.end()) return *declared;
  if (scales.cols == 1) return kWholeAxis;
  const int64_t even = inputs / scales.cols;
  if (inputs % scales.cols != 0) module.refuse_shape(scales, "declared group size in a matrix");
  if (const auto padded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
      padded != even && fits(padded)) {
    scales.refuse(fmt::format("the config does not say whether its groups hold {} or {} inputs. Correct group_size",
                              even, padded));
  }
  return even;
}

Plane scale_plane(const Grid& scales) {
  if (scales.dtype() == DType::u8) return scales.packed_along_rows(Element::e8m0, 8);
  if (is_integer(scales.dtype())) scales.refuse("scales must be floating-point numbers or exponent bytes");
  return scales.numbers();
}

}  // namespace

void ScaleHints::add_group(const Config& size) {
  if (size.integer_or(0) > 0 && std::ranges::count(groups, size.size()) == 0) groups.push_back(size.size());
}

void ScaleHints::set_block(const Config& size) {
  if (!size) return;
  const std::vector<Config> items = size.items();
  if (size.is_text()) {
    const std::string text = size.text();
    const char* end = text.data() + text.size();
    const char* separator = std::from_chars(text.data(), end, block_rows).ptr;
    if (separator == end || std::from_chars(separator + 1, end, block_cols).ptr != end) block_rows = 0;
  } else {
    block_rows = items.size() == 2 ? items[0].size() : 0;
    block_cols = items.size() == 2 ? items[1].size() : 0;
  }
  if (std::min(block_rows, block_cols) < 1 || std::max(block_rows, block_cols) > Config::kMaxSize) {
    size.refuse("it must give a block's rows and columns");
  }
  if (block_rows == 1) groups.push_back(block_cols);
}

void attach_scales(const Module& module, QuantMatrix& matrix, const Grid& stored, const ScaleHints& hints) {
  const bool in_blocks =
      stored.is(ceil_div(module.rows(), hints.block_rows), ceil_div(module.cols(), hints.block_cols)) &&
      stored.size() > 1;
  // Two or three scales can be a column of blocks, or one for each fused matrix. Only the latter come as a list.
  const bool is_list = stored.tensor->shape.size() == (module.stacked() ? 2U : 1U);
  const Grid scales = in_blocks && !is_list ? stored : module.own_part(stored);
  matrix.scales = scale_plane(scales);
  matrix.groups = scales.cols;
  if (scales.rows == module.rows()) {
    matrix.rows.block = 1;
    matrix.cols.block = group_size(module, scales, hints);
  } else if (in_blocks && scales.size() > 1) {
    matrix.rows.block = hints.block_rows;
    matrix.cols.block = hints.block_cols;
  } else if (scales.size() > 1) {
    module.refuse_shape(scales, fmt::format("scales per tensor, row, group or {}x{} block in a matrix",
                                            hints.block_rows, hints.block_cols));
  }
}

void invert_scales(const Module& module, QuantMatrix& matrix) {
  const int64_t rows = ceil_div(module.rows(), matrix.rows.block);
  matrix.make_scales = [divisors = matrix.scales, rows, cols = matrix.groups] {
    std::vector<float> scales(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i) {
      const float divisor = divisors.value(i / cols, i % cols);
      scales[i] = std::isfinite(divisor) ? 1 / divisor : divisor;  // so that the repacker still refuses it
    }
    return std::make_shared<const std::vector<float>>(std::move(scales));
  };
  matrix.scales = {
      .name = matrix.scales.name, .line_stride = 4 * matrix.groups, .word_stride = 4, .bits = 32, .word_bytes = 4};
}

void attach_global_scale(const Module& module, QuantMatrix& matrix, std::string_view usual_suffix, const Grid& codes) {
  std::string_view suffix = usual_suffix;
  if (module.find(suffix) == nullptr) {
    const std::string_view other = suffix == "weight_scale_2" ? "weight_global_scale" : "weight_scale_2";
    if (module.find(other) != nullptr) {
      suffix = other;
    } else if (matrix.scales.element != Element::e4m3) {
      return;
    }
  }
  const Grid scale = module.need(suffix, codes);
  if (matrix.scales.element == Element::e8m0 && matrix.cols.block != 32) {
    scale.refuse("the scales under it are plain bytes, where NVFP4 has F8_E4M3, and nibble cannot tell their type");
  }
  matrix.global_scale = module.own_part(scale).float_list(1);
  matrix.global_scale_divides = suffix == "weight_global_scale";
}

void attach_plain_zeros(const Module& module, QuantMatrix& matrix, const Grid& zeros, const Grid& scales) {
  module.expect(zeros, scales.rows, scales.cols, "the zero points' tensor in a matrix");
  matrix.zeros = (matrix.rows.block == kWholeAxis ? module.own_part(zeros) : zeros).numbers();
}

void attach_column_groups(const Module& module, QuantMatrix& matrix, std::string_view suffix, bool reordered) {
  const std::optional<Grid> groups = module.take(suffix);
  if (!groups) return;
  if (groups->dtype() != DType::i32 && groups->dtype() != DType::i64) groups->refuse("it must be I32");
  module.expect(*groups, module.cols(), 1, "the group index of a matrix");
  matrix.column_groups = groups->packed_along_rows(Element::signed_int, 32);
  matrix.indexed_inputs = module.cols();
  matrix.groups_reordered = reordered;
}

}  // namespace nibble
