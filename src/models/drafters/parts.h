#pragma once

#include "models/drafters/drafters.h"
#include "models/families.h"
#include "models/spec_builder.h"

// Each method's description, and what they share.
namespace nibble {

ModelSpec describe_dflash(const DrafterSource& source);
ModelSpec describe_eagle3(const DrafterSource& source);
ModelSpec describe_gemma4_assistant(const DrafterSource& source);
ModelSpec describe_mtp(const DrafterSource& source);

// The config of the layers. The speculators library nests it, and its authors' own layouts do not.
Config layer_config(const DrafterSource& source);

// Takes the embedding and the head that are stored, with d2t if the head is smaller, and borrows those that are not.
void add_ends(ModelSpec& spec, const DrafterSource& source);

// `listed` names the layers whose inputs are tapped, once `shift` is added.
void add_taps(ModelSpec& spec, const DrafterSource& source, const Config& listed, int shift = 0);

// Refuses a size that the drafter and its target must share.
void require_equal(std::string_view what, int64_t drafters, int64_t targets);

}  // namespace nibble
