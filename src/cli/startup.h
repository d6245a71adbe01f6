#pragma once

#include <filesystem>

#include "checkpoint/generation_defaults.h"
#include "cli/flags/options.h"
#include "engine/ranks/loaded_model.h"

// The steps from options to a model's plan, which the commands share.
namespace nibble {

// Settles --device auto: CUDA, or else Vulkan GPUs that would beat the CPU, or else the CPU.
void choose_device(ModelOptions& options);

// Chooses the device, and checks the ranks against it and against mpirun.
void settle_placement(ModelOptions& options, Command command);

// Downloads what the command needs of a Hub model: nothing if its headers show that it will not load, and no weights
// if they are to be random.
ModelHeaders find_model(const Options& options);

// With the means to find any drafter, and to look up the words that a reranker answers with. The options must outlive
// it. Without `downloads`, only the drafter's headers are fetched.
PlanOptions plan_options(const std::filesystem::path& folder, const Options& options, bool downloads);
// Throws the plan's problems, and logs its notes.
LoadPlan plan_or_refuse(const std::filesystem::path& folder, const Options& options);

std::filesystem::path tokenizer_folder(const std::filesystem::path& model_folder, const Options& options);

ImageInput image_input(const LoadPlan& plan, const MemoryPlan& memory, const Options& options);

// The checkpoint's generation config, with the flags that replace or override it.
GenerationDefaults settle_generation_defaults(const std::filesystem::path& folder, const TextOptions& options);
// The same, and logs what it cannot apply.
GenerationDefaults generation_defaults(const std::filesystem::path& folder, const TextOptions& options);

// As in vLLM, max_new_tokens is a limit only if a flag gave it, and not if the checkpoint did.
std::optional<int> max_new_tokens_cap(const GenerationDefaults& defaults, const TextOptions& options);

// The whole life of a process that mpirun started as any rank but 0.
int follow(const Options& options, const MpiLaunch& launch);

}  // namespace nibble
