#include "cli/startup.h"

#include "backend/cuda/loader.h"
#include "backend/vulkan/loader.h"
#include "base/log/log.h"
#include "base/numbers.h"
#include "checkpoint/hub/files.h"
#include "checkpoint/hub/settings.h"
#include "cli/commands/check/inspection.h"
#include "cli/devices.h"

namespace nibble {
namespace {

int64_t all_ranks(const ModelOptions& options) {
  return int64_t{options.plan.ranks} * options.plan.stages * options.placement.replicas;
}

}  // namespace

void choose_device(ModelOptions& options) {
  Placement& placement = options.placement;
  if (!options.choose_device) return;
  placement.device = DeviceKind::cuda;
  const std::optional<MpiLaunch> launch = find_mpi_launch();
  // Trying the first GPU, which may be too old for CUDA, would leave every process of mpirun a context on it.
  if (placement.device_memory != 0 || (launch && cuda_device_count() > 0)) return;
  const std::string reason = why_gpu_is_unusable();
  if (reason.empty() && cuda_device_count() > 0) return;
  // Each rank needs a GPU of its own.
  std::vector<int> gpus = worthwhile_vulkan_devices();
  if (const int64_t ranks = launch ? launch->local_size : all_ranks(options); ranks <= std::ssize(gpus)) {
    placement.device = DeviceKind::vulkan;
    placement.gpus.assign(gpus.begin(), gpus.begin() + ranks);
    if (!reason.empty()) log_info("using Vulkan, and not CUDA: {}", reason);
    return;
  }
  placement.device = DeviceKind::cpu;
  if (!gpus.empty()) log_warning("using the CPU, as Vulkan has only {} GPUs for the ranks", gpus.size());
  if (!reason.empty()) log_warning("using the CPU, though this machine has NVIDIA's driver: {}", reason);
}

void settle_placement(ModelOptions& options, Command command) {
  Placement& placement = options.placement;
  if (options.plan.ranks > 1 && !find_mpi_launch()) load_cuda_kernels_eagerly();
  choose_device(options);
  const std::optional<MpiLaunch> launch = find_mpi_launch();
  if (launch && command == Command::compare) fail_usage("compare runs on one machine, without mpirun");
  if (placement.replicas > 1 && launch) {
    fail_usage("--data-parallel-size is for one process. Across machines, put a router before a server on each");
  }
  if (placement.replicas > 1 && (command == Command::run || command == Command::compare || command == Command::bench)) {
    fail_usage("--data-parallel-size is for `nibble serve`");
  }
  if (launch && launch->size != all_ranks(options)) {
    fail_usage(
        "mpirun started {} ranks, but --tensor-parallel-size times --pipeline-parallel-size is {}. They must be equal",
        launch->size, all_ranks(options));
  }
  if (all_ranks(options) > kMaxRanks) {
    fail_usage("-tp, -pp and -dp make {} ranks together, and nibble takes {}", all_ranks(options), kMaxRanks);
  }
  const int64_t local_ranks = launch ? launch->local_size : all_ranks(options);
  if (!placement.gpus.empty() && std::ssize(placement.gpus) != local_ranks) {
    fail_usage("--device lists {} GPUs, but this machine runs {} ranks. List one for each rank", placement.gpus.size(),
               local_ranks);
  }
  if (placement.device != DeviceKind::cuda || !placement.gpus.empty() || placement.device_memory != 0 ||
      local_ranks == 1) {
    return;
  }
  if (const int found = cuda_device_count(); found > 0 && found < local_ranks) {
    fail("{} ranks need a GPU each, and this machine has {}. Ranks can share one, as in --device cuda:0,0", local_ranks,
         found);
  }
}

ModelHeaders find_model(const Options& options) {
  const ModelLocation& location = options.model.location;
  if (options.model.plan.random_weights) {
    ModelHeaders headers = resolve_headers(location);
    if (headers.tokenizer_on_hub && options.command != Command::bench) {
      const std::filesystem::path folder = resolve_tokenizer(location);
      const std::string name = hub::tokenizer_file(list_folder(folder));
      std::filesystem::copy_file(folder / name, headers.folder / name);
    }
    return headers;
  }
  return {.folder = resolve_model(location, [&](const ModelHeaders& headers) {
            CheckReport report;
            inspect(headers, options, report);
            report.plan.findings.throw_problems();
          })};
}

PlanOptions plan_options(const std::filesystem::path& folder, const Options& options, bool downloads) {
  PlanOptions plan = options.model.plan;
  if (const std::optional<DrafterLocation>& drafter = options.model.drafter) {
    plan.find_drafter = [&drafter, whole = downloads && !plan.random_weights] {
      ModelHeaders files =
          whole ? ModelHeaders{.folder = resolve_model(drafter->location)} : resolve_headers(drafter->location);
      if (!drafter->subfolder.empty()) files.folder /= drafter->subfolder;
      return files;
    };
  }
  plan.adapters.reads_values = downloads;
  plan.adapters.find = [&base = options.model.location, downloads](const std::string& path) {
    const ModelLocation location{
        .model = path, .token = base.token, .cache_folder = base.cache_folder, .is_adapter = true};
    return downloads ? ModelHeaders{.folder = resolve_model(location)} : resolve_headers(location);
  };
  plan.tower.wanted = options.command != Command::bench && options.command != Command::compare;
  if (options.text.images.max_images == 0) plan.tower.refused_by = "--limit-mm-per-prompt";
  if (options.model.language_model_only) plan.tower.refused_by = "--language-model-only";
  plan.task.find_tokens = [folder, &options](const std::vector<std::string>& words) {
    const ChatModel text(tokenizer_folder(folder, options));
    std::vector<int> tokens;
    for (const std::string& word : words) {
      int& token = tokens.emplace_back();
      while (token < text.tokenizer().size() && text.tokenizer().spelling(token) != word) ++token;
      if (token == text.tokenizer().size()) {
        fail("the vocabulary has no token '{}' to score by. Name two with --hf-overrides.classifier_from_token",
             printable(word));
      }
    }
    return tokens;
  };
  return plan;
}

LoadPlan plan_or_refuse(const std::filesystem::path& folder, const Options& options) {
  LoadPlan plan = plan_load(folder, plan_options(folder, options, true));
  plan.findings.throw_problems();
  for (const Finding& note : plan.findings.notes.items()) log_info("{}", note.text());
  if (plan.options.speculation) log_info("speculative decoding: {}", plan.describe_drafting());
  return plan;
}

std::filesystem::path tokenizer_folder(const std::filesystem::path& model_folder, const Options& options) {
  ModelLocation location = options.model.location;
  const TextOptions& text = options.text;
  if (text.tokenizer_revision.empty() && (text.tokenizer.empty() || text.tokenizer == location.model)) {
    return model_folder;
  }
  if (!text.tokenizer.empty()) location.model = text.tokenizer;
  location.revision = text.tokenizer_revision;
  return resolve_tokenizer(location);
}

ImageInput image_input(const LoadPlan& plan, const MemoryPlan& memory, const Options& options) {
  if (std::string reason = why_no_images(plan, memory); !reason.empty()) return {.why_not = std::move(reason)};
  ImageOptions images = options.text.images;
  images.access.ca_file = hub::trusted_certificates();
  return {
      std::make_shared<ImageProcessor>(plan.tower->spec->tower->images.limited_to(memory.tower.max_tokens), images)};
}

GenerationDefaults settle_generation_defaults(const std::filesystem::path& folder, const TextOptions& options) {
  GenerationDefaults defaults = read_generation_defaults(folder);
  if (options.generation_config != "auto") defaults = {.end_tokens = std::move(defaults.end_tokens)};
  if (options.generation_config != "auto" && options.generation_config != "vllm") {
    const Config named = Config::read(std::filesystem::path(options.generation_config) / "generation_config.json");
    if (!named) fail("--generation-config: {} has no generation_config.json", printable(options.generation_config));
    apply_generation_config(named, defaults);
  }
  apply_generation_config(options.generation_overrides, defaults);
  if (defaults.temperature.value_or(0) < 0 || defaults.min_p.value_or(0) > 1 || defaults.top_p.value_or(1) <= 0 ||
      defaults.repetition_penalty.value_or(1) <= 0) {
    fail(
        "the generation config has a negative temperature, a min_p above 1, or a top_p or repetition_penalty that is "
        "not above 0. Correct it with --override-generation-config");
  }
  return defaults;
}

GenerationDefaults generation_defaults(const std::filesystem::path& folder, const TextOptions& options) {
  GenerationDefaults defaults = settle_generation_defaults(folder, options);
  for (const auto& [key, note] : defaults.unapplied) log_info("{}", note);
  return defaults;
}

std::optional<int> max_new_tokens_cap(const GenerationDefaults& defaults, const TextOptions& options) {
  const bool from_flag = options.generation_config != "auto" || options.generation_overrides["max_new_tokens"];
  return from_flag ? defaults.max_new_tokens : std::nullopt;
}

int follow(const Options& options, const MpiLaunch& launch) {
  set_log_level(LogLevel::error);
  const ModelOptions& model = options.model;
  LoadPlan plan;
  try {
    plan = plan_or_refuse(find_model(options).folder, options);
  } catch (const Error& error) {
    fail("rank {}: {}", launch.rank, error.what());
  }
  follow_mpi_leader(plan, settle_offload(plan, model.placement, model.memory), model.memory, launch);
  return 0;
}

}  // namespace nibble
