#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <map>

#include "base/strings.h"
#include "checkpoint/hub/inventory.h"
#include "checkpoint/hub/settings.h"
#include "cli/commands/commands.h"

namespace nibble {
namespace {

std::string describe(const std::string& id, const hub::Removal& removal) {
  std::vector<std::string> names(removal.revisions.size());
  std::ranges::transform(removal.revisions, names.begin(), &hub::CachedRevision::name);
  return printable(names.empty() ? id : fmt::format("{} ({})", id, fmt::join(names, "; ")), 1000);
}

bool user_agrees(const std::string& id, const hub::Removal& removal) {
  std::cerr << fmt::format("Remove {}, which frees {}? [y/N] ", describe(id, removal), format_bytes(removal.bytes));
  std::string answer;
  if (!std::getline(std::cin, answer)) {
    std::cerr << '\n';
    fail("no answer came, so {} was not removed. --yes removes without asking", id);
  }
  answer = lower_case(trim(answer));
  return answer == "y" || answer == "yes";
}

}  // namespace

int remove_models(const Options& options) {
  const std::filesystem::path cache_folder = hub::choose_cache_folder(options.model.location.cache_folder);
  const std::string& revision = options.cache.revision;
  bool kept_some = false;
  try {
    // A mistake in any name removes nothing.
    std::map<std::string, hub::Removal> removals;
    for (const std::string& id : options.cache.models) removals[id] = hub::plan_removal(cache_folder, id, revision);
    for (const auto& [id, removal] : removals) {
      if (!options.cache.force && !user_agrees(id, removal)) {
        std::cout << fmt::format("Kept {}\n", id);
        kept_some = true;
        continue;
      }
      hub::remove(cache_folder, id, revision, removal);
      std::cout << fmt::format("Removed {}, and freed {}\n", describe(id, removal), format_bytes(removal.bytes));
    }
  } catch (const std::filesystem::filesystem_error& error) {
    fail("cannot remove {}: {}", printable(error.path1().string()), error.code().message());
  }
  return kept_some ? 1 : 0;
}

}  // namespace nibble
