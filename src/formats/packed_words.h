#pragma once

#include <cstdint>
#include <optional>

#include "formats/module.h"
#include "formats/scale_grid.h"

namespace nibble {

// The layouts of qweight, qzeros and scales, which GPTQ, AWQ and AutoRound share.
enum class WordLayout : uint8_t {
  gptq_v1,  // zero points are stored less one
  gptq_v2,
  awq,
};

struct WordSettings {
  WordLayout layout = WordLayout::gptq_v1;
  bool symmetric = false;           // promised for every module
  bool reorders_groups = false;     // in any module
  bool five_to_seven_bits = false;  // as a plain stream, which only AutoRound writes
  ScaleHints hints;

  // Takes in a rule for some modules. Which they are does not matter, as their tensors tell.
  void allow_override(const Config& rule);
};

// Nothing if the module has no qweight.
std::optional<QuantMatrix> read_packed_words(const Module& module, const WordSettings& settings);

}  // namespace nibble
