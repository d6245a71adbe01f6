#pragma once

#include <string>

#include "models/spec_builder.h"

// The recurrent blocks that several families share.
namespace nibble {

// Qwen's, under linear_attn.
RecurrentSpec gated_delta_net(SpecBuilder& builder, const Config& config, bool by_key_head);

// Families spell these keys in their own ways.
struct MambaKeys {
  Config heads;
  Config head_dim;
  Config groups;
  Config state_size;
  Config taps;
  Config step_limits;
  bool filter_bias = true;
};

RecurrentSpec mamba2(SpecBuilder& builder, const std::string& module, const MambaKeys& keys);

}  // namespace nibble
