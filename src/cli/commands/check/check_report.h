#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/memory_plan.h"

namespace nibble {

// By the names that their flags take. One is unknown if only the tokenizer, which was not read, could show it.
struct ChosenParsers {
  std::optional<std::string> tool_calls;
  std::optional<std::string> reasoning;

  std::string text() const;
};

// What `check` found. The plan's findings hold every problem and note.
struct CheckReport {
  std::string model;
  LoadPlan plan;
  std::string device;
  std::optional<MemoryPlan> memory;
  std::optional<ChosenParsers> parsers;  // of a model that generates text
  int replicas = 1;                      // each of which has that memory
};

// "stage 0: the embedding and layers 0 to 11"
std::string describe_stage(const MemoryPlan& memory, size_t index);

const char* name_of(ModelTask task);

std::string to_text(const CheckReport& report, bool colour);
std::string to_json(const CheckReport& report);
Json document_of(const CheckReport& report);

// For several models. Whether they fit together is known only if each will load.
std::string to_text(std::span<const CheckReport> reports, std::optional<bool> fit_together, bool colour);
std::string to_json(std::span<const CheckReport> reports, std::optional<bool> fit_together);

}  // namespace nibble
