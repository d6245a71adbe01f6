#include "quant/sources/random_source.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace nibble {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr uint64_t kEachHalf = 0x0001000100010001;
constexpr uint64_t kEachWord = 0x0000000100000001;

// Random bits become codes by keeping some and setting others; floats get the two exponents up to `exponent`.
struct CodeMask {
  uint64_t keep = ~uint64_t{0};
  uint64_t set = 0;
};

CodeMask code_mask(CodeKind kind, int exponent) {
  const auto biased = [&](int bias) { return static_cast<uint64_t>(std::max(exponent + bias, 0) & ~1); };
  switch (kind) {
    case CodeKind::fp8: return {.keep = 0xBF * kEachByte};  // below 2, and never NaN
    case CodeKind::bf16: return {0x80FF * kEachHalf, (biased(127) << 7) * kEachHalf};
    case CodeKind::f16: return {0x87FF * kEachHalf, (biased(15) << 10) * kEachHalf};
    case CodeKind::f32: return {0x80FFFFFF * kEachWord, (biased(127) << 23) * kEachWord};
    default: return {};
  }
}

float typical_code(CodeKind kind) {
  switch (kind) {
    case CodeKind::int4: return 4.6F;
    case CodeKind::int8: return 74.0F;
    case CodeKind::fp4: return 2.9F;
    default: return 0.6F;
  }
}

template <class T>
void store(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof(T));
}

void store_scale(ScaleKind kind, float scale, std::byte* to) {
  const auto bits = std::bit_cast<uint32_t>(std::fabs(scale));
  switch (kind) {
    case ScaleKind::f16: store(float_to_f16(scale), to); break;
    case ScaleKind::bf16: store(float_to_bf16(scale), to); break;
    case ScaleKind::f32: store(scale, to); break;
    case ScaleKind::e8m0: store(static_cast<uint8_t>(bits >> 23), to); break;
    case ScaleKind::e4m3:
      store(static_cast<uint8_t>(std::max(float_to_f16(std::fabs(scale) / 256) >> 7, 1)), to);
      break;
    case ScaleKind::none: break;
  }
}

}  // namespace

RandomSource::RandomSource(const Encoding& encoding, uint64_t seed, std::vector<int32_t> column_order)
    : seed_(mix_bits(seed)), weight_size_(1 / std::sqrt(static_cast<float>(encoding.inputs))) {
  encoding_ = encoding;
  column_order_ = std::move(column_order);
  // E4M3 scales cover too few powers of two to carry the weights' size, which is why real files add a global one.
  if (encoding.scales == ScaleKind::e4m3) global_scale_ = weight_size_ / 16;
  for (size_t code = 0; code < table_.size(); ++code) table_[code] = std::sinh((static_cast<float>(code) - 7.5F) / 8);
}

void RandomSource::read(int64_t first_row, int64_t rows, const RowBlock& block) const {
  for (int64_t row = 0; row < rows; ++row) {
    const uint64_t row_seed = mix_bits(seed_ + static_cast<uint64_t>(first_row + row));
    fill_codes(row_seed, block.codes + row * encoding_.code_bytes_per_row());
    if (!encoding_.dense()) fill_scales(mix_bits(row_seed - 1), block.scales + row * encoding_.scale_bytes_per_row());
    for (int64_t group = 0; group < encoding_.zero_bytes_per_row(); ++group) {
      const uint64_t bits = mix_bits(row_seed - 2 - static_cast<uint64_t>(group));
      block.zeros[row * encoding_.groups() + group] = static_cast<uint8_t>(bits % (1U << code_bits(encoding_.codes)));
    }
  }
}

void RandomSource::fill_codes(uint64_t row_seed, std::byte* codes) const {
  const CodeMask mask = code_mask(encoding_.codes, std::ilogb(weight_size_) - 1);
  const auto word_at = [&](int64_t at) {
    return (mix_bits(row_seed + static_cast<uint64_t>(at)) & mask.keep) | mask.set;
  };
  const int64_t bytes = encoding_.code_bytes_per_row();
  int64_t at = 0;
  for (; at + 8 <= bytes; at += 8) store(word_at(at), codes + at);
  const uint64_t last = word_at(at);
  std::memcpy(codes + at, &last, static_cast<size_t>(bytes - at));
}

void RandomSource::fill_scales(uint64_t row_seed, std::byte* scales) const {
  const float typical = weight_size_ / typical_code(encoding_.codes) / global_scale_;
  for (int64_t group = 0; group < encoding_.groups(); ++group) {
    const uint64_t bits = mix_bits(row_seed + static_cast<uint64_t>(group));
    // Mixed signs also cancel the half step by which random integer codes sit below their zero point.
    const float factor = (0.5F + static_cast<float>(bits & 0xFFFF) / 0x10000) * (bits >> 63 != 0 ? -1.0F : 1.0F);
    store_scale(encoding_.scales, typical * factor, scales + group * scale_bytes(encoding_.scales));
  }
}

}  // namespace nibble
