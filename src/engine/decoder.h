#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "engine/ranks/weights.h"
#include "plan/memory_plan.h"

namespace nibble {

// Runs any spec on any device. The spec is turned into a list of ops once, and every step issues that list.
class Decoder {
 public:
  Decoder(const LoadPlan& plan, const MemoryPlan& memory, int rank, Precision precision, Backend& backend,
          ThreadPool& pool);

  void run(const Step& step);

 private:
  Buffer* buffer(BufferRole role) const { return buffers_[static_cast<size_t>(role)]; }
  const Vector* load_vector(VectorId id);
  Norm load_norm(const NormSpec& norm);
  std::optional<Norm> load_norm(const std::optional<NormSpec>& norm);

  void add_embedding(MatrixId table, float scale, BufferRole output);
  void add_layer_inputs(const LayerInputsSpec& inputs);
  void add_attention(int layer, KvCache* cache);
  void add_feed_forward(const LayerSpec& layer, float scale);
  void add_experts(const LayerSpec& layer, const Norm& norm, BufferRole output);
  void add_layer_input(int layer, float scale);
  void add_logits();

  void add_product(BufferRole input, const std::optional<Norm>& norm, std::initializer_list<MatrixId> ids,
                   BufferRole output, bool accumulate = false);
  // The stream becomes (stream + norm(the product)) * scale.
  void add_closing_product(BufferRole input, MatrixId id, const std::optional<NormSpec>& norm, float scale);
  void add_rank_sum(BufferRole values, int width);
  void add_sum(BufferRole input, const std::optional<NormSpec>& norm, BufferRole output, float scale = 1,
               bool accumulate = true);

  const DecoderSpec& spec_;
  const RankShard& shard_;
  bool split_;
  int context_;
  Backend& backend_;
  Weights weights_;
  std::array<Buffer*, kBufferRoles> buffers_{};
  std::vector<std::function<void()>> ops_;
};

}  // namespace nibble
