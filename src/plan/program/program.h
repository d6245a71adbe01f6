#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/numbers.h"
#include "base/range.h"
#include "plan/program/ops.h"
#include "plan/program/state_layout.h"
#include "quant/encoding.h"

// What one rank computes in a step, as plain data. It comes from headers alone; loading fills in the values that are
// marked so.
namespace nibble {

inline constexpr int kPageTokens = 16;

// A buffer holds a row for each token of a step.
struct BufferShape {
  int width = 0;
  // Sums that many ops add to, and router logits, stay float32. The rest may be narrower on the fast path.
  bool float32 = false;
  int merged_rows = 1;  // or only one row for so many, if it follows a MergeOp

  int64_t rows(int tokens) const { return ceil_div(tokens, merged_rows); }
};

enum class MatrixForm : uint8_t {
  packed,
  rounded,     // dense, and quantized at load
  decoded,     // dense, with its transforms folded in
  transposed,  // likewise
};

// A part of one of a spec's matrices.
struct ProgramMatrix {
  Encoding encoding;  // as planned, and once loaded, as it turned out
  bool has_transforms = false;
  int source = kAbsent;
  int expert = 0;
  Range rows;
  Range cols;
  MatrixForm form = MatrixForm::packed;
  bool of_drafter = false;  // whose spec the source is in
  bool in_host = false;     // an expert that a GPU leaves in host memory
};

struct ProgramVector {
  std::vector<float> values;  // loaded, if it has a source
  int source = kAbsent;       // one of a spec's vectors
  std::vector<Range> parts;   // of it, joined
  int taps = 1;               // stored [channels, taps], it is loaded as [taps, channels]
  bool of_drafter = false;
};

// One layer's keys and values.
struct KvCache {
  int kv_heads = 0;
  int head_dim = 0;
  Mask mask;
  bool fp8 = false;  // E4M3, at either precision
  int layer = 0;     // kAbsent for a drafter's
  // Loaded. An FP8 cache holds each key and value divided by these, and saturates.
  float key_scale = 1;
  float value_scale = 1;
  // Its place in the pool, which CacheLayout gives it.
  int group = 0;  // which of a sequence's page tables it follows
  int parts = 1;  // a wide layer's heads are dealt into so many consecutive groups
  int plane = 0;
  int64_t offset = 0;   // within a slot
  int latent_rank = 0;  // if not 0, so many leading values of a key are its value, which is not stored again

  constexpr int rows_for_a_token() const { return latent_rank == 0 ? 2 * kv_heads : kv_heads; }
  constexpr int part_heads() const { return (kv_heads + parts - 1) / parts; }
};

// A drafter's ops share the model's buffers, and can use its matrices and caches.
enum class Pass : uint8_t {
  model,
  follow,  // on the same rows, once each one's next token is known: fills the cache of a drafter that reads those
  draft,
  merge,  // a tower's, after its own: a row for each token that the patches give
};

inline constexpr int kPasses = 4;

// A GPU's cache of the experts that are in host memory.
struct ExpertCacheOptions {
  int64_t bytes = 0;
  // For timing. Unless it is negative, the router is overruled: so large a share of its choices are those of the step
  // before, and the rest are random.
  float synthetic_repeats = -1;
};

struct Program {
  std::vector<BufferShape> buffers;
  std::vector<ProgramMatrix> matrices;
  std::vector<ProgramVector> vectors;
  std::vector<KvCache> caches;
  StateShape state;
  std::vector<Op> ops;
  std::vector<Op> follow_ops;
  std::vector<Op> draft_ops;
  std::vector<Op> merge_ops;
  ExpertCacheOptions expert_cache;
  BufferRef layer_outputs = kAbsent;  // side by side, if they were asked for

  std::array<const std::vector<Op>*, kPasses> passes() const { return {&ops, &follow_ops, &draft_ops, &merge_ops}; }

  // The ops of one kind, in every pass.
  template <class Kind>
  std::vector<const Kind*> all() const {
    std::vector<const Kind*> found;
    for (const std::vector<Op>* pass : passes()) {
      for (const Op& op : *pass) {
        if (const Kind* wanted = std::get_if<Kind>(&op)) found.push_back(wanted);
      }
    }
    return found;
  }
};

// The memory of all the caches. Each page has a slot in every plane, so that one layer's pages lie close together.
struct PoolShape {
  int pages = 0;
  int planes = 1;
  int64_t slot_bytes = 0;

  constexpr int64_t plane_bytes() const { return pages * slot_bytes; }
  int64_t bytes() const { return planes * plane_bytes(); }
  // Of its part of page 0. That of each further page comes slot_bytes later.
  int64_t offset_of(const KvCache& cache) const { return cache.plane * plane_bytes() + cache.offset; }

  // Of a block of the recurrent state that has these pages.
  constexpr int64_t offset_of(const int32_t* state_pages, int block, int block_bytes) const {
    const int per_slot = static_cast<int>(slot_bytes) / block_bytes;
    const int slot = block / per_slot;
    return slot % planes * plane_bytes() + state_pages[slot / planes] * slot_bytes +
           int64_t{block % per_slot} * block_bytes;
  }
  int pages_for(const StateShape& state) const {
    return state.blocks == 0 ? 0 : static_cast<int>(ceil_div(state.blocks, slot_bytes / state.block_bytes * planes));
  }
};

// The most that any step holds.
struct StepLimits {
  int tokens = 0;
  int sequences = 0;
  int output_rows = 0;
  int context = 0;
  int cache_groups = 0;       // the tables that each sequence has
  int64_t table_entries = 0;  // in all its page tables
};

}  // namespace nibble
