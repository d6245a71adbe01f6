#pragma once

#include <string>
#include <string_view>

#include "checkpoint/tensor_store.h"
#include "models/model_spec.h"

// What a tensor's name alone tells.
namespace nibble {

inline constexpr std::string_view kDraftLayers = "draft layers and layers beyond num_hidden_layers";
inline constexpr std::string_view kOtherModalities = "vision and audio parts that are not served";

// What precedes "layers.N." in the decoder's names. Re-saving a model changes it, so the config cannot say.
std::string find_decoder_prefix(const TensorStore& store, const ModelSpec& spec);

// How many letters lie between the start and the end that the two share. `wanted` may be a module's name.
size_t name_distance(std::string_view stored, std::string_view wanted);

// Why a tensor for quantizing the KV cache is set aside, or empty for any other.
std::string_view reason_for_kv_cache(std::string_view name);

// Why no text decoder needs this tensor, or empty if that is not known.
std::string_view reason_never_needed(std::string_view name, std::string_view prefix, const ModelSpec& spec);

}  // namespace nibble
