#include <limits>

#include "base/os/environment.h"
#include "base/strings.h"
#include "cli/flags/groups/groups.h"

namespace nibble {

void add_device_flags(Flags& flags, ModelOptions& model) {
  flags.group("Device");
  flags.value("--device", "auto|cpu|cuda|vulkan[:0,1]", "auto takes a GPU if there is one",
              [&](const std::string& text) { parse_device(text, model); });
  flags.value("--device-ids", "", "",
              [&](const std::string& text) { parse_device("cuda:" + replace_all(text, " ", ""), model); });
  flags.number("--threads", "CPU threads (one for each core)", model.placement.threads, 1, 4096);
  flags.value("--dtype", "auto|float32", "float32 is the plain, exact path; the others are the fast one",
              [&](const std::string& text) {
                require_one_of("--dtype", text, {"auto", "bfloat16", "half", "float16", "float", "float32"});
                model.placement.precision = text == "float32" || text == "float" ? Precision::float32 : Precision::fast;
              });
  flags.number("--tensor-parallel-size", "Ranks that share each layer; also -tp (1)", model.plan.ranks, 1, kMaxRanks);
  flags.number("--pipeline-parallel-size", "Stages that each have some of the layers; also -pp (1)", model.plan.stages,
               1, kMaxRanks);
  flags.number("--data-parallel-size", "Replicas of the whole model; also -dp (1)", model.placement.replicas, 1,
               kMaxRanks);
  flags.enables("--enable-expert-parallel", "Give ranks whole experts; also -ep", model.plan.expert_parallel);
  flags.disables("--enforce-eager", "Replay no CUDA graphs or Vulkan commands", model.placement.graphs);
}

void add_memory_flags(Flags& flags, ModelOptions& model) {
  flags.group("Memory and scheduling");
  flags.value("--max-model-len", "N|auto", "Prompt and output together (the model's, or what fits)",
              [&](const std::string& text) {
                model.memory.context =
                    text == "auto" || text == "-1" ? 0 : parse_size("--max-model-len", text, Config::kMaxSize);
              });
  flags.number("--gpu-memory-utilization", "The share of each GPU's memory to take (0.92)",
               model.placement.memory_utilization, 1e-3, 1.0);
  flags.number("--device-memory-utilization", "", model.placement.memory_utilization, 1e-3, 1.0);
  flags.size("--memory-limit", "The most to take of each device, for all models together", model.placement.memory_limit,
             kMaxBytes);
  flags.size("--kv-cache-memory-bytes", "The most for each rank's KV cache", model.memory.cache_bytes, kMaxBytes);
  flags.value(
      "--kv-offloading-size", "GIB", "Keep a larger prefix cache in host memory (0)", [&](const std::string& text) {
        model.memory.host_cache_bytes = lower_case(text) == "none" ? 0 : parse_gibibytes("--kv-offloading-size", text);
      });
  flags.value("--cpu-offload-gb", "GIB|auto",
              "Experts or layers that each GPU leaves to the CPU; 0 is none (auto: what does not fit)",
              [&](const std::string& text) {
                model.placement.offload_bytes.reset();
                if (text != "auto" && lower_case(text) != "none") {
                  model.placement.offload_bytes = parse_gibibytes("--cpu-offload-gb", text);
                }
              });
  flags.value("--expert-cache-bytes", "N", "Each GPU's cache of the experts in host memory (most of what is spare)",
              [&](const std::string& text) {
                model.memory.expert_cache.bytes = text == "0" ? 0 : parse_size("--expert-cache-bytes", text, kMaxBytes);
              });
  flags.value("--kv-cache-dtype", "auto|fp8", "fp8 halves the cache, using the checkpoint's scales",
              [&](const std::string& text) {
                require_one_of("--kv-cache-dtype", text, {"auto", "bfloat16", "float16", "fp8", "fp8_e4m3"});
                model.plan.fp8_cache = text.starts_with("fp8");
              });
  flags.size("--max-num-seqs", "Sequences in a step (128 on CPU, 256 on GPU)", model.memory.sequences, 1 << 14);
  flags.size("--max-num-batched-tokens", "Tokens in a step (512 on CPU, 2048 or 8192 on GPU)", model.memory.step_tokens,
             1 << 20);
  flags.size("--max-num-active-seqs", "", model.memory.sequences, 1 << 14);
  flags.size("--max-num-scheduled-tokens", "", model.memory.step_tokens, 1 << 20);
  flags.enables("--enable-prefix-caching", "Reuse the KV of shared prefixes (on)", model.prefix_caching);
  flags.value("--scheduling-policy", "fcfs|priority", "priority serves the lowest `priority` first (fcfs)",
              [&](const std::string& text) {
                require_one_of("--scheduling-policy", text, {"fcfs", "priority"});
                model.priority_scheduling = text == "priority";
              });
  flags.value("--step-timeout", "SECONDS", "A longer step fails every request and ends the program; 0 is none (300)",
              [&](const std::string& text) { model.step_timeout = parse_number("--step-timeout", text, 0.0, 1e9); });
  flags.number("--seed", "For requests that have none (0; random in run)", model.seed, int64_t{0},
               std::numeric_limits<int64_t>::max());
}

void settle_splits(Options& options) {
  ModelOptions& model = options.model;
  if (const auto layers = environment("VLLM_PP_LAYER_PARTITION"); !layers.empty() && model.plan.stages > 1) {
    for (const std::string& count : split(layers, ',')) {
      model.plan.stage_layers.push_back(parse_number("a part of VLLM_PP_LAYER_PARTITION", trim(count), 0, kMaxRanks));
    }
  }
  const size_t sizes = model.placement.unequal_memory.size();
  if (sizes != 0 && sizes != static_cast<size_t>(model.plan.stages)) {
    fail_usage("--device-memory lists {} sizes, but --pipeline-parallel-size is {}. Give one, or one for each stage",
               sizes, model.plan.stages);
  }
  if (!model.prefix_caching && model.memory.host_cache_bytes != 0) {
    fail_usage("--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching turns off");
  }
}

}  // namespace nibble
