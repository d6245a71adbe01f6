#include "backend/cuda/offload/host_mixture.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace nibble::cuda {
namespace {

constexpr size_t kMaxWaveRows = 256;
constexpr size_t kLineBytes = 64;

bool arranged_alike(const MatrixView& first, const MatrixView& second) {
  return first.layout.codes == second.layout.codes && first.cols == second.cols &&
         first.column_order == second.column_order;
}

}  // namespace

void HostMixture::run(Job job) {
  const std::span<const HostRow> all = job.rows;
  for (size_t first = 0; first < all.size(); first += kMaxWaveRows) {
    job.rows = all.subspan(first, std::min(all.size() - first, kMaxWaveRows));
    plan_wave(job);
    pool_.for_each(std::ssize(inputs_), [&](int64_t index, int /*thread*/) {
      const auto& [matrix, token, factor] = inputs_[index];
      arrange_input(*matrix, job.inputs + int64_t{token} * job.width, factor, arranged(index));
    });
    pool_.for_each(std::ssize(groups_) * hidden_tiles_, [&](int64_t index, int thread) {
      open(job, index / hidden_tiles_, static_cast<int>(index % hidden_tiles_), own_[thread]);
    });
    pool_.for_each(divide_up(job.width, kTileRows),
                   [&](int64_t tile, int thread) { close(job, static_cast<int>(tile), first == 0, own_[thread]); });
  }
}

void HostMixture::plan_wave(const Job& job) {
  ++wave_;
  groups_.clear();
  inputs_.clear();
  sources_.clear();
  last_input_.assign(job.tokens, kAbsent);
  hidden_tiles_ = 0;
  stride_ = 0;
  for (int row = 0; const auto& [expert, token, weight] : job.rows) {
    if (groups_.empty() || groups_.back().expert != expert || groups_.back().count == kMaxHostRows) {
      groups_.push_back({expert, row});
    }
    ++groups_.back().count;
    ++row;
    const float factor = job.weighs_input ? weight : 1;
    sources_.push_back({find_input({&expert->gate, token, factor}), find_input({&expert->up, token, factor})});
    hidden_tiles_ = std::max(hidden_tiles_, expert->up.tiles());
    stride_ = std::max<int64_t>(
        {stride_, arranged_floats(expert->gate), arranged_floats(expert->up), arranged_floats(expert->down)});
  }

  storage_.resize(std::max<size_t>(storage_.size(), (inputs_.size() + sources_.size()) * stride_ + kLineBytes));
  void* start = storage_.data();
  size_t room = storage_.size() * sizeof(float);
  arranged_ = static_cast<float*>(std::align(kLineBytes, 0, start, room));
  for (size_t row = 0; row < sources_.size(); ++row) {
    const int number = sources_[row][kDown] = static_cast<int>(inputs_.size() + row);
    const MatrixView& down = job.rows[row].expert->down;
    if (down.inputs != down.cols) std::fill_n(arranged(number), arranged_floats(down), 0.0F);
  }
}

int HostMixture::find_input(const Input& wanted) {
  int& last = last_input_[wanted.token];
  if (last == kAbsent || inputs_[last].factor != wanted.factor ||
      !arranged_alike(*inputs_[last].matrix, *wanted.matrix)) {
    last = static_cast<int>(inputs_.size());
    inputs_.push_back(wanted);
  }
  return last;
}

TileResults HostMixture::multiply(const MatrixView& matrix, int role, int tile, const Group& group,
                                  const std::byte* next, RoundedRows& own) const {
  if (precision_ == Precision::float32 || !takes_rounded_input(matrix.layout.codes)) {
    std::array<const float*, kMaxHostRows> inputs{};
    for (int row = 0; row < group.count; ++row) inputs[row] = arranged(sources_[group.first + row][role]);
    return kernels_.multiply(matrix, tile, std::span(inputs).first(group.count), next);
  }
  const size_t numbers = inputs_.size() + sources_.size();
  const size_t stride = stride_ / kColumnMultiple;
  if (own.waves.size() < numbers) own.waves.resize(numbers);
  if (own.units.size() < numbers * stride) own.units.resize(numbers * stride);
  std::array<const RoundedUnit*, kMaxHostRows> inputs{};
  for (int row = 0; row < group.count; ++row) {
    const int number = sources_[group.first + row][role];
    const std::span units = std::span(own.units).subspan(number * stride, matrix.units_per_tile());
    if (std::exchange(own.waves[number], wave_) != wave_) kernels_.round(arranged(number), units);
    inputs[row] = units.data();
  }
  return kernels_.multiply_rounded(matrix, tile, std::span(inputs).first(group.count), next);
}

void HostMixture::open(const Job& job, size_t index, int tile, RoundedRows& own) const {
  const Group& group = groups_[index];
  const HostExpert& expert = *group.expert;
  if (tile >= expert.up.tiles()) return;
  const std::byte* next = tile + 1 < expert.up.tiles() ? expert.up.unit(tile + 1, 0)
                                                       : groups_[(index + 1) % groups_.size()].expert->up.units;
  const TileResults ups = multiply(expert.up, kUp, tile, group, expert.gated() ? expert.gate.unit(tile, 0) : next, own);
  TileResults hidden = expert.gated() ? multiply(expert.gate, kGate, tile, group, next, own) : ups;
  for (int row = 0; row < group.count; ++row) {
    for (int at = 0; at < kTileRows; ++at) {
      const GatedTerms terms = gated_terms(job.gating, hidden[row][at], ups[row][at]);
      hidden[row][at] = terms.gate * sigmoid(terms.exponent) * terms.value;
    }
    arrange_part(expert.down, expert.column_of_hidden, tile * kTileRows, hidden[row],
                 arranged(sources_[group.first + row][kDown]));
  }
}

// Each column of the sums has one thread, which adds in a fixed order.
void HostMixture::close(const Job& job, int tile, bool clears, RoundedRows& own) const {
  const int first = tile * kTileRows;
  const int count = std::min(kTileRows, job.width - first);
  const auto sums_of = [&](int token) { return job.sums + int64_t{token} * job.width + first; };
  for (int token = 0; clears && token < job.tokens; ++token) std::fill_n(sums_of(token), count, 0.0F);
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    const std::byte* next = index + 1 < groups_.size() ? groups_[index + 1].expert->down.unit(tile, 0)
                                                       : groups_.front().expert->down.unit(tile + 1, 0);
    const TileResults results = multiply(group.expert->down, kDown, tile, group, next, own);
    for (int row = 0; row < group.count; ++row) {
      const HostRow& choice = job.rows[group.first + row];
      const float weight = job.weighs_input ? 1 : choice.weight;
      float* sums = sums_of(choice.token);
      for (int at = 0; at < count; ++at) sums[at] += weight * results[row][at];
    }
  }
}

}  // namespace nibble::cuda
