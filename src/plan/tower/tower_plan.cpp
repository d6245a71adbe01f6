#include "plan/tower/tower_plan.h"

#include <algorithm>

#include "base/numbers.h"
#include "formats/format.h"
#include "models/towers/towers.h"
#include "plan/tensor_names.h"

namespace nibble {
namespace {

Config read_image_processor(const std::filesystem::path& folder) {
  const Config nested = Config::read(folder / "processor_config.json")["image_processor"];
  return nested ? nested : Config::read(folder / "preprocessor_config.json");
}

std::optional<std::string> prefix_of(const TensorStore* store, std::string_view part) {
  if (store == nullptr) return std::nullopt;
  for (const Tensor& tensor : store->tensors()) {
    if (const size_t at = tensor.name.find(part); at != std::string::npos) return tensor.name.substr(0, at);
  }
  return std::nullopt;
}

void refuse_unused_tensors(const LoadPlan& tower, const TensorStore& store, const Format& format) {
  for (size_t index = 0; const Tensor& tensor : store.tensors()) {
    const std::string& name = tensor.name;
    if (tower.binding->taken[index++] || !name.starts_with(tower.spec->tower->prefix)) continue;
    const bool unneeded = std::ranges::any_of(tower.spec->unneeded,
                                              [&](const Unneeded& entry) { return name.starts_with(entry.prefix); });
    if (unneeded || name.ends_with(".inv_freq") || !format.reason_to_set_aside(name).empty() ||
        !reason_for_kv_cache(name).empty()) {
      continue;
    }
    fail("{} is stored, but a tower with this config has no use for it, and ignoring it could give wrong answers",
         name);
  }
}

// The model's own binding has set them aside.
void take_back_tensors(LoadPlan& plan) {
  std::vector<SetAside>& entries = plan.binding->set_aside;
  const auto entry = std::ranges::find(entries, kOtherModalities, &SetAside::reason);
  if (entry == entries.end()) return;
  *entry = {.reason = entry->reason};
  for (size_t index = 0; const Tensor& tensor : plan.store->tensors()) {
    if (plan.tower->binding->taken[index++] || reason_never_needed(tensor.name, "", *plan.spec) != kOtherModalities) {
      continue;
    }
    if (entry->tensors++ == 0) entry->example = printable(tensor.name);
    entry->bytes += std::ssize(tensor.bytes);
  }
  if (entry->tensors == 0) entries.erase(entry);
}

void plan_tower(const std::filesystem::path& folder, const Config& model, LoadPlan& plan) {
  const PlanOptions& options = plan.options;
  if (plan.spec->decoder.pooler) fail("nibble makes embeddings and scores of text alone");
  auto tower =
      std::make_unique<LoadPlan>(LoadPlan{.options = {.random_weights = options.random_weights, .w8a8 = options.w8a8}});
  bool stored = false;
  const auto find_prefix = [&](std::string_view part, std::string_view usual) {
    const std::optional<std::string> found = prefix_of(plan.store.get(), part);
    stored = stored || found;
    return found.value_or(std::string(usual));
  };
  tower->spec = describe_tower(
      {model, read_image_processor(folder), options.tower.overrides, plan.spec->decoder.hidden, find_prefix});
  tower->shards = split_model(*tower->spec, 1, false);
  if (!stored) {
    if (!options.random_weights) fail("the checkpoint has none of its vision tower's weights");
    tower->binding = imagine_weights(*tower->spec);
    plan.tower = std::move(tower);
    return;
  }
  Findings& findings = tower->findings;
  const std::unique_ptr<Format> format = open_format(find_quant_settings(folder, model, findings), findings.notes);
  tower->binding = bind_weights(*tower->spec, *plan.store, *format, false, findings);
  if (!findings.ok()) fail("{}", findings.problems.items().front().text());
  refuse_unused_tensors(*tower, *plan.store, *format);
  plan.tower = std::move(tower);
  take_back_tensors(plan);
}

}  // namespace

void add_tower(const std::filesystem::path& folder, const Config& model, LoadPlan& plan) {
  if (!model["vision_config"] || !plan.findings.ok()) return;
  if (const std::string& flag = plan.options.tower.refused_by; !flag.empty()) {
    plan.why_no_tower = flag + " leaves its vision tower out";
    return;
  }
  try {
    plan_tower(folder, model, plan);
  } catch (const Error& error) {
    plan.why_no_tower = error.what();
    plan.findings.notes.add(fmt::format("the model takes no images: {}", error.what()));
    return;
  }
  for (const auto& [key, value] : plan.options.tower.overrides.members()) {
    if (reads_setting(*plan.tower->spec, key)) continue;
    plan.findings.notes.add(
        fmt::format("--mm-processor-kwargs has {}, which has no effect on this model's images", printable(key)));
  }
  const TowerSpec& tower = *plan.tower->spec->tower;
  adapt_to_images(plan.spec->decoder, tower);
  plan.fingerprint += mix_bits(tower.images.max_tokens());
}

}  // namespace nibble
