#include "backend/cuda/ops/sampler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace nibble::cuda {
namespace {

constexpr const char* kSampling = "sampling";
constexpr int64_t kUsualLogprobs = 20;

template <class T>
T* allocate_array(Gpu& gpu, int64_t count) {
  return reinterpret_cast<T*>(gpu.allocate_zeros(count * int64_t{sizeof(T)}));
}

}  // namespace

Sampler::Sampler(Gpu& gpu, AllReduce* all_reduce, int max_rows, const ScratchSizes& sizes)
    : gpu_(gpu),
      all_reduce_(all_reduce),
      max_rows_(max_rows),
      shard_{.logits = {gpu.allocate(sizes.logits)},
             .rank = all_reduce != nullptr ? all_reduce->comm().rank() : 0,
             .ranks = all_reduce != nullptr ? all_reduce->comm().size() : 1},
      joined_(gpu.allocate(sizes.joined_logits)),
      so_far_(allocate_array<BestSoFar>(gpu, max_rows)),
      best_(allocate_array<BestToken>(gpu, int64_t{max_rows} * shard_.ranks)),
      sampled_(allocate_array<float>(gpu, int64_t{3} * max_rows)),  // padding rows leave drafts too
      tokens_(allocate_pinned(max_rows * int64_t{sizeof(SampledToken)})),
      drafts_(allocate_pinned(max_rows * int64_t{2 * sizeof(int32_t)})) {
  reserve({sizes.sampling, max_rows * kUsualLogprobs * int64_t{sizeof(TopLogprob)}});
}

// The rows alone give these, so every rank grows at the same step.
Sampler::Sizes Sampler::sizes_of(const Sampling& sampling) const {
  Sizes sizes{.top_logprobs = sampling.top_logprobs() * int64_t{sizeof(TopLogprob)}};
  for (const SamplingRow& row : sampling.rows) {
    const int mask_words = row.first_mask_word == kAbsent ? 0 : divide_up(op_.vocab, 32);
    sizes.upload +=
        static_cast<int64_t>(sizeof(RowTask) + row.edits * sizeof(LogitEdit) + mask_words * sizeof(uint32_t));
    sizes.logits += row.wants_logits ? op_.vocab * int64_t{sizeof(float)} : 0;
  }
  return sizes;
}

// Allocating stalls the GPU, so there is room from the start for what rows usually bring.
void Sampler::reserve(const Sizes& needed) {
  bool grew = false;
  const auto grows = [&](int64_t& size, int64_t bytes) {
    if (bytes <= size) return false;
    size = std::max(bytes, 2 * size);
    return grew = true;
  };
  if (grows(reserved_.upload, needed.upload)) {
    staged_ = allocate_pinned(reserved_.upload);
    received_ = allocate_device(reserved_.upload);
  }
  if (grows(reserved_.top_logprobs, needed.top_logprobs)) top_logprobs_ = allocate_pinned(reserved_.top_logprobs);
  if (grows(reserved_.logits, needed.logits)) logits_ = allocate_pinned(reserved_.logits);
  if (grew && all_reduce_ != nullptr) all_reduce_->finish_allocating();
}

Rows Sampler::logits_for(const LogitsOp& op, int tokens, int rows) {
  if (rows > max_rows_) fail("{} rows of logits are more than the GPU was prepared for", rows);
  op_ = op;
  shard_.first_token = op.first_token;
  shard_.tokens = tokens;
  return shard_.logits = {shard_.logits.data, tokens, true};
}

void Sampler::sample(const Sampling& sampling) {
  await(done_, all_reduce_);  // the last call's memory is about to be used again
  output_ = {};
  if (const auto rows = static_cast<int>(sampling.rows.size()); rows != 0) {
    reserve(sizes_of(sampling));
    SampleArgs args{.logits = shard_.logits, .best = best_, .ranks = shard_.ranks, .sampled = sampled_};
    const int whole_rows = upload(sampling, args);
    if (!std::exchange(has_best_, true)) find_best_tokens(shard_, op_.cap, rows);
    if (shard_.ranks > 1 && whole_rows != 0) join_logits(args, rows, whole_rows);
    if (leads()) {
      args.results = reinterpret_cast<SampledToken*>(tokens_.get());
      args.top_logprobs = reinterpret_cast<TopLogprob*>(top_logprobs_.get());
      sample_tokens(gpu_.launcher(), args, rows);
      output_ = {std::span(args.results, rows), std::span(args.top_logprobs, sampling.top_logprobs())};
      fetch_logits(args.logits);
    } else {
      check(cudaMemsetAsync(sampled_, 0, rows * sizeof(float), gpu_.stream()), kSampling);
    }
    // One rank decides for all, since unlike GPUs might round their way to different tokens.
    if (shard_.ranks > 1) all_reduce_->sum(sampled_, rows);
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
  const auto edits = std::as_bytes(std::span(sampling.edits));
  const auto masks = std::as_bytes(std::span(sampling.masks));
  std::byte* end = staged_.get();
  for (const std::span<const std::byte> part : {tasks, edits, masks}) end = std::copy(part.begin(), part.end(), end);
  std::byte* received = received_.get();
  check(cudaMemcpyAsync(received, staged_.get(), end - staged_.get(), cudaMemcpyHostToDevice, upload_stream_.get()),
        kSampling);
  check(cudaEventRecord(uploaded_.get(), upload_stream_.get()), kSampling);
  check(cudaStreamWaitEvent(gpu_.stream(), uploaded_.get()), kSampling);
  args.tasks = reinterpret_cast<const RowTask*>(received);
  args.edits = reinterpret_cast<LogitEdit*>(received + tasks.size());
  args.masks = reinterpret_cast<const uint32_t*>(received + tasks.size() + edits.size());
  return whole_rows;
}

void Sampler::find_best_tokens(const LogitShard& shard, float cap, int rows) {
  find_best(gpu_.launcher(), {shard, cap, so_far_, best_}, rows);
  if (shard.ranks > 1) all_reduce_->sum(best_, int64_t{2} * rows * shard.ranks);
}

void Sampler::draft(const DraftOp& op, const Rows& logits, const float* token_offsets, const int32_t* first_draft,
                    int rows) {
  find_best_tokens({logits, op.logits.first_token, logits.stride, shard_.rank, shard_.ranks}, 0, rows);
  choose_drafts(gpu_.launcher(),
                {best_, shard_.ranks, token_offsets, first_draft, sampled_ + max_rows_,
                 reinterpret_cast<int32_t*>(drafts_.get())},
                rows);
}

// Ranks exchange logits only for the rows that need them.
void Sampler::join_logits(SampleArgs& args, int rows, int joined_rows) {
  args.logits = {joined_, op_.vocab, true};
  spread_logits(gpu_.launcher(), shard_, args.tasks, args.logits, rows);
  all_reduce_->sum(joined_, int64_t{joined_rows} * op_.vocab);
}

void Sampler::fetch_logits(const Rows& logits) {
  auto* const first = reinterpret_cast<float*>(logits_.get());
  float* to = first;
  for (const RowTask& task : tasks_) {
    if (!task.row.wants_logits) continue;
    check(cudaMemcpyAsync(to, logits.at(task.logits_row, 0), logits.stride * sizeof(float), cudaMemcpyDeviceToHost,
                          gpu_.stream()),
          kSampling);
    to += logits.stride;
  }
  output_.logits = {first, to};
}

StepOutput Sampler::output() {
  await(done_, all_reduce_);
  return output_;
}

}  // namespace nibble::cuda
