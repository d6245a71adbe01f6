#pragma once

#include "models/spec_builder.h"

namespace nibble {

// Layer n's MLP, or its experts after the leading dense layers. GLM has them too.
Body deepseek_mlp(SpecBuilder& builder, const Config& config, int n);

}  // namespace nibble
