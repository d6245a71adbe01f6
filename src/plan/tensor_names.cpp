#include "plan/tensor_names.h"

#include <algorithm>
#include <charconv>
#include <map>

namespace nibble {
namespace {

constexpr std::string_view kLayers = "layers.";

bool has_part_starting(std::string_view name, std::initializer_list<std::string_view> starts) {
  for (size_t at = 0;; ++at) {
    if (std::ranges::any_of(starts, [&](std::string_view start) { return name.substr(at).starts_with(start); })) {
      return true;
    }
    at = name.find('.', at);
    if (at == std::string_view::npos) return false;
  }
}

bool is_other_modality(std::string_view name) {
  return has_part_starting(name, {"vision_", "visual.", "embed_vision.", "audio_", "embed_audio.",
                                  "multi_modal_projector.", "mm_projector.", "image_newline"});
}

bool is_draft_module(std::string_view name) { return has_part_starting(name, {"mtp.", "mtp_"}); }

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace

std::string find_decoder_prefix(const TensorStore& store) {
  std::map<std::string_view, int64_t> uses;
  for (const Tensor& tensor : store.tensors()) {
    const size_t at = tensor.name.find(kLayers);
    if (at != std::string::npos) ++uses[std::string_view(tensor.name).substr(0, at)];
  }
  std::erase_if(uses, [](const auto& use) { return is_other_modality(use.first) || is_draft_module(use.first); });
  const auto commonest = std::ranges::max_element(uses, {}, [](const auto& use) { return use.second; });
  return std::string(commonest == uses.end() ? "model." : commonest->first);
}

std::string_view reason_never_needed(std::string_view name, std::string_view prefix, const ModelSpec& spec) {
  if (is_other_modality(name)) return "vision and audio; nibble serves text only";
  if (ends_with_any(name, {".inv_freq", ".cos_cached", ".sin_cached"})) {
    return "rotary tables, which follow from the config";
  }
  if (ends_with_any(name, {".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point", "k_proj.output_scale",
                           "v_proj.output_scale"})) {
    return "KV-cache scales, which only --kv-cache-dtype fp8 uses";
  }
  const std::string_view local = name.starts_with(prefix) ? name.substr(prefix.size()) : "";
  size_t layer = 0;
  if (local.starts_with(kLayers)) std::from_chars(local.data() + kLayers.size(), local.data() + local.size(), layer);
  if (is_draft_module(name) || layer >= spec.decoder.layers.size()) {
    return "draft layers and layers beyond num_hidden_layers";
  }
  const auto unneeded =
      std::ranges::find_if(spec.unneeded, [&](const Unneeded& entry) { return local.starts_with(entry.prefix); });
  return unneeded == spec.unneeded.end() ? std::string_view() : unneeded->reason;
}

}  // namespace nibble
