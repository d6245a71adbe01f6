#include "backend/cuda/ops/sampler.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace nibble::cuda {
namespace {

constexpr const char* kSampling = "sampling";
// Allocating stalls every stream, so there is room from the start for what rows usually bring.
constexpr int64_t kUsualRowBytes = 16 << 10;
constexpr int64_t kUsualLogprobs = 20;

template <class T>
T* allocate_array(Gpu& gpu, int64_t count) {
  return reinterpret_cast<T*>(gpu.allocate_zeros(count * int64_t{sizeof(T)}));
}

Rows one_row(void* values, int count) { return {static_cast<std::byte*>(values), count, true}; }

}  // namespace

template <class T>
std::span<T> Sampler::PinnedArea::fit(int64_t count) {
  if (const int64_t bytes = count * int64_t{sizeof(T)}; bytes > size) {
    size = std::max(bytes, 2 * size);
    data = allocate_pinned(size);
  }
  return {reinterpret_cast<T*>(data.get()), static_cast<size_t>(count)};
}

Sampler::Sampler(Gpu& gpu, AllReduce* all_reduce, int max_rows, const ScratchSizes& sizes)
    : gpu_(gpu),
      all_reduce_(all_reduce),
      max_rows_(max_rows),
      shard_{.logits = {gpu.allocate(sizes.logits)},
             .rank = all_reduce != nullptr ? all_reduce->rank : 0,
             .ranks = all_reduce != nullptr ? all_reduce->ranks : 1},
      joined_(gpu.allocate(sizes.joined_logits)),
      so_far_(allocate_array<BestSoFar>(gpu, max_rows)),
      best_(allocate_array<BestToken>(gpu, int64_t{max_rows} * shard_.ranks)),
      sampled_(allocate_array<float>(gpu, max_rows)),
      received_(gpu, max_rows * kUsualRowBytes) {
  staged_.fit<std::byte>(max_rows * kUsualRowBytes);
  tokens_.fit<SampledToken>(max_rows);
  top_logprobs_.fit<TopLogprob>(max_rows * kUsualLogprobs);
}

Rows Sampler::logits_for(const LogitsOp& op, int tokens, int rows) {
  if (rows > max_rows_) fail("{} rows of logits are more than the GPU was prepared for", rows);
  op_ = op;
  shard_.first_token = op.first_token;
  shard_.tokens = tokens;
  return shard_.logits = {shard_.logits.data, tokens, true};
}

void Sampler::sample(const Sampling& sampling) {
  check(cudaEventSynchronize(done_.get()), kSampling);  // the last call's memory is about to be used again
  output_ = {};
  if (const auto rows = static_cast<int>(sampling.rows.size()); rows != 0) {
    SampleArgs args{.logits = shard_.logits, .best = best_, .ranks = shard_.ranks, .sampled = sampled_};
    const int whole_rows = upload(sampling, args);
    find_best(gpu_.launcher(), {shard_, op_.cap, so_far_, best_}, rows);
    if (shard_.ranks > 1) join_ranks(args, rows, whole_rows);
    if (leads()) {
      const std::span<SampledToken> tokens = tokens_.fit<SampledToken>(rows);
      const std::span<TopLogprob> top_logprobs = top_logprobs_.fit<TopLogprob>(sampling.top_logprobs());
      args.results = tokens.data();
      args.top_logprobs = top_logprobs.data();
      sample_tokens(gpu_.launcher(), args, rows);
      output_ = {tokens, top_logprobs};
      fetch_logits(args.logits);
    } else {
      check(cudaMemsetAsync(sampled_, 0, rows * sizeof(float), gpu_.stream()), kSampling);
    }
    // One rank decides for all, since unlike GPUs might round their way to different tokens.
    if (shard_.ranks > 1) all_reduce_->sum(one_row(sampled_, rows), 1, rows);
  }
  check(cudaEventRecord(done_.get(), gpu_.stream()), kSampling);
}

// Returns how many rows need all their logits. If none does, nothing is sent.
int Sampler::upload(const Sampling& sampling, SampleArgs& args) {
  int whole_rows = 0;
  tasks_.clear();
  for (const SamplingRow& row : sampling.rows) {
    const int place = shard_.ranks > 1 ? whole_rows : static_cast<int>(tasks_.size());
    tasks_.push_back({row, row.needs_all_logits() ? place : kAbsent});
    whole_rows += row.needs_all_logits() ? 1 : 0;
  }
  if (whole_rows == 0) return 0;

  const auto tasks = std::as_bytes(std::span(tasks_));
  const auto edits = std::as_bytes(std::span(sampling.edits).first(leads() ? sampling.edits.size() : 0));
  const auto masks = std::as_bytes(std::span(sampling.masks).first(leads() ? sampling.masks.size() : 0));
  const std::span<std::byte> staged = staged_.fit<std::byte>(std::ssize(tasks) + std::ssize(edits) + std::ssize(masks));
  auto end = staged.begin();
  for (const std::span<const std::byte> part : {tasks, edits, masks}) end = std::copy(part.begin(), part.end(), end);
  std::byte* received = received_.take(std::ssize(staged));
  check(cudaMemcpyAsync(received, staged.data(), staged.size(), cudaMemcpyHostToDevice, upload_stream_.get()),
        kSampling);
  check(cudaEventRecord(uploaded_.get(), upload_stream_.get()), kSampling);
  check(cudaStreamWaitEvent(gpu_.stream(), uploaded_.get()), kSampling);
  args.tasks = reinterpret_cast<const RowTask*>(received);
  args.edits = reinterpret_cast<LogitEdit*>(received + tasks.size());
  args.masks = reinterpret_cast<const uint32_t*>(received + tasks.size() + edits.size());
  return whole_rows;
}

// Ranks exchange their best tokens, but logits only for the rows that need them.
void Sampler::join_ranks(SampleArgs& args, int rows, int joined_rows) {
  all_reduce_->sum(one_row(best_, 2 * rows * shard_.ranks), 1, 2 * rows * shard_.ranks);
  if (joined_rows == 0) return;
  args.logits = {joined_, op_.vocab, true};
  spread_logits(gpu_.launcher(), shard_, args.tasks, args.logits, rows);
  all_reduce_->sum(args.logits, joined_rows, op_.vocab);
}

void Sampler::fetch_logits(const Rows& logits) {
  const int64_t rows = std::ranges::count_if(tasks_, [](const RowTask& task) { return task.row.wants_logits; });
  const std::span<float> wanted = logits_.fit<float>(rows * logits.stride);
  float* to = wanted.data();
  for (const RowTask& task : tasks_) {
    if (!task.row.wants_logits) continue;
    check(cudaMemcpyAsync(to, logits.at(task.logits_row, 0), logits.stride * sizeof(float), cudaMemcpyDeviceToHost,
                          gpu_.stream()),
          kSampling);
    to += logits.stride;
  }
  output_.logits = wanted;
}

StepOutput Sampler::output() {
  check(cudaEventSynchronize(done_.get()), "running kernels");
  return output_;
}

}  // namespace nibble::cuda
