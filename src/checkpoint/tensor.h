#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

enum class DType : uint8_t {
  boolean,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f4,
  f8_e4m3,
  f8_e4m3_fnuz,
  f8_e5m2,
  f8_e8m0,
  f16,
  bf16,
  f32,
  f64,
};

// As safetensors spells them.
std::optional<DType> parse_dtype(std::string_view name);
std::string_view dtype_name(DType dtype);
int dtype_bits(DType dtype);

constexpr bool is_wide_float(DType dtype) { return dtype >= DType::f16; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::u8 && dtype <= DType::i64; }

struct Tensor {
  std::string name;
  DType dtype = DType::u8;
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;  // in a mapped file, and not aligned
  std::string_view file;

  int64_t elements() const { return static_cast<int64_t>(bytes.size()) * 8 / dtype_bits(dtype); }
  std::string form() const;  // "BF16 [4096, 128]"

  // Throws unless the type is a 16-, 32- or 64-bit float, I32 or I64.
  std::vector<float> floats() const;
};

}  // namespace nibble
