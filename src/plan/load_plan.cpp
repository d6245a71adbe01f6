#include "plan/load_plan.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "checkpoint/text_config.h"
#include "checkpoint/weight_files.h"
#include "formats/format.h"
#include "models/families.h"
#include "plan/pruned_experts.h"

namespace nibble {
namespace {

bool has_safetensors(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(
      std::filesystem::directory_iterator(folder, ignored),
      [](const std::filesystem::directory_entry& entry) { return entry.path().extension() == ".safetensors"; });
}

Config read_model_config(const std::filesystem::path& folder, const Config& overrides) {
  const Config config = Config::read(folder / "config.json");
  if (!config) {
    fail("{} has no config.json. Name the folder of a Hugging Face checkpoint, or a Hub id", folder.string());
  }
  const std::string inner = text_config_key(config);
  Config model = config.overlaid(overrides, inner);
  const Config newer = model[inner].or_else(model)["rope_parameters"];
  for (const std::string_view key : {"rope_theta", "rope_scaling"}) {
    if (overrides[key] && newer.any_of({key, "full_attention"})) {
      overrides[key].refuse("this config's rope_parameters would win over it. Override those instead");
    }
  }
  return model;
}

uint64_t fingerprint_of(const Config& model, const LoadPlan& plan) {
  const PlanOptions& options = plan.options;
  uint64_t digest = model.digest() + static_cast<uint64_t>(plan.spec->task.kind);
  for (const bool option : {options.expert_parallel, options.fp8_cache, options.random_weights}) {
    digest = mix_bits(digest + (option ? 1 : 0));
  }
  for (const Tensor& tensor : plan.store->tensors()) {
    digest += mix_bits(std::hash<std::string>()(tensor.name) + tensor.bytes.size());
  }
  return digest;
}

}  // namespace

LoadPlan plan_load(const std::filesystem::path& folder, const PlanOptions& options) {
  LoadPlan plan{.options = options};
  Findings& findings = plan.findings;

  const auto name_other_layouts = [&] {
    const FileNames files = list_folder(folder);
    if (!files.contains("config.json")) refuse_other_layouts(folder, files);
  };
  if (!findings.attempt(name_other_layouts)) return plan;

  Config model;
  std::optional<QuantSettings> settings;
  std::unique_ptr<Format> format;
  if (findings.attempt([&] { model = read_model_config(folder, options.overrides); })) {
    findings.attempt([&] {
      ModelSpec spec = describe_model(model);
      add_head(spec, folder, model, options.task, findings.notes);
      plan.spec = std::move(spec);
    });
    if (plan.spec && plan.spec->decoder.is_encoder() && std::exchange(plan.options.fp8_cache, false)) {
      findings.notes.add("--kv-cache-dtype has no effect: an encoder keeps no cache");
    }
    findings.attempt([&] {
      settings = find_quant_settings(folder, model, findings);
      plan.quantization = describe(*settings);
      format = open_format(*settings, findings.notes);
      if (options.must_be_quantized && settings->method.empty()) {
        fail(
            "--quantization was given, but the checkpoint is unquantized, and nibble does not quantize at load. Drop "
            "the flag");
      }
    });
  }

  if (options.random_weights && plan.spec && format && settings->method.empty() && !has_safetensors(folder)) {
    plan.binding = imagine_weights(*plan.spec);
  } else {
    // With a file unread, its tensors would all be reported as missing.
    const size_t earlier_problems = findings.problems.items().size();
    plan.store = std::make_unique<TensorStore>(folder, findings);
    if (plan.spec && format && findings.problems.items().size() == earlier_problems) {
      fit_pruned_experts(*plan.spec, *plan.store, findings.notes);
      plan.binding = bind_weights(*plan.spec, *plan.store, *format, plan.options.fp8_cache, findings);
      if (options.ranks > 1) plan.fingerprint = fingerprint_of(model, plan);
    }
  }
  if (plan.spec) {
    findings.attempt([&] { plan.shards = split_model(*plan.spec, options.ranks, options.expert_parallel); });
  }
  return plan;
}

}  // namespace nibble
