#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "formats/readers.h"

namespace nibble {
namespace {

struct Producer {
  std::string_view method;
  std::string_view title;
  std::unique_ptr<Format> (*open)(const QuantSettings&);
  std::string_view known_keys;  // each between spaces; null and empty values need not be listed
};

constexpr std::array kProducers = {
    Producer{
        "gptq", "GPTQ", open_gptq,
        " bits w_bit wbits group_size q_group_size sym desc_act checkpoint_format format pack_dtype lm_head dynamic "
        "modules_in_block_to_quantize damp_percent true_sequential static_groups meta method is_marlin_format "
        "model_name_or_path model_file_base_name batch_size dataset tokenizer use_exllama disable_exllama "
        "exllama_config use_cuda_fp16 block_name_to_quantize module_name_preceding_first_block model_seqlen "
        "cache_block_outputs pad_token_id max_input_length backend act_group_aware provider autoround_version "
        "data_type iters nsamples seqlen "},
    Producer{"awq", "AWQ", open_awq,
             " bits w_bit group_size q_group_size zero_point pack_method version format checkpoint_format "
             "modules_to_not_convert backend do_fuse sym desc_act lm_head meta method pack_dtype provider "
             "autoround_version data_type to_quant_block_names dynamic "},
    Producer{"auto-round", "AutoRound", open_auto_round, ""},
    Producer{"compressed-tensors", "compressed-tensors", open_compressed_tensors,
             " config_groups ignore ignored_layers format quantization_status kv_cache_scheme transform_config "
             "sparsity_config moe_sparsity_config version global_compression_ratio "},
    Producer{"quark", "Quark", open_quark,
             " global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config exclude export "
             "algo_config quant_mode version softmax_quant_spec kv_cache_post_rope "},
    Producer{"modelopt", "ModelOpt", open_modelopt,
             " quant_algo group_size kv_cache_quant_algo exclude_modules ignore config_groups kv_cache_scheme producer "
             "quantized_layers has_zero_point pre_quant_scale quant_library "},
    Producer{"fp8", "FP8", open_fp8,
             " activation_scheme weight_block_size fmt scale_fmt ignored_layers modules_to_not_convert kv_cache_scheme "
             "dequantize modules_to_convert expert_dtype bits group_size sym desc_act lm_head method format "
             "checkpoint_format "
             "pack_dtype meta dynamic weight_scale_method weight_scale_semantics "},
    Producer{"fbgemm_fp8", "FBGEMM FP8", open_fp8, " activation_scale_ub modules_to_not_convert "},
    Producer{"mxfp4", "MXFP4", open_mxfp4, " modules_to_not_convert dequantize "},
    Producer{"bitsandbytes", "bitsandbytes", open_bitsandbytes, ""},
};

class Unquantized final : public Format {
  std::optional<QuantMatrix> read_quantized(const Module& /*module*/) override { return std::nullopt; }
  int declared_bits(const Module& /*module*/) const override { return 0; }
};

const Producer* find_producer(std::string_view method) {
  const auto* found = std::ranges::find(kProducers, method, &Producer::method);
  return found == kProducers.end() ? nullptr : found;
}

bool says_nothing(const Config& value) {
  const std::string text = value.json();
  return !value || text == "{}" || text == "[]" || text == "false";
}

// A key that we do not know is harmless, unless it asks for work at run time.
void review_keys(const Producer& producer, const Config& config, FindingList& notes) {
  for (const auto& [key, value] : config.members()) {
    if (key == "quant_method" || says_nothing(value) ||
        producer.known_keys.find(" " + key + " ") != std::string_view::npos) {
      continue;
    }
    for (const std::string_view word : {"rotat", "hadamard", "transform_config", "adapter"}) {
      if (key.find(word) != std::string::npos) {
        value.refuse(fmt::format("nibble does not implement that for {}, and the model would answer wrongly without it",
                                 producer.title));
      }
    }
    if (!producer.known_keys.empty()) notes.add(fmt::format("{} is unknown, and is ignored", value.where()));
  }
}

std::string describe_weights(const Config& spec) {
  std::string text;
  if (const Config type = spec.any_of({"dtype", "quant_algo", "bnb_4bit_quant_type", "fmt"}); type.is_text()) {
    text += ", " + type.text();
  }
  if (const Config bits = spec.any_of({"bits", "w_bit", "num_bits"}); bits.is_number()) {
    text += fmt::format(", {}-bit{}", bits.json(), spec["type"].is_text() ? " " + spec["type"].text() : "");
  }
  if (const Config group = spec.any_of({"group_size", "q_group_size"}); group.is_number() && group.number() > 0) {
    text += " in groups of " + group.json();
  }
  if (const Config block = spec.any_of({"weight_block_size", "block_structure"})) {
    text += " in blocks of " + block.json();
  }
  return text;
}

}  // namespace

std::string describe(const QuantSettings& settings) {
  if (settings.method.empty()) return "unquantized";
  const Producer* producer = find_producer(settings.method);
  std::string text =
      std::string(producer != nullptr ? producer->title : settings.method) + describe_weights(settings.config);
  std::vector<Config> specs = {settings.config["global_quant_config"]["weight"]};
  if (settings.method == "compressed-tensors") {
    for (const auto& [name, group] : settings.config["config_groups"].members()) {
      if (group.is_object()) specs.push_back(group["weights"]);
    }
  }
  for (const Config& spec : specs) {
    const std::string more = spec.is_object() ? describe_weights(spec) : "";
    if (text.find(more) == std::string::npos) text += more;
  }
  return printable(text);
}

std::unique_ptr<Format> open_format(const QuantSettings& settings, FindingList& notes) {
  if (settings.method.empty()) return std::make_unique<Unquantized>();
  const Producer* producer = find_producer(settings.method);
  if (producer == nullptr) {
    std::vector<std::string_view> methods;
    methods.reserve(kProducers.size());
    for (const Producer& known : kProducers) methods.push_back(known.method);
    fail("{} names the format '{}', which nibble does not read. Choose a checkpoint in one of these: {}",
         settings.config["quant_method"].where(), printable(settings.method), fmt::join(methods, ", "));
  }
  review_keys(*producer, settings.config, notes);
  return producer->open(settings);
}

}  // namespace nibble
