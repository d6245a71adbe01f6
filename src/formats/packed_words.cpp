#include "formats/packed_words.h"

#include "base/error.h"

namespace nibble {
namespace {

int gptq_bits(const Module& module, const Grid& words, bool any_width) {
  for (const int bits : {4, 8, 2, 3, 5, 6, 7}) {
    if (bits == 5 && !any_width) module.refuse_shape(words, "GPTQ matrix (2, 3, 4 or 8 bits)");
    if (words.is(ceil_div(module.cols() * bits, words.word_bits()), module.rows())) return bits;
  }
  module.refuse_shape(words, "GPTQ matrix (2 to 8 bits)");
}

int awq_bits(const Module& module, const Grid& words, bool any_width) {
  if (words.word_bits() != 32) words.refuse("AWQ's GEMM layout has 32-bit words");
  for (const int bits : {5, 6, 7}) {
    if (any_width && module.rows() % 32 == 0 && words.is(module.cols(), module.rows() / 32 * bits)) return bits;
  }
  module.expect(words, module.cols(), ceil_div(module.rows(), 8), "a 4-bit AWQ matrix");
  return 4;
}

}  // namespace

void WordSettings::allow_override(const Config& rule) {
  if (!rule.is_object()) return;
  hints.add_group(rule["group_size"]);
  symmetric = symmetric && rule["sym"].flag_or(true);
  reorders_groups = reorders_groups || rule["desc_act"].flag_or(false);
}

std::optional<QuantMatrix> read_packed_words(const Module& module, const WordSettings& settings) {
  const std::optional<Grid> words = module.take("qweight");
  if (!words) return std::nullopt;
  if (!is_integer(words->dtype())) words->refuse("packed weights are stored as I32");
  const bool awq = settings.layout == WordLayout::awq;
  const FieldOrder order = awq ? FieldOrder::interleaved : FieldOrder::stream;
  const int bits = (awq ? awq_bits : gptq_bits)(module, *words, settings.five_to_seven_bits);
  // All three tensors are stored inputs first.
  const Grid codes = words->transposed();
  QuantMatrix matrix = module.matrix(awq ? codes.packed_down_columns(Element::unsigned_int, bits, order)
                                         : codes.packed_along_rows(Element::unsigned_int, bits));

  const Grid scales = module.need("scales", *words);
  if (scales.cols != module.rows() || !is_wide_float(scales.dtype())) {
    module.refuse_shape(scales, "float scales in a matrix");
  }
  attach_scales(module, matrix, scales.transposed(), settings.hints);

  const Grid zeros = module.need("qzeros", *words);
  if (zeros.dtype() != words->dtype()) zeros.refuse("it must have the type of qweight");
  module.expect(zeros, scales.rows, ceil_div(module.rows() * bits, zeros.word_bits()),
                "the zero points' tensor in a matrix");
  matrix.zeros = zeros.transposed().packed_down_columns(Element::unsigned_int, bits, order);
  matrix.zeros.less_one = settings.layout == WordLayout::gptq_v1;
  matrix.symmetric = settings.symmetric;

  attach_column_groups(module, matrix, "g_idx", settings.reorders_groups);
  return matrix;
}

}  // namespace nibble
