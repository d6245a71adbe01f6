#pragma once

#include <optional>
#include <vector>

#include "backend/cuda/offload/expert_server.h"

// Experts in host memory, behind a cache on the GPU.
//
// In a step of few rows the GPU tells the host each layer's choices. It uploads some of the missing experts, while the
// CPU computes the others. A step of many rows needs nearly all of them, so the copy engine streams each layer's to the
// GPU while the layer before runs. Those go where the first layers' caches were.
namespace nibble::cuda {

class HostExperts {
 public:
  // There is at least one layer. They are in the order in which a step runs them.
  HostExperts(Gpu& gpu, std::vector<ExpertLayer> layers, const ExpertCacheOptions& options, int max_tokens, int threads,
              Precision precision);
  ~HostExperts();
  HostExperts(const HostExperts&) = delete;
  HostExperts& operator=(const HostExperts&) = delete;

  // For a step that runs those layers. True if it streams them, which no graph can record.
  bool begin_step(int tokens);

  // These go around the GPU's products for the rows that are left to it. The first stands for choose_experts().
  void choose(const MoeOp& op, const ExpertChoice& choice, const ProductInput& input, const ProductOutput& output);
  void finish();

 private:
  struct StreamBuffer {
    std::byte* data = nullptr;
    Event filled = make_event();
    Event used = make_event();
  };

  double fill_cache(int64_t bytes);
  void stream_layer(size_t index);

  Gpu& gpu_;
  std::vector<ExpertLayer> layers_;
  PinnedBytes mail_;
  Question question_;  // about the layer that is being launched
  Stream copy_stream_ = make_stream();
  std::vector<StreamBuffer> buffers_;
  const std::byte* buffers_end_ = nullptr;
  bool streams_ = false;
  std::optional<ExpertServer> server_;
};

}  // namespace nibble::cuda
