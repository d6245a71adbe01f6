#pragma once

#include <filesystem>
#include <string_view>

namespace nibble {

// "an adapter" or "a drafter", if the folder holds what runs only beside a model. Otherwise empty.
std::string_view attachment_in(const std::filesystem::path& folder);

}  // namespace nibble
