#include "plan/expert_offload.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"

namespace nibble {

HostExpertSizes move_experts_to_host(Program& program, const DeviceCosts& costs, int64_t bytes) {
  HostExpertSizes moved;
  for (const Op& op : program.ops) {
    const auto* moe = std::get_if<MoeOp>(&op);
    if (moe == nullptr || moved.bytes >= bytes) continue;
    std::vector<ProgramMatrix*> matrices;
    for (const std::optional<Expert>& expert : moe->experts) {
      if (!expert) continue;
      for (const MatrixRef ref : {expert->gate, expert->up, expert->down}) {
        if (ref != kAbsent) matrices.push_back(&program.matrices[ref]);
      }
    }
    if (matrices.empty() || std::ranges::any_of(matrices, &ProgramMatrix::has_transforms)) continue;
    int64_t layer_bytes = 0;
    for (ProgramMatrix* matrix : matrices) {
      matrix->in_host = true;
      layer_bytes += costs.matrix_bytes(matrix->encoding);
    }
    ++moved.layers;
    moved.bytes += layer_bytes;
    moved.token_bytes += static_cast<double>(layer_bytes) * moe->router.top_k / moe->router.experts;
  }
  return moved;
}

std::string describe_host_experts(const HostExpertSizes& experts, int64_t cache_bytes) {
  const double missed = 1 - static_cast<double>(cache_bytes) / static_cast<double>(experts.bytes);
  const std::string speed =
      missed <= 0
          ? ""
          : fmt::format(
                " If the host reads {:.0f} GB/s, a stream that misses the cache {:.0f}% of the time gets at most "
                "{:.0f} tokens/s; real text misses less.",
                kUsualHostBandwidth / 1e9, 100 * missed,
                std::max(kUsualHostBandwidth / (missed * experts.token_bytes), 1.0));
  return fmt::format(
      "the experts of {} of the layers are in host memory, where they take {}, and the GPU caches {} of them. The CPU "
      "computes or sends those that are missing.{} --cpu-offload-gb 0 forbids this",
      experts.layers, format_bytes(experts.bytes), format_bytes(cache_bytes), speed);
}

}  // namespace nibble
