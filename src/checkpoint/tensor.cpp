#include "checkpoint/tensor.h"

#include <fmt/ranges.h>

#include <array>

#include "base/error.h"
#include "base/numbers.h"

namespace nibble {
namespace {

struct DTypeFacts {
  std::string_view name;
  int bits;
};

// In the order of DType.
constexpr std::array<DTypeFacts, 18> kDTypes = {{
    {"BOOL", 8},
    {"U8", 8},
    {"I8", 8},
    {"U16", 16},
    {"I16", 16},
    {"U32", 32},
    {"I32", 32},
    {"U64", 64},
    {"I64", 64},
    {"F4", 4},
    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2", 8},
    {"F8_E8M0", 8},
    {"F16", 16},
    {"BF16", 16},
    {"F32", 32},
    {"F64", 64},
}};

float float_at(const Tensor& tensor, const std::byte* at) {
  switch (tensor.dtype) {
    case DType::f16: return f16_to_float(load_unaligned<uint16_t>(at));
    case DType::bf16: return bf16_to_float(load_unaligned<uint16_t>(at));
    case DType::f32: return load_unaligned<float>(at);
    case DType::f64: return static_cast<float>(load_unaligned<double>(at));
    case DType::i32: return static_cast<float>(load_unaligned<int32_t>(at));
    case DType::i64: return static_cast<float>(load_unaligned<int64_t>(at));
    default: fail("{} is {}, but must hold floating-point numbers", tensor.name, tensor.form());
  }
}

}  // namespace

std::optional<DType> parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::string_view dtype_name(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }
int dtype_bits(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bits; }

std::string Tensor::form() const { return fmt::format("{} [{}]", dtype_name(dtype), fmt::join(shape, ", ")); }

std::vector<float> Tensor::floats() const {
  std::vector<float> values(elements());
  const size_t width = dtype_bits(dtype) / 8;
  for (size_t i = 0; i < values.size(); ++i) values[i] = float_at(*this, bytes.data() + i * width);
  return values;
}

}  // namespace nibble
