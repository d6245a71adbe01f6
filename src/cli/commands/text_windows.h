#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/flags/options.h"

namespace nibble {

using Windows = std::vector<std::vector<int32_t>>;

// The tokens of a file, or without one of the built-in text, in runs of --max-model-len or else 512.
Windows read_windows(const std::string& file, const std::filesystem::path& folder, const LoadPlan& plan,
                     const Options& options);

}  // namespace nibble
