#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace nibble {

// A text file as UTF-8, whether it was saved with a byte-order mark or as UTF-16.
std::string read_text_file(const std::filesystem::path& path);
std::string decode_text(std::string_view bytes);

// A clone made without Git LFS holds a few lines of text in place of each large file.
void refuse_lfs_pointer(std::string_view content, const std::filesystem::path& path);

}  // namespace nibble
