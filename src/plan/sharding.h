#pragma once

#include <vector>

#include "base/range.h"
#include "models/decoder_spec.h"
#include "quant/quant_matrix.h"

namespace nibble {

struct MatrixShard {
  Range rows;
  Range cols;
  Range copies;  // the experts that this rank has a part of

  // Where ranks add up their products, the one with the first columns keeps the bias.
  QuantMatrix cut(const QuantMatrix& whole) const;
};

struct AttentionShard {
  AttentionMath math;  // with this rank's head counts
  Range q_heads;
};

// One rank's part of a model.
struct RankShard {
  std::vector<MatrixShard> matrices;      // by MatrixId
  std::vector<AttentionShard> attention;  // by layer
};

// Cuts fall on the borders of heads, and of scale groups where that leaves the parts nearly even. Throws an Error
// if there are more ranks than query heads.
std::vector<RankShard> split_model(const DecoderSpec& spec, int ranks, bool expert_parallel);

}  // namespace nibble
