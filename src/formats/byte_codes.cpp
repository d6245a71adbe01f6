#include "formats/byte_codes.h"

namespace nibble {

QuantMatrix fp4_matrix(const Module& module, const Grid& codes) {
  if (codes.dtype() != DType::u8 && codes.dtype() != DType::i8) codes.refuse("FP4 codes are stored as U8");
  module.expect(codes, module.rows(), ceil_div(module.cols(), 2), "an FP4 matrix");
  return module.matrix(codes.packed_along_rows(Element::e2m1, 4));
}

QuantMatrix fp6_matrix(const Module& module, const Grid& codes, Element element) {
  if (codes.dtype() != DType::u8) codes.refuse("FP6 codes are stored as U8");
  module.expect(codes, module.rows(), ceil_div(module.cols() * 6, 8), "an FP6 matrix");
  return module.matrix(codes.packed_along_rows(element, 6));
}

QuantMatrix byte_matrix(const Module& module, const Grid& codes) {
  if (codes.word_bits() != 8 || codes.dtype() == DType::f8_e8m0) codes.refuse("8-bit codes were expected");
  module.expect(codes, module.rows(), module.cols(), "an 8-bit matrix");
  return module.matrix(codes.numbers());
}

}  // namespace nibble
