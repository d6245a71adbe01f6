#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace nibble {

// What a field's bits stand for.
enum class Element : uint8_t {
  unsigned_int,
  signed_int,  // two's complement
  offset_int,  // the field less 2^(bits - 1)
  table,       // an index into the matrix's table
  e2m1,
  e2m3,
  e3m2,
  e4m3,
  e8m0,
  f16,
  bf16,
  f32,
};

constexpr bool is_integer(Element element) { return element <= Element::offset_int; }
constexpr bool is_wide_float(Element element) { return element >= Element::f16; }

float element_value(Element element, int bits, uint32_t field);

enum class FieldOrder : uint8_t {
  stream,       // lowest bits first; a field may straddle two words
  padded,       // likewise, but a word holds only whole fields
  interleaved,  // a stream in which each eight fields come as 0, 2, 4, 6, 1, 3, 5, 7
  high_first,   // the even field is a byte's high nibble
};

// A two-dimensional array of fields, in any producer's packing. Along one axis the fields fill a line of
// little-endian words; the other axis picks the line. An array of plain numbers has one field in each word.
struct Plane {
  const std::byte* data = nullptr;
  const char* name = "";    // of the tensor, for messages
  int64_t line_stride = 0;  // in bytes
  int64_t word_stride = 0;
  Element element = Element::f32;
  FieldOrder order = FieldOrder::stream;
  uint8_t bits = 0;  // 0 when the matrix lacks this array
  uint8_t word_bytes = 0;
  bool packs_rows = false;  // a line is a column, not a row
  // Each field was stored less one. Where fields fill a word exactly, a 0 borrowed from its neighbour.
  bool less_one = false;

  explicit operator bool() const { return bits != 0; }

  // Where a field starts in its line.
  int64_t first_bit(int64_t index) const {
    switch (order) {
      case FieldOrder::padded:
        return index / (8 * word_bytes / bits) * 8 * word_bytes + index % (8 * word_bytes / bits) * bits;
      case FieldOrder::interleaved: return bits * ((index & ~7) | (index & 7) >> 1 | (index & 1) << 2);
      case FieldOrder::high_first: return 4 * (index ^ 1);
      case FieldOrder::stream: break;
    }
    return index * bits;
  }

  // The byte that holds a bit of a line, counted from the line's start.
  int64_t byte_of(int64_t bit) const {
    return (bit >> (3 + std::countr_zero(word_bytes))) * word_stride + (bit >> 3 & (word_bytes - 1));
  }

  // Where a field's first byte lies is the sum of these two.
  int64_t row_offset(int64_t row) const { return packs_rows ? byte_of(first_bit(row)) : row * line_stride; }
  int64_t col_offset(int64_t col) const { return packs_rows ? col * line_stride : byte_of(first_bit(col)); }

  uint32_t field(int64_t row, int64_t col) const {
    const int64_t bit = first_bit(packs_rows ? row : col);
    const int word_bits = 8 * word_bytes;
    const int shift = static_cast<int>(bit & (word_bits - 1));
    const std::byte* at = data + (packs_rows ? col : row) * line_stride + byte_of(bit - shift);
    const bool fills_words = std::has_single_bit(bits);
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    uint64_t word = word_at(at);
    if (less_one && fills_words) word += ones_in_each_field();
    word >>= shift;
    if (shift + bits > word_bits) word |= word_at(at + word_stride) << (word_bits - shift);
    if (less_one && !fills_words) ++word;
    return static_cast<uint32_t>(word & mask);
  }

  // Of integer fields.
  int lowest_value() const { return element == Element::unsigned_int ? 0 : -(1 << (bits - 1)); }
  int middle_value() const { return lowest_value() + (1 << (bits - 1)); }

  float value(int64_t row, int64_t col) const { return element_value(element, bits, field(row, col)); }

 private:
  uint64_t word_at(const std::byte* at) const {
    switch (word_bytes) {
      case 1: return load_unaligned<uint8_t>(at);
      case 2: return load_unaligned<uint16_t>(at);
      case 4: return load_unaligned<uint32_t>(at);
      default: return load_unaligned<uint64_t>(at);
    }
  }

  uint64_t ones_in_each_field() const {
    if (bits == 2) return 0x5555555555555555;
    return bits == 4 ? 0x1111111111111111 : 0x0101010101010101;
  }
};

}  // namespace nibble
