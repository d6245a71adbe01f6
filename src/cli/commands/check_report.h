#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/memory_plan.h"

namespace nibble {

// What `check` found. The plan's findings hold every problem and note.
struct CheckReport {
  std::string model;
  LoadPlan plan;
  std::string device;
  std::optional<MemoryPlan> memory;
};

std::string to_text(const CheckReport& report, bool colour);
std::string to_json(const CheckReport& report);

// For several models. Whether they fit together is known only if each will load.
std::string to_text(std::span<const CheckReport> reports, std::optional<bool> fit_together, bool colour);
std::string to_json(std::span<const CheckReport> reports, std::optional<bool> fit_together);

}  // namespace nibble
