#pragma once

#include <memory>

#include "formats/format.h"

// One for each reader in readers/. registry.cpp chooses among them.
namespace nibble {

std::unique_ptr<Format> open_gptq(const QuantSettings& settings);
std::unique_ptr<Format> open_awq(const QuantSettings& settings);
std::unique_ptr<Format> open_auto_round(const QuantSettings& settings);
std::unique_ptr<Format> open_compressed_tensors(const QuantSettings& settings);
std::unique_ptr<Format> open_quark(const QuantSettings& settings);
std::unique_ptr<Format> open_modelopt(const QuantSettings& settings);
std::unique_ptr<Format> open_fp8(const QuantSettings& settings);
std::unique_ptr<Format> open_mxfp4(const QuantSettings& settings);
std::unique_ptr<Format> open_bitsandbytes(const QuantSettings& settings);

}  // namespace nibble
