#include "backend/vulkan/ops/sampler.h"

#include <algorithm>

namespace nibble::vulkan {

Sampler::Sampler(Gpu& gpu, const AllReduce& all_reduce, const Program& program, const Storage& storage, int max_rows,
                 const ScratchSizes& sizes)
    : gpu_(gpu),
      all_reduce_(all_reduce),
      storage_(storage),
      max_rows_(max_rows),
      logits_(gpu.allocate(sizes.logits, "logits")),
      joined_(gpu.allocate(sizes.joined_logits, "logits")),
      best_(gpu.allocate(int64_t{sizeof(BestToken)} * max_rows * all_reduce.ranks() * kLogitParts, "tokens")),
      sampled_(gpu.allocate(2 * kWordBytes * max_rows, "tokens")),
      tokens_(gpu.allocate(int64_t{sizeof(SampledToken)} * max_rows, "tokens", Memory::host)),
      drafts_(gpu.allocate(kWordBytes * max_rows, "tokens", Memory::host)) {
  for (const LogitsOp* op : program.all<LogitsOp>()) head_ = *op;
  for (const PoolOp* op : program.all<PoolOp>()) pooled_width_ = op->width;
  reserve(received_, sizes.sampling);
}

const Place& Sampler::reserve(Area& area, int64_t bytes) {
  if (!area.allocation || bytes > area.bytes) {
    area.bytes = std::max(bytes, std::min(2 * area.bytes, gpu_.traits().max_allocation));
    area.allocation = gpu_.heaps().allocate(area.bytes, area.memory, "sampling");
  }
  return *area.allocation;
}

void Sampler::find_best(Commands& commands, const LogitsOp& op, int rows) const {
  commands.dispatch({&shaders::best, gpu_.threads(gpu_.traits().software() ? 32 : 512)}, {kLogitParts, rows},
                    BestArgs{logits_.address, best_.address, storage_.matrix(op.head)->output_width(), op.first_token,
                             all_reduce_.rank(), all_reduce_.ranks(), op.cap});
  all_reduce_.sum(commands, best_, int64_t{2} * rows * all_reduce_.ranks() * kLogitParts);
}

// Every rank comes to the same, as they only compare numbers.
void Sampler::draft(Commands& commands, const DraftOp& op, Address first_draft, int rows) const {
  find_best(commands, op.logits, rows);
  commands.dispatch({&shaders::sample, gpu_.threads(1024)}, {rows},
                    SampleArgs{.best = best_.address,
                               .sampled = sampled_.address + max_rows_ * kWordBytes,
                               .results = drafts_.address,
                               .first_draft = first_draft,
                               .token_offsets = storage_.values(op.token_offsets),
                               .ranks = all_reduce_.ranks()});
}

void Sampler::sample(const Sampling& sampling) {
  gpu_.wait(done_);  // the last call's memory is about to be used again
  output_ = {};
  const auto rows = static_cast<int>(sampling.rows.size());
  Commands commands(gpu_);
  if (pooled_width_ != 0) {
    output_.pooled = fetch(commands, logits_, rows * pooled_width_, std::array{0});
  } else if (rows != 0) {
    list_tasks(sampling);
    const bool joins = all_reduce_.ranks() > 1;
    if (joins) join_logits(commands);
    // One rank decides for all, since unlike GPUs might round their way to different tokens.
    if (all_reduce_.rank() == 0) {
      choose_tokens(commands, sampling, joins ? joined_ : logits_);
    } else {
      commands.clear(sampled_, rows * kWordBytes);
    }
    all_reduce_.sum(commands, sampled_, rows);
  }
  done_ = commands.submit();
}

void Sampler::list_tasks(const Sampling& sampling) {
  tasks_.clear();
  whole_rows_ = 0;
  for (const SamplingRow& row : sampling.rows) {
    const int place = all_reduce_.ranks() > 1 ? whole_rows_ : static_cast<int>(tasks_.size());
    tasks_.push_back({row.needs_all_logits() ? place : kAbsent, static_cast<int>(row.random),
                      static_cast<int>(row.random >> 32), row.top_k, row.first_edit, row.edits, row.first_mask_word,
                      row.given_token, row.logprobs, row.first_logprob, row.temperature, row.top_p, row.min_p});
    whole_rows_ += row.needs_all_logits() ? 1 : 0;
  }
}

// Ranks exchange logits only for the rows that need them, each giving zeros in the others' columns.
void Sampler::join_logits(Commands& commands) const {
  const Rows own = results(storage_.matrix(head_.head)->output_width());
  const Rows whole{joined_, head_.vocab};
  commands.clear(joined_, kWordBytes * whole_rows_ * whole.stride);
  for (int row = 0; row < std::ssize(tasks_); ++row) {
    const int place = tasks_[row].logits_row;
    if (place == kAbsent) continue;
    commands.copy(whole.from(place, head_.first_token).place, own.from(row).place, own.stride * kWordBytes,
                  place == 0 ? Order::after : Order::beside);
  }
  all_reduce_.sum(commands, joined_, int64_t{whole_rows_} * whole.stride);
}

void Sampler::upload(Commands& commands, const Sampling& sampling, SampleArgs& args) {
  const auto tasks = std::as_bytes(std::span(tasks_));
  const auto edits = std::as_bytes(std::span(sampling.edits));
  const auto masks = std::as_bytes(std::span(sampling.masks));
  const auto bytes = static_cast<int64_t>(tasks.size() + edits.size() + masks.size());
  const Place& staged = reserve(staged_, bytes);
  const Place& received = reserve(received_, bytes);
  std::byte* end = staged.host;
  for (const std::span<const std::byte> part : {tasks, edits, masks}) end = std::copy(part.begin(), part.end(), end);
  commands.copy(received, staged, bytes);
  args.tasks = received.address;
  args.edits = args.tasks + tasks.size();
  args.masks = args.edits + edits.size();
}

void Sampler::choose_tokens(Commands& commands, const Sampling& sampling, const Place& logits) {
  const Place& top = reserve(top_logprobs_, sampling.top_logprobs() * int64_t{sizeof(TopLogprob)});
  SampleArgs args{.logits = logits.address,
                  .best = best_.address,
                  .sampled = sampled_.address,
                  .results = tokens_.address,
                  .top_logprobs = top.address,
                  .vocab = head_.vocab,
                  .ranks = all_reduce_.ranks()};
  if (whole_rows_ != 0) upload(commands, sampling, args);
  commands.dispatch({&shaders::sample, gpu_.threads(gpu_.traits().software() ? 32 : 1024)}, {std::ssize(tasks_)}, args);
  std::vector<int> wanted;
  for (size_t row = 0; row < tasks_.size(); ++row) {
    if (sampling.rows[row].wants_logits) wanted.push_back(tasks_[row].logits_row);
  }
  output_ = {std::span(reinterpret_cast<const SampledToken*>(tokens_.host), tasks_.size()),
             std::span(reinterpret_cast<const TopLogprob*>(top.host), sampling.top_logprobs()),
             fetch(commands, logits, head_.vocab, wanted)};
}

std::span<const float> Sampler::fetch(Commands& commands, const Place& from, int width, std::span<const int> rows) {
  const Rows to{reserve(fetched_, std::ssize(rows) * width * kWordBytes), width};
  for (int index = 0; index < std::ssize(rows); ++index) {
    commands.copy(to.from(index).place, Rows{from, width}.from(rows[index]).place, width * kWordBytes,
                  index == 0 ? Order::after : Order::beside);
  }
  return {reinterpret_cast<const float*>(to.place.host), rows.size() * width};
}

StepOutput Sampler::output() const {
  gpu_.wait(done_);
  return output_;
}

}  // namespace nibble::vulkan
