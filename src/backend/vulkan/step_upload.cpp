#include "backend/vulkan/step_upload.h"

#include <algorithm>
#include <bit>

#include "backend/formulas.h"
#include "backend/vulkan/device/commands.h"
#include "base/error.h"

namespace nibble::vulkan {
namespace {

// A sequence with more is a prompt.
constexpr int kMaxLoneRows = 16;

// Hands out arrays at the same offsets in a staging buffer and on the device.
class Arrays {
 public:
  Arrays(const Place& staging, const Place& device) : staging_(staging), device_(device) {}

  template <class T>
  T* add(int64_t count, Address& address) {
    const int64_t at = round_up(bytes_, alignof(T));
    bytes_ = at + count * int64_t{sizeof(T)};
    address = device_.address + at;
    return reinterpret_cast<T*>(staging_.host + at);
  }

  int64_t bytes() const { return bytes_; }

 private:
  Place staging_;
  Place device_;
  int64_t bytes_ = 0;
};

void move_pages(Commands& commands, const Pool& pool, std::span<const PageMove> moves, bool saves) {
  Order order = Order::after;
  for (const PageMove& move : moves) {
    for (int plane = 0; plane < pool.shape.planes; ++plane) {
      const Place slot = pool.page(move.page) + plane * pool.shape.plane_bytes();
      const Place host = pool.host_pages[move.host_page] + plane * pool.shape.slot_bytes;
      commands.copy(saves ? host : slot, saves ? slot : host, pool.shape.slot_bytes,
                    std::exchange(order, Order::beside));
    }
  }
}

}  // namespace

StepUploader::StepUploader(Gpu& gpu, const Pool& pool, const StepLimits& limits, int64_t bytes, bool tiles_prompts)
    : gpu_(gpu),
      pool_(pool),
      limits_(limits),
      capacity_(bytes),
      tiles_prompts_(tiles_prompts),
      device_(gpu.allocate(bytes, "page tables")) {
  for (Staging& staging : stagings_) staging.place = gpu.allocate(bytes, "page tables", Memory::host);
}

UploadedStep StepUploader::upload(const Step& step) {
  UploadedStep sent{{step.pass, static_cast<int>(step.tokens.size()), static_cast<int>(step.sequences.size()),
                     static_cast<int>(step.output_rows.size())}};
  const int tables = limits_.cache_groups;
  sent.view.tables = tables;
  sent.view.row_count = sent.rows;
  const Staging& staging = stagings_[turn_ = (turn_ + 1) % stagings_.size()];
  Arrays arrays(staging.place, device_);
  auto* first_draft = arrays.add<int>(1, sent.first_draft);
  auto* rows = arrays.add<RowView>(sent.rows, sent.view.rows);
  auto* sequences = arrays.add<SequenceView>(sent.sequences, sent.sequence_views);
  auto* sequence_of_row = arrays.add<int>(sent.rows, sent.sequence_of_row);
  auto* state_rows = arrays.add<int>(sent.rows, sent.state_rows);
  auto* output_rows = arrays.add<int>(sent.outputs, sent.output_rows);
  auto* lone_rows = arrays.add<int>(sent.rows, sent.lone_row_list);
  auto* tiles = arrays.add<PromptTile>(sent.rows / kMaxLoneRows, sent.tile_list);
  auto* table_starts = arrays.add<int>(int64_t{sent.rows} * tables, sent.view.table_starts);
  const std::vector<int32_t> adapters = step.adapter_of_rows();
  sent.has_adapters = !adapters.empty();
  auto* slot_of_row = arrays.add<int>(std::ssize(adapters), sent.slot_of_row);
  auto* pages = arrays.add<Address>(std::ssize(step.pages), sent.view.pages);
  if (arrays.bytes() > capacity_ || sent.rows > limits_.tokens || sent.outputs > limits_.output_rows) {
    fail("a step of {} tokens, {} outputs and {} pages is larger than the GPU was prepared for", sent.rows,
         sent.outputs, step.pages.size());
  }

  gpu_.wait(staging.sent);
  *first_draft = step.first_draft;
  std::ranges::copy(step.state_rows, state_rows);
  std::ranges::copy(step.output_rows, output_rows);
  std::ranges::copy(adapters, slot_of_row);
  std::ranges::transform(step.pages, pages, [&](int32_t page) { return pool_.page(page).address; });
  for (int index = 0; const StepSequence& sequence : step.sequences) {
    const int end = sequence.first_position + sequence.rows;
    const bool tiled = tiles_prompts_ && sequence.rows > kMaxLoneRows;
    sent.has_prompts = sent.has_prompts || sequence.rows > kMaxLoneRows;
    sent.context = std::max(sent.context, static_cast<int>(std::bit_ceil(static_cast<unsigned>(end))));
    // The last rows see the most, so they start first.
    for (int token = sequence.rows - 1; token >= 0; --token) {
      const int row = sequence.first_row + token;
      const int position = sequence.first_position + token;
      const auto [shifts, ahead] = step.place_of(row);
      rows[row] = {step.tokens[row],
                   kAbsent,
                   position,
                   sequence.first_row,
                   end,
                   embed_key(EmbedKey::segment, position, sequence.second_segment),
                   ahead,
                   shifts[0],
                   shifts[1],
                   shifts[2]};
      sequence_of_row[row] = index;
      for (int table = 0; table < tables; ++table) {
        const PageTable& own = step.tables[sequence.first_table + table];
        table_starts[int64_t{row} * tables + table] = own.start - own.first_page;
      }
      if (!tiled) lone_rows[sent.lone_rows++] = row;
      if (tiled && token % kPromptTile == 0) tiles[sent.tiles++] = {row, std::min(kPromptTile, sequence.rows - token)};
    }
    sequences[index++] = {sequence.first_row, sequence.rows,         sequence.first_position,
                          sequence.absorbed,  sequence.snapshot_end, sequence.kept_end()};
  }
  for (const TokenFeed& feed : step.feeds) rows[feed.row].feed = feed.output + feed.drafted * limits_.output_rows;

  Commands commands(gpu_);
  commands.copy(device_, staging.place, arrays.bytes());
  move_pages(commands, pool_, step.saves, true);
  for (const PageCopy& copy : step.copies) {
    for (int plane = 0; plane < pool_.shape.planes && copy.from != copy.to; ++plane) {
      const int64_t at = plane * pool_.shape.plane_bytes();
      commands.copy(pool_.page(copy.to) + at, pool_.page(copy.from) + at, pool_.shape.slot_bytes,
                    plane == 0 ? Order::after : Order::beside);
    }
  }
  move_pages(commands, pool_, step.loads, false);
  commands.enqueue();
  return sent;
}

}  // namespace nibble::vulkan
