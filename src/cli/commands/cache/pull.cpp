#include <iostream>

#include "cli/commands/commands.h"
#include "plan/attachment.h"
#include "plan/load_plan.h"

namespace nibble {

// Memory is not checked, as the model may be meant for another machine that shares the cache.
int pull(const Options& options) {
  ModelLocation location = options.model.location;
  location.may_be_adapter = true;
  if (std::error_code ignored; std::filesystem::is_directory(location.model, ignored)) {
    fail("{} is a folder here, so there is nothing to download. Give a Hub id, owner/name", printable(location.model));
  }
  const Vetting vet = [&](const ModelHeaders& headers) {
    try {
      if (!attachment_in(headers.folder).empty()) return;
      plan_load(headers.folder, options.model.plan).findings.throw_problems();
    } catch (const Error& error) {
      fail("{}\nNo weights were downloaded, as the model would not load. --force downloads them anyway", error.what());
    }
  };
  std::cout << resolve_model(location, options.cache.force ? Vetting() : vet).string() << '\n';
  return 0;
}

}  // namespace nibble
