#include <filesystem>
#include <limits>

#include "base/strings.h"
#include "cli/flags/groups/groups.h"

namespace nibble {
namespace {

// As {"image": 4} or {"image": {"count": 4}}, or as image=4,video=0 in older versions of vLLM.
void read_limit(const std::string& text, int& max_images) {
  constexpr const char* kName = "--limit-mm-per-prompt";
  constexpr int kMost = std::numeric_limits<int>::max();
  if (contains(text, "=") && !contains(text, "{")) {
    for (const std::string& entry : split(text, ',')) {
      const std::vector<std::string> parts = split(entry, '=');
      if (trim(parts.front()) == "image") max_images = parse_number(kName, parts.back(), 0, kMost);
    }
  } else if (const Config given = parse_json_flag(kName, text)["image"]) {
    const Config count = given.is_object() ? given["count"] : given;
    if (count) max_images = parse_number(kName, count.json(), 0, kMost);
  }
}

}  // namespace

void add_image_flags(Flags& flags, Options& options) {
  ImageOptions& images = options.text.images;
  flags.group("Images");
  flags.value("--limit-mm-per-prompt", "JSON", R"(In a conversation, as in {"image": 4}; 0 leaves the tower out (999))",
              [&](const std::string& text) { read_limit(text, images.max_images); });
  flags.json("--mm-processor-kwargs", "Laid over the image processor's settings, such as max_pixels",
             options.model.plan.tower.overrides);
  flags.texts("--allowed-media-domains", "HOST", "From which image URLs are fetched (none)", images.access.domains);
  flags.value("--allowed-local-media-path", "DIR", "Under which file: URLs are read (none)",
              [&](const std::string& text) {
                if (std::error_code ignored; !text.empty() && !std::filesystem::is_directory(text, ignored)) {
                  fail_usage("--allowed-local-media-path {} is not a folder", printable(text));
                }
                images.access.folder = text;
              });
}

}  // namespace nibble
