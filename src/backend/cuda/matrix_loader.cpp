#include "backend/cuda/matrix_loader.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "backend/cuda/kernels/loading.h"
#include "base/error.h"
#include "base/numbers.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxLanes = 16;
constexpr int64_t kPieceBytes = int64_t{2} << 20;

std::unique_ptr<HostMatrix> describe_for_host(const MatrixLoad& load, const MatrixView& view, int64_t bytes) {
  const auto copy = []<class T>(std::span<const T> values, std::vector<T>& kept) {
    kept.assign(values.begin(), values.end());
    return kept.empty() ? nullptr : kept.data();
  };
  auto matrix = std::make_unique<HostMatrix>(HostMatrix{view, bytes});
  matrix->view.bias = copy(load.bias, matrix->bias);
  matrix->view.column_order = copy(load.source->column_order(), matrix->column_order);
  if (view.table != nullptr) matrix->view.table = copy(std::span<const float>(load.source->table()), matrix->table);
  return matrix;
}

}  // namespace

MatrixLoader::MatrixLoader(Gpu& gpu, const Costs& costs, ThreadPool& pool, ForEach for_each)
    : gpu_(gpu), costs_(costs), pool_(pool), for_each_(for_each) {
  GpuLimits limits = gpu.limits();
  limits.hopper = false;  // copies lie between these kernels, so there is nothing to overlap
  for (int lane = 0; lane < std::min(pool.size(), kMaxLanes); ++lane) {
    Stream stream = make_stream();
    Launcher launcher(stream.get(), limits);
    lanes_.push_back({std::move(stream), std::move(launcher), {make_event(), make_event()}});
  }
}

std::vector<std::unique_ptr<GpuMatrix>> MatrixLoader::load(std::span<const MatrixLoad> loads) {
  int64_t bytes = 0;
  int64_t host_bytes = 0;
  for (const MatrixLoad& load : loads) {
    (load.in_host ? host_bytes : bytes) += costs_.matrix_bytes(load.source->encoding());
  }
  std::byte* memory = gpu_.allocate(bytes);
  std::byte* host_memory = host_bytes == 0 ? nullptr : gpu_.allocate_in_host(host_bytes, pool_, for_each_);
  std::vector<std::unique_ptr<GpuMatrix>> matrices;
  for (const MatrixLoad& load : loads) {
    const int64_t size = costs_.matrix_bytes(load.source->encoding());
    std::byte*& next = load.in_host ? host_memory : memory;
    GpuMatrix& matrix = *matrices.emplace_back(describe(load, std::exchange(next, next + size)));
    if (load.in_host) matrix.host = describe_for_host(load, matrix.view, size);
  }
  send_all(loads, matrices);
  return matrices;
}

template <class T>
const T* MatrixLoader::upload_once(std::span<const T> values) {
  if (values.empty()) return nullptr;
  const void*& address = uploaded_[std::string(reinterpret_cast<const char*>(values.data()), values.size_bytes())];
  if (address == nullptr) address = gpu_.upload(values);
  return static_cast<const T*>(address);
}

RotationView MatrixLoader::describe(const Rotation& rotation) {
  return {.matrix = rotation.matrix ? upload_once<float>(*rotation.matrix) : nullptr,
          .size = rotation.size,
          .before = static_cast<int>(rotation.before),
          .after = static_cast<int>(rotation.after)};
}

std::unique_ptr<GpuMatrix> MatrixLoader::describe(const MatrixLoad& load, std::byte* memory) {
  const MatrixSource& source = *load.source;
  const Encoding& encoding = source.encoding();
  if (encoding.cols == 0 || encoding.cols % kColumnMultiple != 0) {
    fail("a matrix for the GPU has {} columns, which is not a positive multiple of {}", encoding.cols, kColumnMultiple);
  }
  auto matrix = std::make_unique<GpuMatrix>();
  matrix->view = {
      .units = memory,
      .row_scales = has_row_scales(encoding) ? reinterpret_cast<float*>(memory + all_unit_bytes(encoding)) : nullptr,
      .bias = gpu_.upload(load.bias),
      .column_order = upload_once(source.column_order()),
      .table = encoding.codes == CodeKind::table4 ? upload_once<float>(source.table()) : nullptr,
      .rows = static_cast<int>(encoding.rows),
      .inputs = static_cast<int>(encoding.inputs),
      .cols = static_cast<int>(encoding.cols),
      .global_scale = source.global_scale(),
      .layout = unit_layout(encoding)};
  matrix->has_column_order = !source.column_order().empty();
  matrix->may_quantize_input = load.may_quantize_input;
  matrix->output_width = matrix->view.rows;
  if (load.transforms == nullptr) return matrix;

  const TransformView transforms{upload_once<float>(load.transforms->input_factors), describe(load.transforms->input),
                                 describe(load.transforms->output)};
  matrix->view.transforms = gpu_.upload(std::span(&transforms, 1));
  matrix->changes_input = load.transforms->changes_input();
  matrix->rotates_output = static_cast<bool>(load.transforms->output);
  matrix->output_width -= transforms.output.before + transforms.output.after;
  return matrix;
}

void MatrixLoader::make_slots(int64_t bytes) {
  if (bytes <= slot_bytes_) return;
  bytes =
      round_up(std::max(bytes, std::min(4 * slot_bytes_, kPieceBytes + kAllocationAlignment)), kAllocationAlignment);
  pinned_slots_ = allocate_pinned(2 * std::ssize(lanes_) * bytes);
  device_slots_ = allocate_device(3 * std::ssize(lanes_) * bytes);
  slot_bytes_ = bytes;
}

void MatrixLoader::send_all(std::span<const MatrixLoad> loads, std::span<const std::unique_ptr<GpuMatrix>> matrices) {
  std::vector<Piece> pieces;
  std::vector<std::atomic<int64_t>> unread_rows(loads.size());
  int64_t largest = 0;
  for (size_t index = 0; index < loads.size(); ++index) {
    const Encoding& encoding = loads[index].source->encoding();
    const int64_t rows = std::max<int64_t>(kPieceBytes / encoding.bytes_per_row() / kTileRows, 1) * kTileRows;
    for (int64_t first = 0; first < encoding.rows; first += rows) {
      pieces.push_back({index, first, std::min(rows, encoding.rows - first)});
    }
    unread_rows[index] = encoding.rows;
    const int64_t most_rows = std::min(rows, encoding.rows);
    largest = std::max({largest, most_rows * encoding.bytes_per_row(),
                        loads[index].in_host ? ceil_div(most_rows, kTileRows) * tile_bytes(encoding) : 0});
  }
  make_slots(largest);

  std::atomic<size_t> next = 0;
  for_each_(pool_, std::ssize(lanes_), [&](int64_t lane, int /*thread*/) {
    gpu_.select();
    for (size_t slot = 0, index = next++; index < pieces.size(); slot ^= 1, index = next++) {
      const Piece& piece = pieces[index];
      const MatrixSource& source = *loads[piece.matrix].source;
      send(lane, slot, source, *matrices[piece.matrix], piece);
      if ((unread_rows[piece.matrix] -= piece.rows) == 0) source.release();
    }
    check(cudaStreamSynchronize(lanes_[lane].stream.get()), "repacking weights");
  });
}

void MatrixLoader::send(size_t lane, size_t slot, const MatrixSource& source, const GpuMatrix& matrix,
                        const Piece& piece) {
  constexpr const char* kDoing = "uploading weights";
  const Encoding& encoding = source.encoding();
  std::byte* pinned = pinned_slots_.get() + (2 * lane + slot) * slot_bytes_;
  std::byte* device = device_slots_.get() + (2 * lane + slot) * slot_bytes_;
  const int64_t scales_at = piece.rows * encoding.code_bytes_per_row();
  const int64_t zeros_at = scales_at + piece.rows * encoding.scale_bytes_per_row();
  cudaStream_t stream = lanes_[lane].stream.get();
  cudaEvent_t uploaded = lanes_[lane].uploaded[slot].get();

  check(cudaEventSynchronize(uploaded), kDoing);
  source.read(piece.first_row, piece.rows, {pinned, pinned + scales_at, reinterpret_cast<uint8_t*>(pinned + zeros_at)});
  check(cudaMemcpyAsync(device, pinned, piece.rows * encoding.bytes_per_row(), cudaMemcpyHostToDevice, stream), kDoing);
  check(cudaEventRecord(uploaded, stream), kDoing);
  // Scattered writes would crawl over the link, so a piece for the host is repacked here, and then sent back.
  MatrixView view = matrix.view;
  const int64_t tile_size = int64_t{view.units_per_tile()} * view.layout.bytes;
  const int64_t piece_at = piece.first_row / kTileRows * tile_size;
  std::byte* repacked = device_slots_.get() + (2 * std::ssize(lanes_) + lane) * slot_bytes_;
  if (matrix.host) view.units = repacked - piece_at;
  repack(lanes_[lane].launcher,
         {.codes = device,
          .scales = device + scales_at,
          .zeros = device + zeros_at,
          .scale_kind = encoding.scales,
          .groups = static_cast<int>(encoding.groups()),
          .first_row = static_cast<int>(piece.first_row),
          .rows = static_cast<int>(piece.rows)},
         view);
  if (!matrix.host) return;
  const int64_t bytes = ceil_div(piece.rows, kTileRows) * tile_size;
  check(cudaMemcpyAsync(matrix.view.units + piece_at, repacked, bytes, cudaMemcpyDeviceToHost, stream), kDoing);
}

}  // namespace nibble::cuda
