#pragma once

#include <string_view>

#include "checkpoint/config.h"
#include "models/model_spec.h"

namespace nibble {

struct Rope {
  Rotary rotary;
  RopeTable table;
  float latent_gain = 1;  // what YaRN multiplies the scores of latent attention by
  int64_t reach = 0;      // the context that its scaling extends the model to, if it says
};

// The parameters for one type of layer, under their old or new spellings.
Config rope_parameters(const Config& config, std::string_view layer_type);

// Keys that `parameters` lacks are looked up in `config`.
Rope read_rope(const Config& parameters, const Config& config, int head_dim);

}  // namespace nibble
