#pragma once

#include <vector>

#include "base/range.h"
#include "models/model_spec.h"
#include "quant/quant_matrix.h"

// Tensor and expert parallelism.
namespace nibble {

struct MatrixShard {
  Range rows;
  Range cols;
  Range copies;  // the experts that this rank has a part of
};

// Where ranks add up their products, the one with the first columns keeps the bias.
QuantMatrix cut_matrix(const QuantMatrix& whole, Range rows, Range cols);

// One rank's part of a model, by MatrixId.
using RankShard = std::vector<MatrixShard>;

struct HeadShard {
  Range q;
  Range kv;
  int kv_holders = 1;  // the ranks that have the same KV heads
};

// A rank takes whole KV heads with all their query heads, or else some query heads of one KV head.
HeadShard split_heads(int q_heads, int kv_heads, int ranks, int rank);

struct RowsShard {
  MatrixId matrix = kAbsent;
  Range rows;
};

// Value heads and key heads are split as query heads and KV heads are. A rank then has several runs of a fused matrix.
struct RecurrentShard {
  HeadShard heads;
  RecurrentMath math;
  std::vector<RowsShard> projected;  // side by side
  std::vector<RowsShard> gates;
  std::vector<Range> channels;  // of the stored convolution, for q, k and v
};

RecurrentShard split_recurrent(const RecurrentSpec& spec, int ranks, int rank);

// Cuts fall on the borders of heads, and of scale groups where that leaves the parts nearly even. Throws an Error
// if there are more ranks than query heads.
std::vector<RankShard> split_model(const ModelSpec& spec, int ranks, bool expert_parallel);

}  // namespace nibble
