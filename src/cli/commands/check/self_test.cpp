#include "backend/self_test.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/commands/version.h"
#include "cli/startup.h"

namespace nibble {

int self_test(const Options& options) {
  ModelOptions model = options.model;
  choose_device(model);
  Placement& placement = model.placement;
  if (placement.gpus.empty()) placement.gpus = {0};
  if (!options.json) std::cout << describe_version();
  Json report = {{"version", describe_version()}, {"devices", Json::array()}};
  int failures = 0;
  for (const int gpu : placement.gpus) {
    ThreadPool pool(1);
    const std::string name = open_backend(placement.device, {.pool = &pool, .gpu = gpu})->name();
    if (!options.json) {
      std::cout << fmt::format("\n{}\n{:30}{:>20}{:>20}\n", name, "error against the CPU", "float32", "fast");
    }
    Json results = Json::array();
    std::string causes;
    run_self_test(placement.device, gpu, [&](const SelfTestResult& result) {
      const bool fast = result.precision == Precision::fast;
      failures += result.passed() ? 0 : 1;
      results.push_back({{"name", result.name}, {"precision", fast ? "fast" : "float32"}, {"passed", result.passed()}});
      results.back()[result.failure.empty() ? "error" : "failure"] =
          result.failure.empty() ? Json(result.error) : Json(result.failure);
      if (options.json) return;
      if (!result.failure.empty()) causes += fmt::format("{}: {}\n", result.name, result.failure);
      const std::string error = result.failure.empty() ? fmt::format("{:.1e} ", result.error) : "";
      // At once, in case the next one hangs the GPU.
      std::cout << fmt::format("{:{}}{:>20}{}", fast ? "" : result.name, fast ? 0 : 30,
                               error + (result.passed() ? "ok" : "FAILED"), fast ? "\n" : "")
                << std::flush;
    });
    std::cout << causes;
    report["devices"].push_back({{"name", name}, {"results", results}});
  }
  report["ok"] = failures == 0;
  std::cout << (options.json ? to_json_report(report)
                : failures == 0
                    ? "\nAll passed.\n"
                    : fmt::format("\n{} failed. Include this output in a report of the fault.\n", failures));
  return failures == 0 ? 0 : 1;
}

}  // namespace nibble
