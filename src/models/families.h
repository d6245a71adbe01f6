#pragma once

#include "checkpoint/config.h"
#include "models/model_spec.h"

namespace nibble {

// From config.json, with no head yet: see head.h. Throws an Error that names a family or a setting that nibble does not
// implement.
ModelSpec describe_model(const Config& model);

// `config`, with transformers' defaults for the keys that it leaves out.
Config with_defaults(const Config& config, std::string_view json);

}  // namespace nibble
