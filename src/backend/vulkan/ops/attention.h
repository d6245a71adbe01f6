#pragma once

#include <map>

#include "backend/vulkan/executable.h"
#include "backend/vulkan/ops/matmul.h"
#include "backend/vulkan/step_upload.h"

namespace nibble::vulkan {

// Paged attention. Latent attention is the same between two products, with one KV head whose key begins with its value.
class Attention {
 public:
  Attention(const Device& device, const Program& program, const Storage& storage, const Matmul& matmul,
            const ScratchSizes& sizes, const Place& mixer);

  void run(Commands& commands, const AttentionOp& op, const UploadedStep& step) const;
  void run(Commands& commands, const LatentAttentionOp& op, const UploadedStep& step) const;

 private:
  struct Layer {
    AttentionLayer view{};
    Address address = 0;
    int cache = 0;
    MatrixSet key_ups;
    MatrixSet value_ups;
  };

  Layer describe_cache(CacheRef ref, const Rotary& rotary, VectorRef frequencies) const;
  Layer prepare(const AttentionOp& op) const;
  Layer prepare(const LatentAttentionOp& op) const;
  void attend(Commands& commands, const Layer& layer, const UploadedStep& step, AttentionArgs args) const;
  void attend_rows(Commands& commands, const Layer& layer, const UploadedStep& step, AttentionArgs args,
                   bool prepares) const;
  void attend_prompts(Commands& commands, const Layer& layer, const UploadedStep& step, AttentionArgs args) const;

  Device device_;
  Gpu& gpu_ = device_.gpu;
  const Program& program_;
  const Storage& storage_;
  const Matmul& matmul_;
  int64_t partial_bytes_;
  Place queries_;
  Place query_scales_;
  Place latents_;
  Address arrivals_;
  Address peaks_;
  std::map<const void*, Layer> layers_;  // by op
};

}  // namespace nibble::vulkan
