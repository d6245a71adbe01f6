#include "plan/load_plan.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "checkpoint/text_config.h"
#include "checkpoint/weight_files.h"
#include "formats/format.h"
#include "models/drafters/drafters.h"
#include "models/families.h"
#include "plan/pruned_experts.h"
#include "plan/stages.h"
#include "plan/tensor_names.h"
#include "plan/tower/tower_plan.h"

namespace nibble {
namespace {

constexpr int kUsualDrafts = 4;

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
  for (const bool option : {options.expert_parallel, options.fp8_cache, options.random_weights, options.w8a8}) {
    digest = mix_bits(digest + (option ? 1 : 0));
  }
  for (const std::optional<CodeKind> codes : {options.quantize, options.quantize_rest}) {
    digest = mix_bits(digest + static_cast<uint64_t>(codes.value_or(CodeKind::bf16)));
  }
  digest = mix_bits(digest + options.stages);
  for (const int layers : options.stage_layers) digest = mix_bits(digest + layers);
  for (const Tensor& tensor : plan.store->tensors()) {
    digest += mix_bits(std::hash<std::string>()(tensor.name) + tensor.bytes.size());
  }
  return digest;
}

// Reads the headers, unless there are none and the weights are to be random. False if a file is at fault, whose tensors
// would all be reported as missing.
bool open_store(const std::filesystem::path& folder, LoadPlan& plan) {
  if (plan.options.random_weights && !has_safetensors(folder)) return true;
  const size_t earlier_problems = plan.findings.problems.items().size();
  plan.store = std::make_unique<TensorStore>(folder, plan.findings);
  return plan.findings.problems.items().size() == earlier_problems;
}

// As far as the spec and the files allow.
void bind_and_split(const std::filesystem::path& folder, const Config& model, bool readable, LoadPlan& plan) {
  PlanOptions& options = plan.options;
  Findings& findings = plan.findings;
  std::unique_ptr<Format> format;
  findings.attempt([&] {
    const QuantSettings settings = find_quant_settings(folder, model, findings);
    plan.quantization = describe(settings);
    format = open_format(settings, findings.notes);
    if (!plan.store && !settings.method.empty()) {
      readable = false;
      plan.store = std::make_unique<TensorStore>(folder, findings);  // for its complaint
    }
    if (!settings.method.empty()) {
      if (options.must_be_quantized && options.quantize) {
        findings.notes.add(
            "--quantization has no effect, as the checkpoint is quantized. --quantize-rest rounds what it left in 16 "
            "bits");
      }
      options.quantize.reset();
    } else if (options.must_be_quantized && !options.quantize) {
      fail(
          "--quantization names a format, but the checkpoint is unquantized. At load, nibble can make fp8, int8 or "
          "int4");
    }
  });
  if (!plan.spec) return;
  if (format && !plan.store) {
    plan.binding = imagine_weights(*plan.spec);
  } else if (format && readable) {
    fit_pruned_experts(*plan.spec, *plan.store, findings.notes);
    plan.binding = bind_weights(*plan.spec, *plan.store, *format, options.fp8_cache, findings);
    if (options.ranks > 1 || options.stages > 1) plan.fingerprint = fingerprint_of(model, plan);
  }
  findings.attempt([&] { plan.shards = split_model(*plan.spec, options.ranks, options.expert_parallel); });
}

void note_set_aside(LoadPlan& plan) {
  if (!plan.binding) return;
  for (const SetAside& entry : plan.binding->set_aside) {
    plan.findings.notes.add(fmt::format("set aside: {} ({}, {}, such as {})", entry.reason,
                                        counted(entry.tensors, "tensor"), format_bytes(entry.bytes), entry.example));
  }
}

// vLLM's name for Gemma's assistant is mtp, and a flag that names only a model says draft_model.
DraftMethod settle_method(DraftMethod asked, const Config& config) {
  const DraftMethod found = detect_draft_method(config);
  if (asked == DraftMethod::draft_model || (asked == DraftMethod::mtp && found == DraftMethod::assistant)) return found;
  if (asked != found && found != DraftMethod::draft_model) {
    fail("the method is {}, but its config.json describes {}", name_of(asked), name_of(found));
  }
  return asked;
}

// Without one that was named, it is the MTP layer in the model's own `folder`.
void plan_drafter(const std::filesystem::path& folder, const Config& model, const LoadPlan& target, LoadPlan& plan) {
  const auto& find = target.options.find_drafter;
  const ModelHeaders files = find ? find() : ModelHeaders{.folder = folder};
  const Config config = find ? read_model_config(files.folder, {}) : model;
  const DraftMethod method = settle_method(target.options.speculation.method, config);
  if (!open_store(files.folder, plan)) return;
  const auto stores = [&](std::string_view part) {
    if (!plan.store) return method == DraftMethod::mtp;
    return std::ranges::any_of(plan.store->tensors(),
                               [&](const Tensor& tensor) { return tensor.name.find(part) != std::string::npos; });
  };
  plan.spec = describe_drafter(method, {config, *target.spec, stores});
  if (std::filesystem::exists(files.folder / "mask_embedding.pt")) {
    plan.findings.notes.add("mask_embedding.pt is a pickle, which nibble does not read, so few drafts may be right");
  }
  bind_and_split(files.folder, config, true, plan);
  note_set_aside(plan);
}

void add_drafter(const std::filesystem::path& folder, const Config& model, LoadPlan& plan) {
  const PlanOptions& options = plan.options;
  plan.drafter = std::make_unique<LoadPlan>(LoadPlan{.options = {.ranks = options.ranks,
                                                                 .expert_parallel = options.expert_parallel,
                                                                 .random_weights = options.random_weights,
                                                                 .quantize_rest = options.speculation.layer_codes}});
  LoadPlan& drafter = *plan.drafter;
  drafter.findings.attempt([&] { plan_drafter(folder, model, plan, drafter); });
  for (const auto list : {&Findings::problems, &Findings::notes}) {
    for (const Finding& finding : (drafter.findings.*list).items()) {
      (plan.findings.*list).add("the drafter: " + finding.text());
    }
  }
  if (!drafter.spec) return;
  const DrafterSpec& spec = *drafter.spec->drafter;
  Speculation& speculation = plan.options.speculation;
  speculation.method = spec.method;
  speculation.mask_token = spec.mask_token;
  if (speculation.drafts == 0) speculation.drafts = std::min(spec.usual_drafts, kMaxDrafts);
  if (spec.method == DraftMethod::dflash && spec.usual_drafts != 0 && speculation.drafts > spec.usual_drafts) {
    plan.findings.notes.add(
        fmt::format("the drafter was made for {} drafts, so later ones may be poor", spec.usual_drafts));
  }
  plan.fingerprint +=
      mix_bits(drafter.fingerprint + static_cast<uint64_t>(speculation.head_codes.value_or(CodeKind::bf16)));
  if (spec.method == DraftMethod::mtp && !options.find_drafter && plan.binding) {
    std::erase_if(plan.binding->set_aside, [](const SetAside& entry) { return entry.reason == kDraftLayers; });
  }
}

void settle_speculation(const std::filesystem::path& folder, const Config& model, LoadPlan& plan) {
  Speculation& speculation = plan.options.speculation;
  if (plan.spec->decoder.pooler) {
    plan.findings.notes.add("--speculative-config has no effect: this model generates nothing");
    speculation = {};
    return;
  }
  if (!speculation.looks_up()) add_drafter(folder, model, plan);
  if (speculation.drafts == 0) speculation.drafts = kUsualDrafts;
  plan.fingerprint += mix_bits(speculation.drafts);
  if (speculation.synthetic_length != 0) {
    plan.findings.notes.add("rejection_sample_method is synthetic, so replies are nonsense. It is only for timing");
  }
}

ModelSpec describe_served_model(const std::filesystem::path& folder, const Config& model, LoadPlan& plan) {
  if (const Config target = model["speculators_config"]["verifier"]["name_or_path"]) {
    fail("this is a drafter for {0}. Serve that, and name this one with --spec-model", printable(target.text()));
  }
  if (const DraftMethod method = detect_draft_method(model); method != DraftMethod::draft_model) {
    fail("this is a drafter ({}). Serve the model that it was made for, and name this one with --spec-model",
         name_of(method));
  }
  ModelSpec spec = describe_model(model);
  add_head(spec, folder, model, plan.options.task, plan.findings.notes);
  if (spec.decoder.is_encoder() && std::exchange(plan.options.fp8_cache, false)) {
    plan.findings.notes.add("--kv-cache-dtype has no effect: an encoder keeps no cache");
  }
  return spec;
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
  const bool has_config = findings.attempt([&] { model = read_model_config(folder, options.overrides); });
  if (has_config) findings.attempt([&] { plan.spec = describe_served_model(folder, model, plan); });
  const bool readable = open_store(folder, plan);
  if (has_config) bind_and_split(folder, model, readable, plan);
  if (plan.spec && options.speculation) settle_speculation(folder, model, plan);
  if (plan.binding && options.tower.wanted) add_tower(folder, model, plan);
  if (plan.spec) findings.attempt([&] { check_stages(plan); });
  if (plan.binding) plan_adapters(plan);
  note_set_aside(plan);
  return plan;
}

bool is_worth_quantizing(const MatrixSpec& matrix) {
  constexpr int64_t kMaxGateRows = 128;
  const bool gate = matrix.rows <= kMaxGateRows && 8 * matrix.rows <= matrix.cols && matrix.role != "k_proj" &&
                    matrix.role != "v_proj";
  return matrix.places.front().shape.kind == ModuleClass::linear && matrix.role != "router" && !gate;
}

std::optional<CodeKind> LoadPlan::codes_at_load(MatrixId id, int expert) const {
  const std::optional<CodeKind> codes = options.quantize ? options.quantize : options.quantize_rest;
  const MatrixSpec& wanted = spec->matrices[id];
  if (!codes || wanted.copies == 0) return std::nullopt;
  const QuantMatrix& matrix = binding->matrices[id][expert];
  // Latent attention decodes the one that refuses a bias.
  if (!matrix.dense() || matrix.has_transforms() || !is_worth_quantizing(wanted) || wanted.refuses_bias) {
    return std::nullopt;
  }
  if (id != spec->decoder.head) return codes;
  if (!options.quantize_rest || spec->head_may_be_tied || spec->drafter || spec->decoder.pooler) return std::nullopt;
  return options.quantize_rest == CodeKind::int4 ? CodeKind::int8 : options.quantize_rest;
}

std::string LoadPlan::describe_drafting() const {
  const Speculation& speculation = options.speculation;
  if (!speculation) return "";
  return fmt::format("{}, {}{} a step", name_of(speculation.method), speculation.adaptive ? "up to " : "",
                     counted(speculation.drafts, "draft"));
}

}  // namespace nibble
