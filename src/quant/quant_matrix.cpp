#include "quant/quant_matrix.h"

#include "base/error.h"

namespace nibble {
namespace {

void narrow(Axis& axis, Range range) {
  const int64_t run = axis.rotation_size == 0 ? 1 : axis.rotation_size;
  const int64_t begin = axis.before + range.first;
  const int64_t end = begin + range.count;
  axis.before = begin % run;
  axis.after = round_up(end, run) - end;
  axis.first = axis.stored(begin - axis.before);
  axis.count = axis.before + range.count + axis.after;
}

std::string element_name(const Plane& plane) {
  switch (plane.element) {
    case Element::table: return "table4";
    case Element::e2m1: return "fp4";
    case Element::e2m3:
    case Element::e3m2: return "fp6";
    case Element::e4m3: return "fp8";
    case Element::f16: return "f16";
    case Element::bf16: return "bf16";
    case Element::f32: return "f32";
    default: return fmt::format("int{}", plane.bits);
  }
}

}  // namespace

QuantMatrix QuantMatrix::slice_rows(Range range, int64_t step) const {
  QuantMatrix view = *this;
  if (step != 1 && rows.rotation_size != 0) {
    fail("{} has both interleaved rows and a rotation of its output, which nibble does not implement", codes.name);
  }
  narrow(view.rows, range);
  view.rows.step *= step;
  return view;
}

QuantMatrix QuantMatrix::slice_cols(Range range) const {
  QuantMatrix view = *this;
  narrow(view.cols, range);
  return view;
}

std::string QuantMatrix::describe() const {
  std::string text = element_name(codes);
  if (dense()) return text;
  if (scales.element == Element::e8m0 && cols.block == 32) return "mx" + text;
  if (codes.element == Element::e2m1 && scales.element == Element::e4m3 && cols.block == 16) return "nv" + text;
  if (rows.block == 1) {
    text += cols.block == kWholeAxis ? " per row" : fmt::format(" g{}", cols.block);
  } else {
    text += rows.block == kWholeAxis ? " per tensor" : fmt::format(" {}x{} blocks", rows.block, cols.block);
  }
  return zeros && !symmetric ? text + " asym" : text;
}

}  // namespace nibble
