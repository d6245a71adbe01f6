// Compiled once for each instruction set.
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/integer_product.h"
#include "backend/cpu/kernels/rows.h"

namespace nibble::cpu::NIBBLE_ISA {

extern constinit const Kernels kKernels = {
    .name = kName,
    .quantization = quantization,
#ifdef NIBBLE_INTEGER_DOTS
    .quantize = quantize,
    .multiply_quantized = multiply_quantized,
#endif
    .multiply_floats = multiply_floats,
    .widen_row = widen_row,
    .attend = attend,
    .sum_squares = sum_squares,
    .activate = activate,
    .soft_cap = soft_cap,
    .narrow_to_f16 = narrow_to_f16,
    .largest = largest,
    .read_through = read_through,
};

}  // namespace nibble::cpu::NIBBLE_ISA
