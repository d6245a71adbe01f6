#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "quant/matrix_source.h"

namespace nibble {

float decode_scale(ScaleKind kind, const std::byte* scales, int64_t index);

// Before the zero point and the scale. A table4 code is returned as its index.
float decode_code(CodeKind kind, const std::byte* codes, int64_t index);

// What a source's rows mean, as [rows, inputs] in input order. Kernels are tested against this.
std::vector<float> decode_rows(const MatrixSource& source, int64_t first_row, int64_t rows);

// Before weights are rounded, which would hide the damage. The Error names them.
void require_finite(std::span<const float> weights, std::string_view name);

}  // namespace nibble
