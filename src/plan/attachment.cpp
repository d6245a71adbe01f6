#include "plan/attachment.h"

#include "checkpoint/weight_files.h"
#include "models/drafters/drafters.h"

namespace nibble {

std::string_view attachment_in(const std::filesystem::path& folder) {
  if (holds_only_adapter(list_folder(folder))) return "an adapter";
  const Config config = Config::read(folder / "config.json");
  return config && detect_draft_method(config) != DraftMethod::draft_model ? "a drafter" : "";
}

}  // namespace nibble
