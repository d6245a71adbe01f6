#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "plan/device_costs.h"
#include "plan/load_plan.h"

// How much room one rank's steps need. The memory plan and the decoder both take their sizes from here.
namespace nibble {

enum class BufferRole : uint8_t {
  stream,     // the residual stream
  branch,     // a block's output, before it joins the stream
  merged,     // the sum of two branches that have norms of their own
  projected,  // q, k, v and gate
  attended,
  hidden,  // inside an MLP
  router,
  layer_inputs,  // for all layers, side by side
  layer_work,
};
inline constexpr size_t kBufferRoles = 9;

// By BufferRole. A buffer that the model does not need has no width.
std::array<BufferShape, kBufferRoles> buffer_shapes(const DecoderSpec& spec, const RankShard& shard);

// By MatrixId, then by the rank's own experts.
using Encodings = std::vector<std::vector<Encoding>>;

Encodings planned_encodings(const LoadPlan& plan, int rank, int column_multiple);

// Its limits are left for the caller to set.
WorkShape model_work(const LoadPlan& plan, int rank, const Encodings& encodings);

}  // namespace nibble
