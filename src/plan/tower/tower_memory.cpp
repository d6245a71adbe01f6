#include "plan/tower/tower_memory.h"

#include <algorithm>
#include <bit>

#include "plan/tower/tower_lowering.h"

namespace nibble {
namespace {

constexpr int kMaxPatches = 65535;  // in a step on Vulkan
// Unless the user chooses. Attention takes the square of an image's size, which on a CPU is soon minutes.
constexpr int kMaxCpuTokens = 1024;
constexpr int kBudgetParts = 16;

}  // namespace

TowerMemory plan_tower_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                              const MemoryOptions& options) {
  const TowerSpec& spec = *plan.tower->spec->tower;
  const ImageRules& rules = spec.images;
  const int patches = rules.merge * rules.merge;
  Program program = lower_tower(*plan.tower, costs).program;
  const CacheLayout layout = lay_out_caches(program.caches, costs);
  const auto sized_for = [&](int tokens) {
    const int rows = tokens * patches + (spec.class_embedding == kAbsent ? 0 : 1);
    const int64_t pages = ceil_div(rows, kPageTokens);
    TowerMemory memory{.max_tokens = tokens,
                       .limits = {.tokens = rows,
                                  .sequences = 1,
                                  .output_rows = 1,
                                  .context = rows,
                                  .cache_groups = 1,
                                  .table_entries = pages},
                       .sees_whole_images = spec.whole_in_sliding_layers || spec.whole_in_full_layers,
                       .by_axis = !spec.decoder_axes.empty(),
                       .filler_token = spec.filler_token};
    memory.workspace = costs.scratch_bytes(work_shape(program), memory.limits) +
                       layout.place(program.caches, costs, static_cast<int>(pages)).bytes();
    for (const BufferShape& shape : program.buffers) memory.workspace += costs.buffer_bytes(shape, rows);
    for (const ProgramMatrix& matrix : program.matrices) memory.weights += costs.matrix_bytes(matrix.encoding);
    return memory;
  };
  if (options.image_tokens) return sized_for(*options.image_tokens);
  if (rules.has_fixed_size()) return sized_for(rules.max_tokens());
  int tokens = std::min(rules.max_tokens(), kMaxPatches / patches);
  if (rules.max_pixels_chosen) return sized_for(tokens);
  while (tokens > kMaxCpuTokens && (!budget.gpu || sized_for(tokens).workspace > budget.bytes / kBudgetParts)) {
    tokens = static_cast<int>(std::bit_floor(static_cast<unsigned>(tokens - 1)));
  }
  return sized_for(tokens);
}

}  // namespace nibble
