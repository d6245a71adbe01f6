#include "backend/cpu/matrix.h"

#include <atomic>

#include "base/error.h"
#include "base/os/topology.h"
#include "quant/sources/decode_source.h"
#include "quant/transpose.h"

namespace nibble::cpu {
namespace {

// From columns 0 to 7 in ascending nibbles to 0, 4, 1, 5, 2, 6, 3, 7.
constexpr auto kInterleaveNibbles = [](auto word) {
  auto swapped = (word ^ word >> 8) & 0x0000FF00;
  word ^= swapped ^ swapped << 8;
  swapped = (word ^ word >> 4) & 0x00F000F0;
  return word ^ swapped ^ swapped << 4;
};

// Turns [rows, count] into [count, kSlabRows].
template <class T>
void transpose(const void* from, int64_t row_bytes, int64_t rows, int64_t count, std::byte* to) {
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* source = static_cast<const std::byte*>(from) + row * row_bytes;
#pragma GCC unroll 8
    for (int64_t index = 0; index < count; ++index) {
      std::memcpy(to + (index * kSlabRows + row) * sizeof(T), source + index * sizeof(T), sizeof(T));
    }
  }
}

void pack_codes(const Encoding& encoding, const std::byte* codes, int64_t rows, int64_t bytes, std::byte* to) {
  const int64_t row_bytes = encoding.code_bytes_per_row();
  if (encoding.codes == CodeKind::fp8) return transpose<uint8_t>(codes, row_bytes, rows, bytes, to);
  constexpr int64_t kStride = int64_t{4} * kSlabRows;
  if (encoding.codes == CodeKind::int8) return transpose_words(codes, row_bytes, rows, bytes / 4, to, kStride);
  transpose_words(codes, row_bytes, rows, bytes / 4, to, kStride, kInterleaveNibbles);
}

float packed_weight(const Weights& weights, const std::byte* group, int64_t row, int64_t col) {
  const std::byte* codes = group + weights.codes_offset;
  const auto byte_of_word = [&](int64_t word) {
    return static_cast<int>(codes[(word * kSlabRows + row) * 4 + col % 4]);
  };
  if (weights.codes == CodeKind::fp8) return e4m3_to_float(static_cast<uint8_t>(codes[col * kSlabRows + row]));
  const int code =
      weights.codes == CodeKind::int8 ? byte_of_word(col / 4) : byte_of_word(col / 8) >> (col % 8 / 4 * 4) & 15;
  if (weights.codes == CodeKind::fp4 || weights.codes == CodeKind::table4) return weights.table[code];
  const int zero = weights.has_zeros ? static_cast<int>(group[weights.zeros_offset + row]) : middle_code(weights.codes);
  return static_cast<float>(code - zero);
}

std::unique_ptr<CpuMatrix> describe_matrix(const MatrixLoad& load) {
  const MatrixSource& source = *load.source;
  const Encoding& encoding = source.encoding();
  if (encoding.cols % kColumnMultiple != 0) {
    fail("A {} matrix has {} columns, but the CPU needs them padded to a multiple of {}.", describe(encoding),
         encoding.cols, kColumnMultiple);
  }
  auto matrix = std::make_unique<CpuMatrix>();
  matrix->inputs = encoding.inputs;
  matrix->column_order.assign(source.column_order().begin(), source.column_order().end());
  matrix->bias.assign(load.bias.begin(), load.bias.end());
  if (load.transforms != nullptr) matrix->transforms = *load.transforms;
  matrix->table = source.table();
  if (encoding.codes == CodeKind::fp4) {
    for (size_t code = 0; code < matrix->table.size(); ++code) matrix->table[code] = e2m1_to_float(code);
  }
  matrix->weights = lay_out(encoding);
  matrix->weights.global_scale = source.global_scale();
  matrix->weights.table = matrix->table.data();
  if (encoding.dense()) matrix->weights.data = source.in_place();
  return matrix;
}

struct Piece {
  size_t matrix = 0;
  int64_t first_row = 0;
  int64_t offset = 0;  // in the matrices' memory
};

// It would count in the length of a row that is rounded to int16.
void clear_padding(const MatrixSource& source, int64_t rows, std::byte* codes) {
  const Encoding& encoding = source.encoding();
  const std::span<const int32_t> order = source.column_order();
  const int bytes = code_bits(encoding.codes) / 8;
  for (int64_t col = 0; col < encoding.cols; ++col) {
    if (order.empty() ? col < encoding.inputs : order[col] >= 0) continue;
    for (int64_t row = 0; row < rows; ++row) std::memset(codes + (row * encoding.cols + col) * bytes, 0, bytes);
  }
}

void load_piece(const MatrixSource& source, int64_t first_row, Memory& staging, std::byte* to) {
  const Encoding& encoding = source.encoding();
  const int64_t rows = std::min<int64_t>(kSlabRows, encoding.rows - first_row);
  if (encoding.dense()) {
    source.read(first_row, rows, {.codes = to});
    return clear_padding(source, rows, to);
  }
  RowBlock block = {.codes = staging.fit<std::byte>(kSlabRows * encoding.bytes_per_row())};
  block.scales = block.codes + kSlabRows * encoding.code_bytes_per_row();
  block.zeros = reinterpret_cast<uint8_t*>(block.scales + kSlabRows * encoding.scale_bytes_per_row());
  source.read(first_row, rows, block);
  pack_slab(encoding, block, rows, to);
}

}  // namespace

void CpuMatrix::look_up(int64_t row, float* values) const {
  const auto put = [&](int64_t col, float value) {
    const int64_t input = column_order.empty() ? col : column_order[col];
    if (input >= 0 && input < inputs) values[input] = value;
  };
  if (weights.scales == ScaleKind::none) {
    const std::byte* codes = weights.data + row * (weights.slab_bytes / kSlabRows);
    for (int64_t col = 0; col < weights.cols; ++col) put(col, decode_code(weights.codes, codes, col));
    return;
  }
  const std::byte* group = weights.data + row / kSlabRows * weights.slab_bytes;
  for (int64_t first = 0; first < weights.cols; first += weights.group, group += weights.group_bytes) {
    const float scale = decode_scale(weights.scales, group, row % kSlabRows) * weights.global_scale;
    for (int64_t col = 0; col < weights.group; ++col) {
      put(first + col, packed_weight(weights, group, row % kSlabRows, col) * scale);
    }
  }
}

Weights lay_out(const Encoding& encoding) {
  const int64_t zeros_offset = int64_t{kSlabRows} * scale_bytes(encoding.scales);
  const int64_t slab_bytes = kSlabRows * encoding.bytes_per_row();
  return {.codes = encoding.codes,
          .scales = encoding.scales,
          .has_zeros = encoding.has_zeros,
          .rows = encoding.rows,
          .cols = encoding.cols,
          .group = encoding.cols / encoding.groups(),
          .zeros_offset = zeros_offset,
          .codes_offset = zeros_offset + (encoding.has_zeros ? kSlabRows : 0),
          .group_bytes = slab_bytes / encoding.groups(),
          .slab_bytes = slab_bytes};
}

int64_t stored_bytes(const Encoding& encoding) {
  return (encoding.dense() ? encoding.rows : round_up(encoding.rows, kSlabRows)) * encoding.bytes_per_row();
}

void pack_slab(const Encoding& encoding, const RowBlock& block, int64_t rows, std::byte* slab) {
  const Weights layout = lay_out(encoding);
  const int64_t groups = encoding.groups();
  const int64_t scale_size = scale_bytes(encoding.scales);
  const int64_t code_bytes = encoding.code_bytes_per_row() / groups;
  auto* transpose_scales = transpose<uint8_t>;
  if (scale_size > 1) transpose_scales = scale_size == 2 ? transpose<uint16_t> : transpose<uint32_t>;
  for (int64_t group = 0; group < groups; ++group, slab += layout.group_bytes) {
    transpose_scales(block.scales + group * scale_size, groups * scale_size, rows, 1, slab);
    if (encoding.has_zeros) transpose<uint8_t>(block.zeros + group, groups, rows, 1, slab + layout.zeros_offset);
    // A cache line of each row at a time.
    for (int64_t at = 0; at < code_bytes; at += 64) {
      pack_codes(encoding, block.codes + group * code_bytes + at, rows, std::min<int64_t>(64, code_bytes - at),
                 slab + layout.codes_offset + at * kSlabRows);
    }
  }
}

std::vector<std::unique_ptr<CpuMatrix>> load_matrices(std::span<const MatrixLoad> loads, ThreadPool& pool) {
  std::vector<std::unique_ptr<CpuMatrix>> matrices;
  std::vector<Piece> pieces;
  std::vector<std::atomic<int64_t>> unread(loads.size());
  int64_t bytes = 0;
  for (size_t index = 0; index < loads.size(); ++index) {
    matrices.push_back(describe_matrix(loads[index]));
    if (matrices.back()->weights.data != nullptr) continue;
    const Encoding& encoding = loads[index].source->encoding();
    for (int64_t row = 0; row < encoding.rows; row += kSlabRows) {
      pieces.push_back({index, row, bytes + row * encoding.bytes_per_row()});
    }
    unread[index] = ceil_div(encoding.rows, kSlabRows);
    bytes += stored_bytes(encoding);
  }

  const auto memory = std::make_shared<Memory>(bytes);
  // Otherwise a layer would lie on the node of the thread that loaded it, and every core would read from that one.
  interleave_over_numa_nodes(memory->data(), bytes);
  std::vector<Memory> staging(pool.size());
  pool.for_each(std::ssize(pieces), [&](int64_t index, int thread) {
    const Piece& piece = pieces[index];
    const MatrixSource& source = *loads[piece.matrix].source;
    load_piece(source, piece.first_row, staging[thread], memory->data() + piece.offset);
    if (piece.first_row == 0) {
      matrices[piece.matrix]->weights.data = memory->data() + piece.offset;
      matrices[piece.matrix]->memory = memory;
    }
    if (--unread[piece.matrix] == 0) source.release();
  });
  return matrices;
}

}  // namespace nibble::cpu
