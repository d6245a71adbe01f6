#pragma once

#include "formats/module.h"

// Codes that are stored in bytes, row by row, as most producers but GPTQ's kin store them.
namespace nibble {

// FP4 pairs, the even input in the low nibble.
QuantMatrix fp4_matrix(const Module& module, const Grid& codes);

// FP6 as a stream of bits, four codes in three bytes.
QuantMatrix fp6_matrix(const Module& module, const Grid& codes, Element element);

// One FP8 or 8-bit integer code in each byte.
QuantMatrix byte_matrix(const Module& module, const Grid& codes);

}  // namespace nibble
