#include "backend/cuda/step_upload.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "backend/cuda/layout.h"
#include "base/error.h"

namespace nibble::cuda {
namespace {

// With any padding.
struct Counts {
  int rows = 0;
  int sequences = 0;
  int outputs = 0;
};

int padded(int count, int most) {
  const int multiple = count <= 8 ? 1 : count <= 16 ? 4 : count <= 64 ? 8 : count <= 128 ? 16 : 32;
  return std::max(count, std::min(align_up(count, multiple), most));
}

Counts padded(const Counts& own, const StepLimits& limits) {
  const bool all_outputs = own.outputs == own.rows;
  const int most_rows = all_outputs ? std::min(limits.tokens, limits.output_rows) : limits.tokens;
  const int sequences = padded(own.sequences, std::min(limits.sequences, most_rows));
  const int rows = own.rows == own.sequences ? sequences : padded(own.rows, most_rows);
  return {rows, sequences, all_outputs ? rows : padded(own.outputs, std::min(rows, limits.output_rows))};
}

// Where each array starts, in words. The sequences come first.
struct Offsets {
  int64_t live_rows = 0;
  int64_t first_draft = 0;
  int64_t tokens = 0;
  int64_t feeds = 0;
  int64_t state_rows = 0;
  int64_t sequence_of_row = 0;
  int64_t output_rows = 0;
  int64_t places = 0;
  int64_t table_starts = 0;
  int64_t slot_of_row = 0;
  int64_t lora_tiles = 0;
  int64_t pages = 0;

  Offsets(int64_t rows, int64_t sequences, int64_t groups, int64_t tiles)
      : live_rows((sequences + 1) * int64_t{sizeof(SequenceView) / 4}),
        first_draft(live_rows + 1),
        tokens(first_draft + 1),
        feeds(tokens + rows),
        state_rows(feeds + rows),
        sequence_of_row(state_rows + rows),
        output_rows(sequence_of_row + rows),
        places(output_rows + rows),
        table_starts(places + kPlaceWords * rows),
        slot_of_row(table_starts + groups * sequences),
        lora_tiles(slot_of_row + (tiles == 0 ? 0 : rows)),
        pages(lora_tiles + tiles * int64_t{sizeof(LoraTile) / 4}) {}
};

// Empty ones follow, up to a count that depends little on which rows have which adapter.
std::vector<LoraTile> tile_by_adapter(std::span<const int32_t> slot_of_row, int padded_rows, int sequences) {
  std::vector<LoraTile> tiles;
  std::map<int32_t, size_t> last_tile;  // of each slot
  for (int32_t row = 0; const int32_t slot : slot_of_row) {
    const auto [last, fresh] = last_tile.try_emplace(slot);
    if (fresh || tiles[last->second].count == kLoraTileRows) {
      last->second = tiles.size();
      tiles.push_back({slot});
    }
    LoraTile& tile = tiles[last->second];
    std::ranges::fill(std::span(tile.rows).subspan(tile.count++), row++);
  }
  const int groups = std::min(static_cast<int>(std::bit_ceil(last_tile.size())), sequences);
  if (!tiles.empty()) tiles.resize(most_lora_tiles(padded_rows, groups));
  return tiles;
}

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

StepUploader::StepUploader(Gpu& gpu, const StepLimits& limits, int64_t bytes)
    : gpu_(gpu), limits_(limits), capacity_(bytes / 4), device_(gpu.allocate(bytes)) {
  for (Staging& staging : stagings_) staging.bytes = allocate_pinned(bytes);
}

UploadedStep StepUploader::upload(const Step& step, bool for_graphs) {
  constexpr const char* kDoing = "sending a step";
  order_.clear();
  for (const StepSequence& sequence : step.sequences) order_.push_back(&sequence);
  const auto prompts =
      std::ranges::stable_partition(order_, [](const StepSequence* one) { return one->rows == 1 || one->drafts != 0; });
  const Counts own{static_cast<int>(step.tokens.size()), static_cast<int>(order_.size()),
                   static_cast<int>(step.output_rows.size())};
  const auto [rows, sequences, outputs] = for_graphs && prompts.empty() ? padded(own, limits_) : own;
  const std::vector<int32_t> slots = step.adapter_of_rows();
  const std::vector<LoraTile> tiles = tile_by_adapter(slots, rows, std::min(sequences, rows));
  const Offsets at(rows, sequences, limits_.cache_groups, std::ssize(tiles));
  const int64_t end = at.pages + std::ssize(step.pages);
  if (end > capacity_) {
    fail("a step of {} tokens, {} sequences and {} pages is larger than the GPU was prepared for", rows, sequences,
         step.pages.size());
  }

  Staging& staging = stagings_[turn_++ % stagings_.size()];
  check(cudaEventSynchronize(staging.sent.get()), kDoing);
  auto* words = reinterpret_cast<int32_t*>(staging.bytes.get());
  std::fill_n(words, at.pages, 0);
  words[at.live_rows] = own.rows;
  words[at.first_draft] = step.first_draft;
  std::ranges::copy(step.tokens, words + at.tokens);
  std::fill_n(words + at.feeds, rows, kAbsent);
  for (const TokenFeed& feed : step.feeds) {
    words[at.feeds + feed.row] = feed.output + feed.drafted * limits_.output_rows;
  }
  std::ranges::copy(step.state_rows, words + at.state_rows);
  std::fill_n(words + at.sequence_of_row, rows, sequences);
  std::ranges::copy(step.output_rows, words + at.output_rows);
  static_assert(sizeof(RowPlace) == kPlaceWords * sizeof(int32_t));
  std::ranges::copy(std::as_bytes(std::span(step.places)), reinterpret_cast<std::byte*>(words + at.places));
  std::fill(std::ranges::copy(slots, words + at.slot_of_row).out, words + at.lora_tiles, kAbsent);
  std::ranges::copy(std::as_bytes(std::span(tiles)), reinterpret_cast<std::byte*>(words + at.lora_tiles));
  std::ranges::copy(step.pages, words + at.pages);

  const auto* sent = reinterpret_cast<const int32_t*>(device_);
  StepView view{.sequences = reinterpret_cast<const SequenceView*>(device_),
                .sequence_of_row = sent + at.sequence_of_row,
                .table_starts = sent + at.table_starts,
                .pages = sent + at.pages,
                .places = sent + at.places,
                .rows = rows,
                .decoding = sequences - static_cast<int>(prompts.size()),
                .prompts = static_cast<int>(prompts.size()),
                .least_splits = least_splits({order_.begin(), prompts.begin()})};
  for (int index = 0; index < sequences; ++index) {
    const StepSequence padding{.first_row = own.rows + index - own.sequences};
    const StepSequence& sequence = index < own.sequences ? *order_[index] : padding;
    const SequenceView seen{sequence.first_row, sequence.rows,         sequence.first_position, view.prompt_rows,
                            sequence.absorbed,  sequence.snapshot_end, sequence.second_segment, sequence.drafts};
    std::memcpy(staging.bytes.get() + index * sizeof(seen), &seen, sizeof(seen));
    if (index >= own.sequences) continue;
    std::fill_n(words + at.sequence_of_row + sequence.first_row, sequence.rows, index);
    if (index < view.decoding) {
      view.width = std::max(view.width, sequence.rows);
    } else {
      view.prompt_rows += sequence.rows;
      view.longest_prompt = std::max(view.longest_prompt, seen.end());
    }
    for (int64_t group = 0; group < limits_.cache_groups; ++group) {
      const PageTable& table = step.tables[sequence.first_table + group];
      words[at.table_starts + group * sequences + index] = table.start - table.first_page;
    }
  }
  if (for_graphs) view.width = static_cast<int>(std::bit_ceil(static_cast<unsigned>(view.width)));
  check(cudaMemcpyAsync(device_, words, end * 4, cudaMemcpyHostToDevice, gpu_.stream()), kDoing);
  check(cudaEventRecord(staging.sent.get(), gpu_.stream()), kDoing);
  return {.view = view,
          .live_rows = sent + at.live_rows,
          .first_draft = sent + at.first_draft,
          .tokens = sent + at.tokens,
          .feeds = sent + at.feeds,
          .state_rows = sent + at.state_rows,
          .output_rows = own.outputs == own.rows ? nullptr : sent + at.output_rows,
          .outputs = outputs,
          .lora = {sent + at.slot_of_row, reinterpret_cast<const LoraTile*>(sent + at.lora_tiles),
                   static_cast<int>(tiles.size())}};
}

}  // namespace nibble::cuda
