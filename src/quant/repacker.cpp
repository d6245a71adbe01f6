#include "quant/repacker.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/os/mapped_file.h"
#include "quant/encoding_choice.h"
#include "quant/sources/decode_source.h"
#include "quant/transpose.h"

namespace nibble {
namespace {

// Calls `action` with a value of the unsigned type that has this many bytes.
template <class Action>
void with_word_type(int bytes, const Action& action) {
  switch (bytes) {
    case 1: action(uint8_t{}); break;
    case 2: action(uint16_t{}); break;
    case 4: action(uint32_t{}); break;
    default: action(uint64_t{}); break;
  }
}

// Copies word [rows[r] + cols[c]] to [r, c]. Working in tiles keeps a transposition within the cache.
void gather_words(const std::byte* from, std::span<const int64_t> rows, std::span<const int64_t> cols, int word_bytes,
                  std::byte* to, int64_t to_stride) {
  constexpr size_t kTile = 8;
  with_word_type(word_bytes, [&]<class Word>(Word) {
    for (size_t tile = 0; tile < cols.size(); tile += kTile) {
      const size_t end = std::min(tile + kTile, cols.size());
      for (size_t row = 0; row < rows.size(); ++row) {
        std::byte* out = to + static_cast<int64_t>(row) * to_stride;
        const std::byte* in = from + rows[row];
        for (size_t col = tile; col < end; ++col) std::memcpy(out + col * sizeof(Word), in + cols[col], sizeof(Word));
      }
    }
  });
}

// A number is not finite when all the bits of this mask are set.
uint32_t non_finite_mask(Element element) {
  switch (element) {
    case Element::e4m3: return 0x7F;
    case Element::e8m0: return 0xFF;
    case Element::f16: return 0x7C00;
    case Element::bf16: return 0x7F80;
    default: return 0x7F800000;
  }
}

// The index of the first number that is not finite, or -1.
int64_t find_non_finite(const std::byte* numbers, int64_t count, const Plane& plane) {
  int64_t found = -1;
  with_word_type(plane.bits / 8, [&]<class Word>(Word) {
    const auto mask = static_cast<Word>(non_finite_mask(plane.element));
    const auto bad = [&](int64_t i) { return (load_unaligned<Word>(numbers + i * sizeof(Word)) & mask) == mask; };
    int any = 0;
    for (int64_t i = 0; i < count; ++i) any |= bad(i) ? 1 : 0;
    if (any == 0) return;
    for (found = 0; !bad(found);) ++found;
  });
  return found;
}

void require_finite(const QuantMatrix& matrix, const Encoding& encoding, const std::byte* codes, Range rows) {
  const int64_t at = find_non_finite(codes, rows.count * encoding.cols, matrix.codes);
  if (at < 0) return;
  fail("{} holds a non-finite weight for output {}. The export is damaged", matrix.codes.name,
       matrix.rows.stored(rows.first + at / encoding.cols));
}

void evict(const Plane& plane, Range rows, Range cols) {
  if (!plane) return;
  const int64_t begin = plane.row_offset(rows.first) + plane.col_offset(cols.first);
  const int64_t last = plane.row_offset(rows.end() - 1) + plane.col_offset(cols.end() - 1);
  if (last >= begin) MappedFile::evict({plane.data + begin, static_cast<size_t>(last - begin + 1)});
}

Range stored_range(const Axis& axis, int64_t block = 1) {
  return {axis.first / block, axis.stored(axis.count - 1) / block - axis.first / block + 1};
}

}  // namespace

Repacker::Repacker(const QuantMatrix& matrix, int column_multiple) : values_(matrix) {
  encoding_ = planned_encoding(matrix, column_multiple);
  if (matrix.dense()) return;
  global_scale_ = values_.global_scale();
  table_ = values_.table();
  if (matrix.zeros) encoding_.has_zeros = needs_zeros();
  if (values_.scattered() || aligned_group(matrix.cols) < 0) {
    sort_columns_by_group(column_multiple);
  } else {
    for (int64_t group = 0; group < encoding_.groups(); ++group) {
      stored_groups_.push_back(
          static_cast<int32_t>(values_.group(std::min(group * encoding_.group, encoding_.inputs - 1))));
    }
  }
  map_codes();
}

bool Repacker::needs_zeros() const {
  const QuantMatrix& matrix = values_.matrix();
  const Plane& zeros = matrix.zeros;
  const Range rows = stored_range(matrix.rows, matrix.rows.block);
  const Range groups = values_.scattered() ? Range{0, matrix.groups} : stored_range(matrix.cols, matrix.cols.block);
  const auto middle = static_cast<float>(matrix.codes.middle_value());
  const uint32_t first = zeros.field(rows.first, groups.first);
  for (int64_t group = groups.first; group < groups.end(); ++group) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const bool is_first = row == rows.first && group == groups.first;
      if ((zeros.field(row, group) == first && !is_first) || zeros.value(row, group) == middle) continue;
      if (!matrix.symmetric) return true;
      fail(
          "{} contradicts the config: it gives output {} the zero point {}, and symmetric weights (sym: true) have {}. "
          "If every zero point is off by one, checkpoint_format is wrong (gptq or gptq_v2); otherwise sym is",
          zeros.name, row, zeros.value(row, group), middle);
    }
  }
  return false;
}

void Repacker::sort_columns_by_group(int column_multiple) {
  std::vector<int64_t> members(values_.matrix().groups);
  for (int64_t col = 0; col < encoding_.inputs; ++col) ++members[values_.group(col)];
  fit_padded_groups(encoding_, members, column_multiple);

  std::vector<int64_t> next_column(members.size());
  for (size_t group = 0; group < members.size(); ++group) {
    next_column[group] = std::ssize(stored_groups_) * encoding_.group;
    stored_groups_.insert(stored_groups_.end(), ceil_div(members[group], encoding_.group), static_cast<int32_t>(group));
  }
  stored_groups_.resize(encoding_.groups(), stored_groups_.back());
  column_order_.assign(encoding_.cols, -1);
  for (int32_t col = 0; col < encoding_.inputs; ++col) column_order_[next_column[values_.group(col)]++] = col;
}

void Repacker::map_codes() {
  const Plane& codes = values_.matrix().codes;
  for (uint32_t field = 0; field < 1U << codes.bits; ++field) {
    const float value = element_value(codes.element, codes.bits, field);
    if (is_integer(codes.element)) {
      const int shift =
          encoding_.has_zeros ? -codes.lowest_value() : middle_code(encoding_.codes) - codes.middle_value();
      kernel_codes_[field] = static_cast<uint8_t>(static_cast<int>(value) + shift);
    } else if (codes.bits == 6) {
      while (e4m3_to_float(kernel_codes_[field]) != value) ++kernel_codes_[field];
    } else {
      kernel_codes_[field] = static_cast<uint8_t>(field);
    }
  }
}

void Repacker::read(int64_t first_row, int64_t rows, const RowBlock& block) const {
  if (codes_keep_their_bytes()) {
    copy_codes(first_row, rows, block.codes);
  } else {
    gather_codes(first_row, rows, block.codes);
  }
  // The kernels would take an FP8 NaN for a number, where a wider one reaches the logits.
  if (values_.matrix().codes.element == Element::e4m3) {
    require_finite(values_.matrix(), encoding_, block.codes, {first_row, rows});
  }
  if (!encoding_.dense()) read_scales(first_row, rows, block.scales);
  if (encoding_.has_zeros) read_zeros(first_row, rows, block.zeros);
}

// Whole words can move, with at most each field's top bit flipped.
bool Repacker::codes_keep_their_bytes() const {
  const QuantMatrix& matrix = values_.matrix();
  const Plane& codes = matrix.codes;
  const int word_bits = 8 * codes.word_bytes;
  return codes.bits == code_bits(encoding_.codes) && !codes.packs_rows && codes.order == FieldOrder::stream &&
         column_order_.empty() && matrix.cols.first * codes.bits % word_bits == 0 &&
         matrix.cols.count * codes.bits % word_bits == 0;
}

void Repacker::copy_codes(int64_t first_row, int64_t rows, std::byte* codes) const {
  const QuantMatrix& matrix = values_.matrix();
  const Plane& plane = matrix.codes;
  const int64_t stride = encoding_.code_bytes_per_row();
  const int64_t bytes = matrix.cols.count * plane.bits / 8;
  const std::byte* start = plane.data + plane.col_offset(matrix.cols.first);
  std::vector<int64_t> row_offsets(rows);
  for (int64_t row = 0; row < rows; ++row) row_offsets[row] = plane.row_offset(matrix.rows.stored(first_row + row));

  if (plane.word_stride == plane.word_bytes) {
    for (int64_t row = 0; row < rows; ++row) std::memcpy(codes + row * stride, start + row_offsets[row], bytes);
  } else if (plane.word_bytes == 4 && plane.line_stride * matrix.rows.step == 4) {
    transpose_words(start + row_offsets[0], plane.word_stride, bytes / 4, rows, codes, stride);
  } else {
    std::vector<int64_t> word_offsets(bytes / plane.word_bytes);
    for (int64_t word = 0; word < std::ssize(word_offsets); ++word) word_offsets[word] = word * plane.word_stride;
    gather_words(start, row_offsets, word_offsets, plane.word_bytes, codes, stride);
  }
  for (int64_t row = 0; row < rows; ++row) std::memset(codes + row * stride + bytes, 0, stride - bytes);

  const auto flip = static_cast<std::byte>(plane.bits == 4 ? kernel_codes_[0] * 0x11 : kernel_codes_[0]);
  if (flip == std::byte{0}) return;
  for (std::byte& byte : std::span(codes, rows * stride)) byte ^= flip;
}

void Repacker::gather_codes(int64_t first_row, int64_t rows, std::byte* codes) const {
  constexpr int kTile = 8;
  const QuantMatrix& matrix = values_.matrix();
  const Plane plane = matrix.codes;
  const int64_t stride = encoding_.code_bytes_per_row();
  const int bits = code_bits(encoding_.codes);
  const bool within_a_byte = 8 % plane.bits == 0;
  const uint32_t mask = (1U << plane.bits) - 1;
  const auto shift_of = [&](int64_t index, bool packed) {
    return packed ? static_cast<int>(plane.first_bit(index) & 7) : 0;
  };

  for (int64_t tile = 0; tile < encoding_.cols; tile += kTile) {
    std::array<int64_t, kTile> cols{};
    std::array<int64_t, kTile> offsets{};
    std::array<int, kTile> shifts{};
    uint64_t real_fields = 0;  // padding must be finite, whatever its stand-in holds
    const int64_t width = std::min<int64_t>(kTile, encoding_.cols - tile);
    for (int i = 0; i < width; ++i) {
      const int64_t col = column_order_.empty() ? tile + i : column_order_[tile + i];
      const bool real = col >= 0 && col < encoding_.inputs;
      cols[i] = matrix.cols.stored(real ? col : 0);
      offsets[i] = plane.col_offset(cols[i]);
      shifts[i] = shift_of(cols[i], !plane.packs_rows);
      if (real) real_fields |= ((uint64_t{1} << bits) - 1) << (i * bits);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t stored_row = matrix.rows.stored(first_row + row);
      const auto* line = reinterpret_cast<const uint8_t*>(plane.data + plane.row_offset(stored_row));
      const int row_shift = shift_of(stored_row, plane.packs_rows);
      uint64_t packed = 0;
      for (int i = 0; i < kTile; ++i) {
        const uint32_t field =
            within_a_byte ? line[offsets[i]] >> (row_shift + shifts[i]) & mask : plane.field(stored_row, cols[i]);
        packed |= uint64_t{kernel_codes_[field]} << (i * bits);
      }
      packed &= real_fields;
      std::byte* out = codes + row * stride + tile * bits / 8;
      if (width * bits == 32) {
        std::memcpy(out, &packed, 4);
      } else {
        std::memcpy(out, &packed, width * bits / 8);
      }
    }
  }
}

void Repacker::read_scales(int64_t first_row, int64_t rows, std::byte* scales) const {
  const QuantMatrix& matrix = values_.matrix();
  const Plane& plane = matrix.scales;
  std::vector<int64_t> row_offsets(rows);
  std::vector<int64_t> group_offsets(stored_groups_.size());
  for (int64_t row = 0; row < rows; ++row) {
    row_offsets[row] = plane.row_offset(matrix.rows.stored(first_row + row) / matrix.rows.block);
  }
  std::ranges::transform(stored_groups_, group_offsets.begin(), [&](int32_t group) { return plane.col_offset(group); });
  gather_words(plane.data, row_offsets, group_offsets, plane.word_bytes, scales, encoding_.scale_bytes_per_row());

  if (const int64_t at = find_non_finite(scales, rows * encoding_.groups(), plane); at >= 0) {
    fail("{} holds a non-finite scale, {}, for output {}, group {}. The export is damaged", plane.name,
         decode_scale(encoding_.scales, scales, at), matrix.rows.stored(first_row + at / encoding_.groups()),
         stored_groups_[at % encoding_.groups()]);
  }
}

void Repacker::read_zeros(int64_t first_row, int64_t rows, uint8_t* zeros) const {
  const QuantMatrix& matrix = values_.matrix();
  const auto lowest = static_cast<float>(matrix.codes.lowest_value());
  const auto limit = static_cast<float>(1 << code_bits(encoding_.codes));
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t grid_row = matrix.rows.stored(first_row + row) / matrix.rows.block;
    for (const int32_t group : stored_groups_) {
      const float zero = (matrix.zeros ? matrix.zeros.value(grid_row, group) : 0) - lowest;
      if (!(zero >= 0 && zero < limit) || static_cast<float>(static_cast<int>(zero)) != zero) {
        fail("{} holds the zero point {} for output {}, which is no {}-bit code. The export is damaged",
             matrix.zeros.name, zero + lowest, grid_row, matrix.codes.bits);
      }
      *zeros++ = static_cast<uint8_t>(zero);
    }
  }
}

const std::byte* Repacker::in_place() const {
  const QuantMatrix& matrix = values_.matrix();
  const Plane& codes = matrix.codes;
  const bool same = matrix.dense() && codes.word_stride == codes.word_bytes && encoding_.cols == encoding_.inputs &&
                    codes.line_stride * matrix.rows.step == encoding_.code_bytes_per_row();
  return same ? codes.data + codes.row_offset(matrix.rows.first) + codes.col_offset(matrix.cols.first) : nullptr;
}

void Repacker::release() const {
  const QuantMatrix& matrix = values_.matrix();
  evict(matrix.codes, stored_range(matrix.rows), stored_range(matrix.cols));
  const Range grid_rows = stored_range(matrix.rows, matrix.rows.block);
  evict(matrix.scales, grid_rows, {0, matrix.groups});
  evict(matrix.zeros, grid_rows, {0, matrix.groups});
}

void verify_values(const QuantMatrix& matrix) {
  constexpr int64_t kRows = 64;
  const Repacker repacker(matrix, 8);
  static_cast<void>(repacker.values().bias());
  static_cast<void>(repacker.values().transforms());
  const Encoding& encoding = repacker.encoding();
  std::vector<std::byte> codes(kRows * encoding.code_bytes_per_row());
  std::vector<std::byte> scales(kRows * encoding.scale_bytes_per_row());
  std::vector<uint8_t> zeros(kRows * encoding.zero_bytes_per_row());
  for (int64_t row = 0; row < encoding.rows; row += kRows) {
    const int64_t rows = std::min(kRows, encoding.rows - row);
    repacker.read(row, rows, {codes.data(), scales.data(), zeros.data()});
    if (matrix.dense()) require_finite(matrix, encoding, codes.data(), {row, rows});
  }
  repacker.release();
}

}  // namespace nibble
