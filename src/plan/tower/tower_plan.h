#pragma once

#include "plan/load_plan.h"

namespace nibble {

// Gives a plan that is bound its vision tower, or else the reason why it has none. That is never a problem, as the
// model still serves text.
void add_tower(const std::filesystem::path& folder, const Config& model, LoadPlan& plan);

}  // namespace nibble
