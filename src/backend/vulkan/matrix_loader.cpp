#include "backend/vulkan/matrix_loader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backend/vulkan/device/commands.h"
#include "base/error.h"

namespace nibble::vulkan {
namespace {

constexpr int64_t kSliceBytes = 1 << 20;
constexpr int64_t kStagingBytes = 64 << 20;
constexpr int kPlanes = 3;

// The codes, the scales or the zero points.
struct Plane {
  int64_t row_bytes = 0;
  int piece_bytes = 0;
};

std::array<Plane, kPlanes> planes_of(const Encoding& encoding) {
  return {{{encoding.code_bytes_per_row(), kPieceBytes},
           {encoding.scale_bytes_per_row(), scale_bytes(encoding.scales)},
           {encoding.zero_bytes_per_row(), 1}}};
}

template <size_t PieceBytes>
void interleave(const std::byte* rows, int64_t row_bytes, int64_t tiles, std::byte* to) {
  for (int64_t tile = 0; tile < tiles; ++tile, rows += kTileRows * row_bytes) {
    for (int64_t at = 0; at < row_bytes; at += PieceBytes) {
      for (int row = 0; row < kTileRows; ++row, to += PieceBytes) {
        std::memcpy(to, rows + row * row_bytes + at, PieceBytes);
      }
    }
  }
}

void interleave(const Plane& plane, const std::byte* rows, int64_t tiles, std::byte* to) {
  if (plane.piece_bytes == kPieceBytes) interleave<kPieceBytes>(rows, plane.row_bytes, tiles, to);
  if (plane.piece_bytes == 4) interleave<4>(rows, plane.row_bytes, tiles, to);
  if (plane.piece_bytes == 2) interleave<2>(rows, plane.row_bytes, tiles, to);
  if (plane.piece_bytes == 1) interleave<1>(rows, plane.row_bytes, tiles, to);
}

// To the order that args.h gives, by swapping nibbles 1 and 4, and 3 and 6.
void reorder_nibbles(std::byte* codes, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kPieceBytes) {
    auto words = load_unaligned<std::array<uint32_t, 4>>(codes + at);
    for (uint32_t& word : words) word = (word & 0xF0F00F0F) | (word & 0xF0F0) << 12 | (word >> 12 & 0xF0F0);
    std::memcpy(codes + at, words.data(), kPieceBytes);
  }
}

// Floats without their signs are in the order of their bits.
template <class Bits>
Bits largest_bits(const std::byte* values, int64_t bytes, Bits mask) {
  constexpr int64_t kRun = kTileRows / sizeof(Bits);  // a fixed count, which the compiler makes vectors of
  std::array<Bits, kRun> largest{};
  for (int64_t at = 0; at < bytes; at += kTileRows) {
    const auto run = load_unaligned<std::array<Bits, kRun>>(values + at);
    for (int64_t i = 0; i < kRun; ++i) largest[i] = std::max<Bits>(largest[i], run[i] & mask);
  }
  return std::ranges::max(largest);
}

// Of whole tiles of scales, as the shaders read them.
float largest_scale(ScaleKind kind, const std::byte* scales, int64_t bytes) {
  switch (kind) {
    case ScaleKind::f16: return f16_to_float(largest_bits<uint16_t>(scales, bytes, 0x7FFF));
    case ScaleKind::bf16: return bf16_to_float(largest_bits<uint16_t>(scales, bytes, 0x7FFF));
    case ScaleKind::e8m0: return e8m0_to_float(largest_bits<uint8_t>(scales, bytes, 0xFF));
    case ScaleKind::e4m3: return e4m3_to_float(largest_bits<uint8_t>(scales, bytes, 0x7F)) / 256;
    default: return std::bit_cast<float>(largest_bits<uint32_t>(scales, bytes, 0x7FFFFFFF));
  }
}

// A bound on the weights of some tiles, as the shaders decode them.
float largest_weight(const MatrixSource& source, const RowBlock& block, int64_t rows) {
  const Encoding& encoding = source.encoding();
  if (encoding.dense()) {
    const ScaleKind like = encoding.codes == CodeKind::bf16  ? ScaleKind::bf16
                           : encoding.codes == CodeKind::f16 ? ScaleKind::f16
                                                             : ScaleKind::f32;
    return largest_scale(like, block.codes, rows * encoding.code_bytes_per_row());
  }
  float code = encoding.codes == CodeKind::fp4 ? 6 * 0x1p-14F : encoding.codes == CodeKind::fp8 ? 2 : 256;
  if (encoding.codes == CodeKind::table4) {
    code = std::fabs(std::ranges::max(source.table(), {}, [](float value) { return std::fabs(value); }));
  }
  return code * largest_scale(encoding.scales, block.scales, rows * encoding.scale_bytes_per_row());
}

void describe_scales(const Encoding& encoding, MatrixView& view) {
  view.groups = static_cast<int>(encoding.groups());
  view.group_shift = encoding.group == kOneGroupPerRow ? 30 : std::countr_zero(static_cast<unsigned>(encoding.group));
  view.scale_bits = 8 * scale_bytes(encoding.scales);
  view.scale_mask = -1;
  view.scale_is_half = encoding.scales == ScaleKind::f16 || encoding.scales == ScaleKind::e4m3 ? 1 : 0;
  if (encoding.scales == ScaleKind::bf16) view.scale_shift = 16;
  if (encoding.scales == ScaleKind::e8m0) {
    view.scale_shift = 23;
    view.scale_mask = 0x7F800000;
  }
  // Small floats are read as halves, whose exponent has a larger bias.
  if (encoding.scales == ScaleKind::e4m3) {
    view.scale_shift = 7;
    view.scale_mask = 0xBF80;
    view.global_scale *= 0x1p8F;
  }
  if (encoding.codes == CodeKind::fp8) view.global_scale *= 0x1p8F;
  if (encoding.codes == CodeKind::fp4) view.global_scale *= 0x1p14F;
}

}  // namespace

struct MatrixLoader::Part {
  const MatrixSource* source = nullptr;
  MatrixView* view = nullptr;
  int64_t tiles = 0;
  std::array<Place, kPlanes> planes;
  float largest_weight = 0;

  int64_t bytes() const { return round_up(tiles * tile_bytes(source->encoding()), kAlignment); }
};

// What a thread repacks at a time.
struct MatrixLoader::Slice {
  Part* part = nullptr;
  int64_t first_tile = 0;
  int64_t tiles = 0;
  int64_t staged_at = 0;
  bool ends_matrix = false;
  float largest_weight = 0;
};

template <class T>
Address MatrixLoader::upload_once(std::span<const T> values) {
  if (values.empty()) return 0;
  Address& address = uploaded_[std::string(reinterpret_cast<const char*>(values.data()), values.size_bytes())];
  if (address == 0) address = gpu_.upload(values);
  return address;
}

MatrixView MatrixLoader::describe(const MatrixLoad& load) {
  const MatrixSource& source = *load.source;
  const Encoding& encoding = source.encoding();
  if (encoding.cols == 0 || encoding.cols % kColumnMultiple != 0) {
    fail("a matrix for the GPU has {} columns, which is not a positive multiple of {}", encoding.cols, kColumnMultiple);
  }
  const MatrixKind kind{static_cast<int>(encoding.codes), encoding.has_zeros ? 1 : 0,
                        code_bits(encoding.codes) == 4 && encoding.group == 16 ? 2 : 1};
  MatrixView view{.bias = gpu_.upload(load.bias),
                  .table = encoding.codes == CodeKind::table4 ? upload_once<float>(source.table()) : 0,
                  .column_order = upload_once(source.column_order()),
                  .inputs = static_cast<int>(encoding.inputs),
                  .cols = static_cast<int>(encoding.cols),
                  .kind = kind.packed(),
                  .two_to_23 = std::bit_cast<int>(0x1p23F),
                  .halves_1024 = 0x64006400,
                  .global_scale = source.global_scale()};
  describe_scales(encoding, view);
  if (load.transforms == nullptr) return view;
  const auto rotation = [&](const Rotation& turn) {
    return RotationView{turn.matrix ? upload_once<float>(*turn.matrix) : 0, turn.size, static_cast<int>(turn.before),
                        static_cast<int>(turn.after)};
  };
  view.input_factors = upload_once<float>(load.transforms->input_factors);
  view.input_rotation = rotation(load.transforms->input);
  view.output_rotation = rotation(load.transforms->output);
  return view;
}

std::vector<std::unique_ptr<GpuMatrix>> MatrixLoader::load(std::span<const MatrixLoad> loads) {
  const int64_t most_bytes = gpu_.traits().max_allocation;
  std::vector<std::unique_ptr<GpuMatrix>> matrices;
  std::vector<Part> parts;
  for (const MatrixLoad& load : loads) {
    const Encoding& encoding = load.source->encoding();
    GpuMatrix& matrix = *matrices.emplace_back(std::make_unique<GpuMatrix>());
    matrix.rows = static_cast<int>(encoding.rows);
    const int64_t tiles = std::max<int64_t>(ceil_div(encoding.rows, kTileRows), 1);
    matrix.parts.assign(ceil_div(tiles, std::max<int64_t>(most_bytes / tile_bytes(encoding), 1)), describe(load));
    for (int64_t index = 0; MatrixView & view : matrix.parts) {
      const Range own = even_part(tiles, std::ssize(matrix.parts), index++);
      view.first_output = static_cast<int>(own.first * kTileRows);
      view.rows = std::min(static_cast<int>(own.count * kTileRows), matrix.rows - view.first_output);
      if (view.bias != 0) view.bias += view.first_output * kWordBytes;
      parts.push_back({load.source, &view, own.count});
    }
  }
  place(parts);

  std::vector<Slice> slices;
  int64_t staged = 0;
  for (Part& part : parts) {
    const Encoding& encoding = part.source->encoding();
    const int64_t most = std::max<int64_t>(kSliceBytes / tile_bytes(encoding), 1);
    for (int64_t first = 0; first < part.tiles; first += most) {
      const int64_t tiles = std::min(most, part.tiles - first);
      if (staged + tiles * tile_bytes(encoding) > std::min(kStagingBytes, most_bytes)) {
        send(slices, std::exchange(staged, 0));
        slices.clear();
      }
      slices.push_back(
          {&part, first, tiles, staged, part.view->first_output + (first + tiles) * kTileRows >= encoding.rows});
      staged += tiles * tile_bytes(encoding);
    }
  }
  send(slices, staged);
  for (const Part& part : parts) {
    const bool known = std::isnormal(part.largest_weight);
    part.view->lift = known ? std::ldexp(1.0F, std::clamp(14 - std::ilogb(part.largest_weight), -100, 60)) : 1;
  }
  gpu_.send_uploads();
  return matrices;
}

// Neighbours share an allocation of just their size.
void MatrixLoader::place(std::span<Part> parts) {
  while (!parts.empty()) {
    size_t count = 0;
    int64_t bytes = 0;
    do {
      bytes += parts[count++].bytes();
    } while (count < parts.size() && bytes + parts[count].bytes() <= gpu_.traits().max_allocation);
    Place next = gpu_.allocate(bytes, "weights");
    for (Part& part : parts.first(count)) {
      const std::array<Plane, kPlanes> planes = planes_of(part.source->encoding());
      part.planes[0] = std::exchange(next, next + part.bytes());
      for (int plane = 1; plane < kPlanes; ++plane) {
        part.planes[plane] = part.planes[plane - 1] + part.tiles * kTileRows * planes[plane - 1].row_bytes;
      }
      part.view->codes = part.planes[0].address;
      part.view->scales = part.planes[1].address;
      part.view->zeros = part.planes[2].address;
    }
    parts = parts.subspan(count);
  }
}

void MatrixLoader::send(std::span<Slice> slices, int64_t bytes) {
  if (slices.empty()) return;
  Staging& staging = stagings_[turn_++ % stagings_.size()];
  gpu_.wait(staging.sent);
  if (bytes > staging.bytes) {
    const int64_t room = std::max(bytes, std::min({2 * bytes, kStagingBytes, gpu_.traits().max_allocation}));
    staging = {gpu_.heaps().allocate(room, Memory::host, "sending weights"), room};
  }
  std::vector<std::vector<std::byte>> scratch(pool_.size());
  for_each_(pool_, std::ssize(slices), [&](int64_t index, int thread) {
    Slice& slice = slices[index];
    const MatrixSource& source = *slice.part->source;
    const std::array<Plane, kPlanes> planes = planes_of(source.encoding());
    const int64_t rows = slice.tiles * kTileRows;
    const int64_t first_row = slice.part->view->first_output + slice.first_tile * kTileRows;
    const int64_t own_rows = std::min(rows, source.encoding().rows - first_row);
    std::vector<std::byte>& read = scratch[thread];
    if (own_rows < rows) read.clear();
    read.resize(slice.tiles * tile_bytes(source.encoding()));
    std::byte* scales = read.data() + rows * planes[0].row_bytes;
    const RowBlock block{read.data(), scales, reinterpret_cast<uint8_t*>(scales + rows * planes[1].row_bytes)};
    source.read(first_row, own_rows, block);
    if (source.encoding().codes == CodeKind::int4) reorder_nibbles(block.codes, rows * planes[0].row_bytes);
    slice.largest_weight = largest_weight(source, block, rows);
    for (int64_t at = 0; const Plane& plane : planes) {
      interleave(plane, read.data() + at, slice.tiles, staging.memory->host + slice.staged_at + at);
      at += rows * plane.row_bytes;
    }
  });

  Commands commands(gpu_);
  for (const Slice& slice : slices) {
    Part& part = *slice.part;
    part.largest_weight = std::max(part.largest_weight, slice.largest_weight);
    Place from = *staging.memory + slice.staged_at;
    for (size_t index = 0; const Plane& plane : planes_of(part.source->encoding())) {
      const int64_t each = kTileRows * plane.row_bytes;
      commands.copy(part.planes[index++] + slice.first_tile * each, from, slice.tiles * each, Order::beside);
      from = from + slice.tiles * each;
    }
    if (slice.ends_matrix) part.source->release();
  }
  staging.sent = commands.submit();
}

}  // namespace nibble::vulkan
