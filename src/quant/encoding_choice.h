#pragma once

#include <cstdint>
#include <vector>

#include "quant/encoding.h"
#include "quant/quant_matrix.h"

// Which kernel Encoding a stored matrix gets.
namespace nibble {

// What a Repacker will give, judged from headers alone. The real one may drop zero points that all turn out to be
// the middle code, and pads scattered groups by their real sizes.
Encoding planned_encoding(const QuantMatrix& matrix, int column_multiple);

// Whether it was made for 8-bit activations (W8A8), and has scales that 8-bit tensor cores can apply to their sums.
bool allows_w8a8(const QuantMatrix& matrix);

// The kernel group under which consecutive groups of columns can stay where they are, or -1.
int aligned_group(const Axis& cols);

// Pads each stored group, which has so many `members`, to whole kernel groups of the size that takes the fewest bytes.
void fit_padded_groups(Encoding& encoding, const std::vector<int64_t>& members, int column_multiple);

}  // namespace nibble
