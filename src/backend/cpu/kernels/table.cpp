// Compiled once for each instruction set.
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/dense_product.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/lora.h"
#include "backend/cpu/kernels/recurrent.h"
#include "backend/cpu/kernels/rows.h"

#ifdef NIBBLE_INTEGER_DOTS
#include "backend/cpu/kernels/integer_product.h"
#endif
#ifdef NIBBLE_INT16_DOTS
#include "backend/cpu/kernels/int16_product.h"
#endif
#ifdef NIBBLE_STREAMS
#include "backend/cpu/kernels/streamed_product.h"
#endif

namespace nibble::cpu::NIBBLE_ISA {
namespace {

// A line of padding keeps the tokens of a tile out of one another's cache sets.
InputForm row_major_form(InputType type, int64_t cols) {
  return {type, cols, cols * (type == InputType::f32 ? 4 : 2) + kCacheLine};
}

InputForm input_form(const Weights& weights, [[maybe_unused]] int tokens, bool may_round) {
  if (may_round) {
#ifdef NIBBLE_INTEGER_DOTS
    if (weights.codes == CodeKind::int4 || weights.codes == CodeKind::int8 || weights.codes == CodeKind::fp4) {
      return integer_form(weights);
    }
#endif
#ifdef NIBBLE_BF16_DOTS
    if (weights.codes == CodeKind::bf16 && has_bf16_dots()) return row_major_form(InputType::bf16, weights.cols);
#endif
#ifdef NIBBLE_INT16_DOTS
    if (weights.scales == ScaleKind::none && tokens >= kMinInt16Tokens) {
      return row_major_form(InputType::int16, weights.cols);
    }
#endif
  }
  return row_major_form(InputType::f32, weights.cols);
}

void prepare(const float* values, const InputForm& form, std::byte* tile, int token, [[maybe_unused]] int tile_tokens) {
#ifdef NIBBLE_INTEGER_DOTS
  if (form.type == InputType::int8) return quantize(values, form, tile, token, tile_tokens);
#endif
  std::byte* row = tile + token * form.token_bytes;
#ifdef NIBBLE_INT16_DOTS
  if (form.type == InputType::int16) return narrow_to_int16(values, form.cols, row);
#endif
  if (form.type == InputType::bf16) return narrow_to_bf16(values, row, form.cols);
  std::memcpy(row, values, form.cols * sizeof(float));
}

auto* product_kernel(const Weights& weights, [[maybe_unused]] InputType inputs) {
#ifdef NIBBLE_INTEGER_DOTS
  if (inputs == InputType::int8) return multiply_quantized;
#endif
#ifdef NIBBLE_BF16_DOTS
  if (inputs == InputType::bf16) return multiply_dense<Bf16Dot>;
#endif
#ifdef NIBBLE_INT16_DOTS
  if (inputs == InputType::int16) return multiply_int16;
#endif
  switch (weights.codes) {
    case CodeKind::int4: return multiply_decoded<CodeKind::int4>;
    case CodeKind::int8: return multiply_decoded<CodeKind::int8>;
    case CodeKind::fp4:
    case CodeKind::table4: return multiply_decoded<CodeKind::table4>;
    case CodeKind::fp8:
      return weights.group % kChunkColumns == 0 ? multiply_decoded<CodeKind::fp8, true>
                                                : multiply_decoded<CodeKind::fp8>;
    case CodeKind::bf16: return multiply_dense<WidenedDot<CodeKind::bf16>>;
    case CodeKind::f16: return multiply_dense<WidenedDot<CodeKind::f16>>;
    case CodeKind::f32: break;
  }
  return multiply_dense<WidenedDot<CodeKind::f32>>;
}

void multiply(const Weights& weights, int64_t slab, const InputForm& form, const std::byte* inputs, int tokens,
              float* products) {
  product_kernel(weights, form.type)(weights, slab, form, inputs, tokens, products);
}

void multiply_picked(const Weights& weights, const int32_t* rows, int64_t count, [[maybe_unused]] const InputForm& form,
                     const std::byte* input, float* products) {
  auto* kernel = multiply_picked_rows<WidenedDot<CodeKind::f32>>;
  if (weights.codes == CodeKind::bf16) kernel = multiply_picked_rows<WidenedDot<CodeKind::bf16>>;
  if (weights.codes == CodeKind::f16) kernel = multiply_picked_rows<WidenedDot<CodeKind::f16>>;
#ifdef NIBBLE_BF16_DOTS
  if (form.type == InputType::bf16) kernel = multiply_picked_rows<Bf16Dot>;
#endif
  kernel(weights, rows, count, input, products);
}

#ifdef NIBBLE_STREAMS
void multiply_one_token(const Weights& weights, const SlabSet& slabs, const InputForm& form, const std::byte* input,
                        float* products) {
  if (form.type == InputType::int8) return multiply_streamed(weights, slabs, form, input, products);
  for (int index = 0; index < slabs.count; ++index) {
    multiply(weights, slabs[index], form, input, 1, products + index * kSlabRows);
  }
}
#endif

}  // namespace

extern constinit const Kernels kKernels = {
    .name = kName,
#ifdef NIBBLE_INTEGER_DOTS
    .has_integer_dots = true,
#endif
    .input_form = input_form,
    .prepare = prepare,
    .multiply = multiply,
#ifdef NIBBLE_STREAMS
    .multiply_one_token = multiply_one_token,
#endif
    .multiply_picked = multiply_picked,
#ifdef NIBBLE_INT16_DOTS
    .narrow_slab = narrow_slab,
#endif
    .widen_row = widen_row,
    .shrink = shrink,
    .expand = expand,
    .attend = attend,
    .convolve = convolve,
    .recur = recur,
    .recur_chunk = recur_chunk,
    .sum = sum,
    .sum_squares = sum_squares,
    .activate = activate,
    .exponentiate = exponentiate,
    .soft_cap = soft_cap,
    .narrow_to_bf16 = narrow_to_bf16,
    .largest = largest,
    .read_through = read_through,
};

}  // namespace nibble::cpu::NIBBLE_ISA
