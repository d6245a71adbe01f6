#include <algorithm>
#include <array>

#include "checkpoint/text_config.h"
#include "formats/format.h"

namespace nibble {
namespace {

// Other spellings of a method, and servers' names for the kernels that run it.
constexpr std::array<std::pair<std::string_view, std::string_view>, 19> kAliases = {{
    {"intel/auto-round", "auto-round"},
    {"auto_round", "auto-round"},
    {"inc", "auto-round"},
    {"compressed_tensors", "compressed-tensors"},
    {"sparseml", "compressed-tensors"},
    {"auto_awq", "awq"},
    {"awq_marlin", "awq"},
    {"cpu_awq", "awq"},
    {"auto_gptq", "gptq"},
    {"gptq_marlin", "gptq"},
    {"gptq_bitblas", "gptq"},
    {"cpu_gptq", "gptq"},
    {"moe_wna16", ""},  // GPTQ or AWQ
    {"petit_nvfp4", "modelopt"},
    {"gpt_oss_mxfp4", "mxfp4"},
    {"mxfp8", "fp8"},
    {"ptpc_fp8", "fp8"},
    {"bitsandbytes_4bit", "bitsandbytes"},
    {"bitsandbytes_8bit", "bitsandbytes"},
}};

// Old exporters wrote no quant_method, but each has a key of its own.
std::string method_of(const Config& config, const Config& model) {
  std::string method = config.any_of({"quant_method", "method"}).lowercase_or("");
  for (const auto& [alias, name] : kAliases) {
    if (method == alias) method = name;
  }
  if (method.starts_with("modelopt")) return "modelopt";
  if (!method.empty()) return method;
  if (config["quant_algo"]) return "modelopt";
  if (config.any_of({"load_in_4bit", "load_in_8bit"})) return "bitsandbytes";
  if (config.any_of({"zero_point", "version"}) && config.any_of({"w_bit", "bits"})) return "awq";
  if (model["quantization"].is_object()) return "mlx";
  if (config.any_of({"bits", "w_bit", "wbits"})) return "gptq";
  if (config.members().empty()) return "";
  config["quant_method"].refuse("it must name the format");
}

Config read_side_file(const std::filesystem::path& path) {
  const Config file = Config::read(path);
  return file["quantization"].is_object() ? file["quantization"] : file;
}

void compare_sources(const Config& main, const Config& side, Findings& findings) {
  // The tensors look the same whichever of these is true.
  constexpr std::array<std::string_view, 4> kBinding = {"checkpoint_format", "format", "packing_format", "version"};
  for (const auto& [key, theirs] : side.members()) {
    const Config ours =
        key == "format" || key == "checkpoint_format" ? main.any_of({key, "checkpoint_format", "format"}) : main[key];
    if (!ours || !theirs || ours.is_object() || ours.is_list() || key == "quant_method") continue;
    if (ours.is_text() && theirs.is_text() ? ours.lowercase_or("") == theirs.lowercase_or("")
                                           : ours.json() == theirs.json()) {
      continue;
    }
    const std::string conflict =
        fmt::format("{} is {}, but {} is {}", ours.where(), ours.json(), theirs.where(), theirs.json());
    if (std::ranges::count(kBinding, key) != 0) {
      findings.problems.add(conflict + ". The tensors cannot tell which is right: correct one of the files");
    } else {
      findings.notes.add(conflict + ". The tensors decide, and then config.json");
    }
  }
}

}  // namespace

QuantSettings find_quant_settings(const std::filesystem::path& folder, const Config& model, Findings& findings) {
  QuantSettings settings{.model = model};
  settings.config = model.any_of({"quantization_config", "compression_config"})
                        .or_else(model[text_config_key(model)]["quantization_config"]);
  if (!settings.config && model["quantization"].is_object()) settings.config = model["quantization"];
  if (settings.config) settings.method = method_of(settings.config, model);

  for (const char* name :
       {"quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json"}) {
    const Config side = read_side_file(folder / name);
    if (!side || !side.any_of({"quant_method", "quant_algo", "bits", "w_bit", "wbits"})) continue;
    if (settings.method.empty()) {
      settings.config = side;
      settings.method = method_of(side, model);
    } else if (method_of(side, model) == settings.method) {  // otherwise it is left over from a relabelling
      compare_sources(settings.config, side, findings);
      settings.config = settings.config.filled_from(side);
    }
  }
  return settings;
}

}  // namespace nibble
