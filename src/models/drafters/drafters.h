#pragma once

#include <functional>
#include <string_view>

#include "checkpoint/config.h"
#include "models/model_spec.h"

namespace nibble {

struct DrafterSource {
  Config config;  // config.json: its own, or for built-in MTP layers the model's
  const ModelSpec& target;
  // Whether a stored tensor's name has this in it. Only that shows some layouts apart.
  std::function<bool(std::string_view)> stores;
};

std::string_view name_of(DraftMethod method);

// The method that a drafter's config.json is for.
DraftMethod detect_draft_method(const Config& config);

// Throws an Error that says why, if it cannot draft for that target.
ModelSpec describe_drafter(DraftMethod method, const DrafterSource& source);

}  // namespace nibble
