#pragma once

#include <cstdint>
#include <span>

namespace nibble::vulkan {

struct Shader {
  const char* name = nullptr;
  std::span<const uint32_t> spirv;
};

// The build compiles these from the folders here.
namespace shaders {
extern const Shader attend_prompt, attend_row, best, combine, convolve, cooperative_gemm, embed, gate_state, gemm, gemv,
    group, keep_history, lora_expand, lora_shrink, mix, norm, pool, read_through, recur, rescale, rope_and_cache, route,
    sample, stage;
}  // namespace shaders

}  // namespace nibble::vulkan
