#include "backend/cuda/offload/host_mixture.h"

#include <algorithm>
#include <cmath>
#include <memory>

namespace nibble::cuda {
namespace {

constexpr size_t kMaxWaveRows = 1024;
constexpr size_t kLineBytes = 64;

float activate(const Gating& gating, float gate, float value) {
  gate = std::min(gate, gating.limit);
  const float exponent = gate * (gating.linear + gating.cubic * gate * gate);
  return gate / (1 + std::exp(-exponent)) * (std::clamp(value, -gating.limit, gating.limit) + gating.offset);
}

}  // namespace

void HostMixture::run(Job job) {
  for (std::span<const HostRow> left = job.rows; !left.empty(); left = left.subspan(job.rows.size())) {
    job.rows = left.first(std::min(left.size(), kMaxWaveRows));
    run_wave(job);
  }
}

void HostMixture::run_wave(const Job& job) {
  const int64_t rows = std::ssize(job.rows);
  int tiles = 0;
  groups_.clear();
  arranged_stride_ = 0;
  for (int row = 0; row < rows; ++row) {
    const HostExpert* expert = job.rows[row].expert;
    if (groups_.empty() || groups_.back().expert != expert || groups_.back().count == kMaxHostRows) {
      groups_.push_back({expert, row});
    }
    ++groups_.back().count;
    tiles = std::max(tiles, expert->up->tiles());
    arranged_stride_ = std::max<int64_t>({arranged_stride_, arranged_floats(*expert->gate),
                                          arranged_floats(*expert->up), arranged_floats(*expert->down)});
  }
  hidden_stride_ = int64_t{tiles} * kTileRows;
  storage_.resize(std::max<size_t>(storage_.size(), rows * (2 * arranged_stride_ + hidden_stride_) + kLineBytes));
  void* start = storage_.data();
  size_t room = storage_.size() * sizeof(float);
  arranged_ = static_cast<float*>(std::align(kLineBytes, 0, start, room));
  hidden_ = arranged(rows, 0);

  for_each_(pool_, rows, [&](int64_t row, int /*thread*/) {
    const auto& [expert, token, weight] = job.rows[row];
    const float* input = job.inputs + int64_t{token} * job.width;
    arrange_input(*expert->up, input, job.weighs_input ? weight : 1, arranged(row, 0));
    if (!expert->one_input) arrange_input(*expert->gate, input, job.weighs_input ? weight : 1, arranged(row, 1));
  });
  for_each_(pool_, std::ssize(groups_) * tiles,
            [&](int64_t index, int /*thread*/) { open(job, groups_[index / tiles], static_cast<int>(index % tiles)); });
  for_each_(pool_, rows, [&](int64_t row, int /*thread*/) {
    arrange_input(*job.rows[row].expert->down, hidden_ + row * hidden_stride_, 1, arranged(row, 0));
  });
  // Each column of the sums has one thread, which adds in a fixed order.
  constexpr int kTaskTiles = 4;
  const int down_tiles = divide_up(job.width, kTileRows);
  for_each_(pool_, divide_up(down_tiles, kTaskTiles), [&](int64_t task, int /*thread*/) {
    const int first = static_cast<int>(task) * kTaskTiles;
    for (const Group& group : groups_) {
      for (int tile = first; tile < std::min(first + kTaskTiles, down_tiles); ++tile) close(job, group, tile);
    }
  });
}

TileResults HostMixture::multiply(const MatrixView& matrix, int tile, const Group& group, int side) {
  std::array<const float*, kMaxHostRows> inputs{};
  for (int row = 0; row < group.count; ++row) inputs[row] = arranged(group.first + row, side);
  return multiply_tile(matrix, tile, std::span(inputs).first(group.count), product_);
}

void HostMixture::open(const Job& job, const Group& group, int tile) {
  const HostExpert& expert = *group.expert;
  if (tile >= expert.up->tiles()) return;
  const TileResults ups = multiply(*expert.up, tile, group, 0);
  const TileResults gates =
      expert.gate == expert.up ? ups : multiply(*expert.gate, tile, group, expert.one_input ? 0 : 1);
  for (int row = 0; row < group.count; ++row) {
    float* hidden = hidden_ + (group.first + row) * hidden_stride_ + int64_t{tile} * kTileRows;
    for (int at = 0; at < kTileRows; ++at) hidden[at] = activate(job.gating, gates[row][at], ups[row][at]);
  }
}

void HostMixture::close(const Job& job, const Group& group, int tile) {
  const TileResults results = multiply(*group.expert->down, tile, group, 0);
  const int first = tile * kTileRows;
  for (int row = 0; row < group.count; ++row) {
    const HostRow& choice = job.rows[group.first + row];
    const float weight = job.weighs_input ? 1 : choice.weight;
    float* sums = job.sums + int64_t{choice.token} * job.width + first;
    for (int at = 0; at < std::min(kTileRows, job.width - first); ++at) sums[at] += weight * results[row][at];
  }
}

}  // namespace nibble::cuda
