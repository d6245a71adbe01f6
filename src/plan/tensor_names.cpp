#include "plan/tensor_names.h"

#include <algorithm>
#include <charconv>
#include <map>

namespace nibble {
namespace {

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

// A language model at "language_model.model." also owns what lies beside that, and its head may be anywhere.
bool lies_outside_language_model(std::string_view name, std::string_view prefix) {
  const std::string_view root = prefix.ends_with(".model.") ? prefix.substr(0, prefix.size() - 6) : prefix;
  return !name.starts_with(root) && !has_part_starting(name, {"lm_head", "embed_tokens"});
}

}  // namespace

std::string find_decoder_prefix(const TensorStore& store, const ModelSpec& spec) {
  if (spec.prefix) return *spec.prefix;
  // A tower of an unknown name can have more tensors than the decoder, but no table of tokens beside them.
  std::map<std::string_view, std::pair<bool, int64_t>> uses;
  for (const Tensor& tensor : store.tensors()) {
    const std::string_view name = tensor.name;
    if (const size_t at = name.find(spec.layers_name); at != std::string::npos) {
      ++uses[name.substr(0, at)].second;
    } else if (const size_t table = name.find("embed_tokens."); table != std::string::npos) {
      uses[name.substr(0, table)].first = true;
    }
  }
  std::erase_if(uses, [](const auto& use) {
    return use.second.second == 0 || is_other_modality(use.first) || is_draft_module(use.first);
  });
  const auto likeliest = std::ranges::max_element(uses, {}, [](const auto& use) { return use.second; });
  return std::string(likeliest == uses.end() ? "model." : likeliest->first);
}

size_t name_distance(std::string_view stored, std::string_view wanted) {
  const auto unshared = [&](std::string_view name) {
    const auto [rest, wanted_rest] = std::ranges::mismatch(name, wanted);
    const auto [end, wanted_end] = std::mismatch(name.rbegin(), std::make_reverse_iterator(rest), wanted.rbegin(),
                                                 std::make_reverse_iterator(wanted_rest));
    return static_cast<size_t>((end.base() - rest) + (wanted_end.base() - wanted_rest));
  };
  return std::min(unshared(stored), unshared(stored.substr(0, stored.rfind('.'))));
}

std::string_view reason_for_kv_cache(std::string_view name) {
  if (ends_with_any(name, {".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point", "k_proj.output_scale",
                           "v_proj.output_scale"})) {
    return "KV-cache scales, which only --kv-cache-dtype fp8 uses";
  }
  if (ends_with_any(name, {"k_proj.k_bias", "v_proj.v_bias"})) {
    return "offsets for quantizing the KV cache, which nibble does not centre";
  }
  return {};
}

std::string_view reason_never_needed(std::string_view name, std::string_view prefix, const ModelSpec& spec) {
  if (is_other_modality(name)) return kOtherModalities;
  if (!spec.wrapper.empty() && lies_outside_language_model(name, prefix) && !is_draft_module(name)) {
    return "a multimodal wrapper's parts outside its language model";
  }
  if (ends_with_any(name, {".inv_freq", ".cos_cached", ".sin_cached"})) {
    return "rotary tables, which follow from the config";
  }
  if (const std::string_view reason = reason_for_kv_cache(name); !reason.empty()) return reason;
  if (spec.decoder.pooler && has_part_starting(name, {"lm_head.", "cls.", "score."})) {
    return "heads that this pooling model does not use";
  }
  const std::string_view local = name.starts_with(prefix) ? name.substr(prefix.size()) : "";
  size_t layer = 0;
  if (local.starts_with(spec.layers_name)) {
    std::from_chars(local.data() + spec.layers_name.size(), local.data() + local.size(), layer);
  }
  if (is_draft_module(name) || layer >= spec.decoder.layers.size()) return kDraftLayers;
  const auto unneeded = std::ranges::find_if(spec.unneeded, [&](const Unneeded& entry) {
    return local.starts_with(entry.prefix) || name.starts_with(entry.prefix);
  });
  return unneeded == spec.unneeded.end() ? std::string_view() : unneeded->reason;
}

}  // namespace nibble
