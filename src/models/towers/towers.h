#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/config.h"
#include "models/model_spec.h"

namespace nibble {

struct TowerSource {
  Config model;      // config.json
  Config processor;  // the image processor's settings
  Config overrides;  // the user's, for those
  int decoder_hidden = 0;
  // What precedes this in the stored names, which re-saving a model changes. The second is the usual answer.
  std::function<std::string(std::string_view part, std::string_view usual)> find_prefix;
};

// Throws an Error that names a family or a setting that nibble does not implement.
ModelSpec describe_tower(const TowerSource& source);

// Whether this family's tower reads that setting of its image processor.
bool reads_setting(const ModelSpec& tower, std::string_view key);

// Gives a decoder the masks and the positions that the tower's images need.
void adapt_to_images(StackSpec& decoder, const TowerSpec& tower);

}  // namespace nibble
