#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/findings.h"
#include "checkpoint/config.h"
#include "models/model_spec.h"

// What a model is served for decides how its stack ends: in logits, an embedding or a score.
namespace nibble {

struct TaskOptions {
  std::optional<bool> pools;        // --runner; by default the checkpoint shows it
  std::optional<ModelTask> wanted;  // --convert; likewise
  Config pooler;                    // --pooler-config
  // The ids of words in the vocabulary. Without it, which will do for a plan that is not carried out, they are all 0.
  std::function<std::vector<int>(const std::vector<std::string>&)> find_tokens;
};

// Whether config.json's architecture is one for sequence classification.
bool is_classifier(const Config& model);

// Settles the spec's task, and gives it the head or the pooler for that. `model` is the folder's config.json.
void add_head(ModelSpec& spec, const std::filesystem::path& folder, const Config& model, const TaskOptions& options,
              FindingList& notes);

}  // namespace nibble
