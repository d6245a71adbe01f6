#include <unistd.h>

#include <iostream>

#include "base/os/system.h"
#include "cli/commands/commands.h"
#include "cli/commands/inspection.h"

namespace nibble {

int check(const Options& options) {
  CheckReport report{.model = options.model.location.model};
  ModelHeaders headers;
  const bool found = report.plan.findings.attempt([&] {
    headers = options.check.deep ? ModelHeaders{.folder = resolve_model(options.model.location)}
                                 : resolve_headers(options.model.location);
  });
  if (found) inspect(headers, options, report);
  for (const std::string& note : options.notes) report.plan.findings.notes.add(note);
  const bool colour = isatty(STDOUT_FILENO) != 0 && environment("NO_COLOR").empty();
  std::cout << (options.json ? to_json(report) : to_text(report, colour));
  return report.plan.findings.ok() ? 0 : 1;
}

}  // namespace nibble
