#include "backend/cpu/ops/latent_attention.h"

#include "backend/cpu/ops/rope.h"

namespace nibble::cpu {

int64_t LatentAttention::scratch_bytes(const WorkShape& work, const StepLimits& limits) {
  const int64_t rows = limits.tokens + std::min(limits.tokens, kMaxRows);
  return rows * work.latent.heads * work.latent.cached_dim() * int64_t{sizeof(float)};
}

void LatentAttention::run(const LatentAttentionOp& op, const Step& step) {
  const LatentMath& math = op.math;
  const auto rows = static_cast<int>(step.tokens.size());
  const int64_t stride = int64_t{math.heads} * math.cached_dim();
  const HeadRows queries{context_.row(op.queries, 0), context_.stride(op.queries), math.query_dim()};
  const HeadRows absorbed{absorbed_.fit<float>(rows * stride), stride, math.cached_dim()};
  multiply_heads(op.key_ups, queries, absorbed, rows);

  const CpuCache cache(context_, op.cache);
  context_.for_each_row(step, stride, [&](const StepSequence& sequence, int token) {
    const int row = sequence.first_row + token;
    const int position = sequence.first_position + token;
    const RopeAngles angles(math.rotary, context_.values(op.frequencies), position);
    for (int64_t head = 0; head < math.heads; ++head) {
      float* query = absorbed.data + row * stride + head * math.cached_dim();
      std::copy_n(context_.row(op.queries, row) + head * math.query_dim() + math.free_dim, math.rope_dim,
                  query + math.rank);
      angles.apply(query + math.rank);
      context_.normalize(std::nullopt, query, math.cached_dim(), math.score_scale * cache.spec.key_scale, query);
    }
    const float* latent = context_.row(op.latents, row) + op.first_latent;
    HeadValues key{};
    context_.normalize(op.norm, latent, math.rank, 1, key.data());
    std::copy_n(latent + math.rank, math.rope_dim, &key[math.rank]);
    angles.apply(&key[math.rank]);
    cache.write(cache.head(step, sequence, 0), position, key.data(), nullptr);
  });

  attention_.attend_in_place({.math = {math.heads, 1, math.cached_dim()}, .cache = op.cache}, step, absorbed.data,
                             stride);
  multiply_heads(op.value_ups, absorbed, {context_.row(op.output, 0), context_.stride(op.output), math.value_dim},
                 rows);
}

void LatentAttention::multiply_heads(std::span<const MatrixRef> matrices, const HeadRows& from, const HeadRows& to,
                                     int rows) {
  for (int first = 0; first < rows; first += kMaxRows) {
    products_.clear();
    for (int64_t head = 0; head < std::ssize(matrices); ++head) {
      products_.push_back({.input = {from.data + first * from.stride + head * from.head_stride, from.stride,
                                     std::min(kMaxRows, rows - first)},
                           .matrix = context_.matrix(matrices[head]),
                           .output = to.data + first * to.stride + head * to.head_stride,
                           .stride = to.stride});
    }
    matmul_.run(products_);
  }
}

}  // namespace nibble::cpu
