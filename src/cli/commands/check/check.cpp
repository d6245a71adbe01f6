#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/os/environment.h"
#include "cli/commands/check/inspection.h"
#include "cli/commands/commands.h"
#include "cli/devices.h"

namespace nibble {
namespace {

CheckReport check_model(const Options& options) {
  CheckReport report{.model = options.model.location.model};
  ModelHeaders headers;
  const bool found = report.plan.findings.attempt([&] {
    headers = options.check.deep ? ModelHeaders{.folder = resolve_model(options.model.location)}
                                 : resolve_headers(options.model.location);
  });
  if (found) inspect(headers, options, report);
  for (const std::string& note : options.notes) report.plan.findings.notes.add(note);
  return report;
}

bool is_ok(const CheckReport& report) { return report.plan.findings.ok(); }

// Gives each report its model's share of the memory, and says whether they all fit at once.
bool share_memory(const Options& options, std::vector<CheckReport>& reports) {
  std::vector<const LoadPlan*> plans(reports.size());
  std::ranges::transform(reports, plans.begin(), [](const CheckReport& report) { return &report.plan; });
  const DeviceShares devices = share_devices(options, plans);
  for (size_t index = 0; index < reports.size(); ++index) reports[index].memory = devices.shares[index].memory;
  return devices.fit_together();
}

}  // namespace

int check(const Options& options) {
  const bool colour = isatty(STDOUT_FILENO) != 0 && environment("NO_COLOR").empty();
  if (options.models.empty()) {
    const CheckReport report = check_model(options);
    std::cout << (options.json ? to_json(report) : to_text(report, colour));
    return is_ok(report) ? 0 : 1;
  }
  std::vector<CheckReport> reports;
  std::ranges::transform(options.models, std::back_inserter(reports), check_model);
  std::optional<bool> fit_together;
  if (std::ranges::all_of(reports, is_ok)) fit_together = share_memory(options, reports);
  std::cout << (options.json ? to_json(reports, fit_together) : to_text(reports, fit_together, colour));
  return fit_together ? 0 : 1;
}

}  // namespace nibble
