#include "quant/encoding_choice.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace nibble {
namespace {

constexpr std::array kKernelGroups = {128, 64, 32, 16};

CodeKind code_kind(const Plane& codes) {
  switch (codes.element) {
    case Element::table: return CodeKind::table4;
    case Element::e2m1: return CodeKind::fp4;
    case Element::e2m3:  // E4M3 holds every 6-bit float exactly
    case Element::e3m2:
    case Element::e4m3: return CodeKind::fp8;
    case Element::f16: return CodeKind::f16;
    case Element::bf16: return CodeKind::bf16;
    case Element::f32: return CodeKind::f32;
    default: return codes.bits <= 4 ? CodeKind::int4 : CodeKind::int8;
  }
}

ScaleKind scale_kind(const Plane& scales) {
  if (!scales) return ScaleKind::none;
  switch (scales.element) {
    case Element::e4m3: return ScaleKind::e4m3;
    case Element::e8m0: return ScaleKind::e8m0;
    case Element::f16: return ScaleKind::f16;
    case Element::bf16: return ScaleKind::bf16;
    default: return ScaleKind::f32;
  }
}

void set_width(Encoding& encoding, int group, int64_t cols, int column_multiple) {
  encoding.group = group;
  encoding.cols = round_up(cols, std::lcm(std::max(group, 1), column_multiple));
}

std::vector<int64_t> likely_members(const QuantMatrix& matrix) {
  const Axis& cols = matrix.cols;
  std::vector<int64_t> members(matrix.groups);
  for (int64_t col = 0; col < cols.count; ++col) ++members[std::min(cols.stored(col) / cols.block, matrix.groups - 1)];
  return members;
}

}  // namespace

int aligned_group(const Axis& cols) {
  if (cols.block == kWholeAxis) return kOneGroupPerRow;
  for (const int group : kKernelGroups) {
    if (cols.block % group == 0 && cols.first % group == 0) return group;
  }
  return cols.first / cols.block == cols.stored(cols.count - 1) / cols.block ? kOneGroupPerRow : -1;
}

bool allows_w8a8(const QuantMatrix& matrix) {
  constexpr int kBlock = 128;
  if (!matrix.quantized_input || matrix.input_factors || matrix.cols.rotation_size != 0) return false;
  const Encoding encoding = planned_encoding(matrix, kBlock);
  if (encoding.codes == CodeKind::fp8 && encoding.group == kBlock) return true;
  return encoding.group == kOneGroupPerRow && !encoding.has_zeros;
}

void fit_padded_groups(Encoding& encoding, const std::vector<int64_t>& members, int column_multiple) {
  Encoding best;
  for (const int group : kKernelGroups) {
    int64_t cols = 0;
    for (const int64_t count : members) cols += round_up(count, group);
    set_width(encoding, group, cols, column_multiple);
    if (best.cols == 0 || encoding.bytes_per_row() < best.bytes_per_row()) best = encoding;
  }
  encoding = best;
}

Encoding planned_encoding(const QuantMatrix& matrix, int column_multiple) {
  Encoding encoding{.codes = code_kind(matrix.codes),
                    .scales = scale_kind(matrix.scales),
                    .rows = matrix.rows.count,
                    .inputs = matrix.cols.count};
  encoding.has_zeros =
      is_integer(matrix.codes.element) && (matrix.zeros ? !matrix.symmetric : matrix.codes.middle_value() != 0);
  if (const int group = aligned_group(matrix.cols); group >= 0) {
    set_width(encoding, group, encoding.inputs, column_multiple);
  } else {
    fit_padded_groups(encoding, likely_members(matrix), column_multiple);
  }
  return encoding;
}

}  // namespace nibble
