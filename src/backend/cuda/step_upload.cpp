#include "backend/cuda/step_upload.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"

namespace nibble::cuda {
namespace {

// Where each array starts, in words. The sequences come first.
struct Offsets {
  int64_t live_rows = 0;
  int64_t tokens = 0;
  int64_t feeds = 0;
  int64_t sequence_of_row = 0;
  int64_t output_rows = 0;
  int64_t table_starts = 0;
  int64_t pages = 0;

  Offsets(int64_t rows, int64_t sequences, int64_t groups)
      : live_rows(sequences * int64_t{sizeof(SequenceView) / 4}),
        tokens(live_rows + 1),
        feeds(tokens + rows),
        sequence_of_row(feeds + rows),
        output_rows(sequence_of_row + rows),
        table_starts(output_rows + rows),
        pages(table_starts + groups * sequences) {}
};

// Attention ends when its longest sequence does, so one far above the rest is cut to about their length.
int least_splits(std::span<const StepSequence* const> decoding) {
  constexpr int64_t kMinLength = 2048;
  constexpr uint64_t kMaxSplits = 64;
  int64_t longest = 0;
  int64_t total = 0;
  for (const StepSequence* sequence : decoding) {
    longest = std::max<int64_t>(longest, sequence->first_position);
    total += sequence->first_position;
  }
  if (decoding.empty()) return 1;
  const int64_t ratio = longest / std::max(total / std::ssize(decoding), kMinLength);
  return static_cast<int>(std::bit_floor(std::clamp<uint64_t>(ratio, 1, kMaxSplits)));
}

}  // namespace

StepUploader::StepUploader(Gpu& gpu, int cache_groups, int64_t bytes)
    : gpu_(gpu),
      cache_groups_(cache_groups),
      capacity_(bytes / 4),
      pinned_(allocate_pinned(bytes)),
      device_(gpu.allocate(bytes)),
      sent_(make_event()) {}

UploadedStep StepUploader::upload(const Step& step, int rows) {
  constexpr const char* kDoing = "sending a step";
  order_.clear();
  for (const StepSequence& sequence : step.sequences) order_.push_back(&sequence);
  const auto prompts = std::ranges::stable_partition(order_, [](const StepSequence* one) { return one->rows == 1; });
  const int own_rows = static_cast<int>(step.tokens.size());
  const int padding = rows - own_rows;
  const int sequences = static_cast<int>(order_.size()) + padding;
  const Offsets at(rows, sequences, cache_groups_);
  const int64_t end = at.pages + std::ssize(step.pages);
  if (end > capacity_) {
    fail("a step of {} tokens, {} sequences and {} pages is larger than the GPU was prepared for", rows, sequences,
         step.pages.size());
  }

  check(cudaEventSynchronize(sent_.get()), kDoing);
  auto* words = reinterpret_cast<int32_t*>(pinned_.get());
  std::ranges::copy(step.tokens, words + at.tokens);
  std::fill_n(words + at.tokens + own_rows, padding, 0);
  words[at.live_rows] = own_rows;
  std::fill_n(words + at.feeds, rows, kAbsent);
  for (const TokenFeed& feed : step.feeds) words[at.feeds + feed.row] = feed.output;
  std::ranges::copy(step.output_rows, words + at.output_rows);
  std::ranges::copy(step.pages, words + at.pages);
  int32_t prompt_rows = 0;
  for (int index = 0; index < sequences; ++index) {
    const bool pads = index >= std::ssize(order_);
    const StepSequence none{.first_row = rows - sequences + index};
    const StepSequence& sequence = pads ? none : *order_[index];
    const SequenceView view{sequence.first_row, sequence.rows,         sequence.first_position, prompt_rows,
                            sequence.absorbed,  sequence.snapshot_end, sequence.second_segment};
    std::memcpy(pinned_.get() + index * sizeof(view), &view, sizeof(view));
    std::fill_n(words + at.sequence_of_row + sequence.first_row, pads ? 1 : sequence.rows, index);
    if (sequence.rows > 1) prompt_rows += sequence.rows;
    for (int64_t group = 0; group < cache_groups_; ++group) {
      const PageTable table = pads ? PageTable{} : step.tables[sequence.first_table + group];
      words[at.table_starts + group * sequences + index] = table.start - table.first_page;
    }
  }
  check(cudaMemcpyAsync(device_, words, end * 4, cudaMemcpyHostToDevice, gpu_.stream()), kDoing);
  check(cudaEventRecord(sent_.get(), gpu_.stream()), kDoing);

  const auto* sent = reinterpret_cast<const int32_t*>(device_);
  const int outputs = static_cast<int>(step.output_rows.size()) + padding;
  return {.view = {.sequences = reinterpret_cast<const SequenceView*>(device_),
                   .sequence_of_row = sent + at.sequence_of_row,
                   .table_starts = sent + at.table_starts,
                   .pages = sent + at.pages,
                   .rows = rows,
                   .decoding = sequences - static_cast<int>(prompts.size()),
                   .prompts = static_cast<int>(prompts.size()),
                   .least_splits = least_splits({order_.begin(), prompts.begin()})},
          .live_rows = sent + at.live_rows,
          .tokens = sent + at.tokens,
          .feeds = sent + at.feeds,
          .output_rows = outputs == rows ? nullptr : sent + at.output_rows,
          .outputs = outputs};
}

}  // namespace nibble::cuda
