#pragma once

#include <vector>

#include "export/stored_modules.h"

namespace nibble {

// A quantized matrix in no packing, on its way to a file. Its weights are as in an Encoding.
struct CodedMatrix {
  int64_t rows = 0;
  int64_t cols = 0;
  CodeKind kind = CodeKind::int4;         // or int8, fp4 or fp8
  ScaleKind scale_kind = ScaleKind::f32;  // which holds every scale exactly
  int64_t group = 0;                      // columns, of which the last group may have fewer
  int64_t row_block = 1;                  // rows that share their scales; above 1 only in fp8
  float global_scale = 1;                 // other than 1 only in NVFP4
  std::vector<float> scales;              // [row blocks, groups]
  std::vector<uint8_t> zeros;             // likewise; empty if all are the middle code
  std::vector<int32_t> column_groups;     // empty if the groups are in order
  std::vector<uint8_t> codes;             // [rows, cols]

  int64_t groups() const { return ceil_div(cols, group); }
  bool is_integer() const { return kind == CodeKind::int4 || kind == CodeKind::int8; }
  uint8_t zero(int64_t row, int64_t index) const {
    return zeros.empty() ? middle_code(kind) : zeros[row * groups() + index];
  }

  // The same weights in smaller groups, which divide the old ones.
  void refine_groups(int64_t finer);
};

// All but the codes of a module that is quantized, with no change to any weight. Codes of odd widths are widened.
// Throws an Error that says what has no such form.
CodedMatrix read_scales(const StoredModule& module);
void read_codes(const StoredModule& module, CodedMatrix& coded, ThreadPool& pool);

}  // namespace nibble
