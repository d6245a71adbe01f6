#include "formats/scale_grid.h"

#include <algorithm>
#include <bit>
#include <charconv>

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

void attach_scales(const Module& module, QuantMatrix& matrix, const Grid& scales, const ScaleHints& hints) {
  matrix.scales = scale_plane(scales);
  matrix.groups = scales.cols;
  if (scales.rows == module.rows()) {
    matrix.rows.block = 1;
    matrix.cols.block = group_size(module, scales, hints);
  } else if (scales.is(ceil_div(module.rows(), hints.block_rows), ceil_div(module.cols(), hints.block_cols)) &&
             scales.size() > 1) {
    matrix.rows.block = hints.block_rows;
    matrix.cols.block = hints.block_cols;
  } else if (scales.size() > 1) {
    module.refuse_shape(scales, fmt::format("scales per tensor, row, group or {}x{} block in a matrix",
                                            hints.block_rows, hints.block_cols));
  }
}

void attach_plain_zeros(const Module& module, QuantMatrix& matrix, const Grid& zeros, const Grid& scales) {
  module.expect(zeros, scales.rows, scales.cols, "the zero points' tensor in a matrix");
  matrix.zeros = zeros.numbers();
}

void attach_column_groups(const Module& module, QuantMatrix& matrix, std::string_view suffix) {
  const std::optional<Grid> groups = module.take(suffix);
  if (!groups) return;
  if (groups->dtype() != DType::i32 && groups->dtype() != DType::i64) groups->refuse("it must be I32");
  module.expect(*groups, module.cols(), 1, "the group index of a matrix");
  matrix.column_groups = groups->packed_along_rows(Element::signed_int, 32);
}

}  // namespace nibble
