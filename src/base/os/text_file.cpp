#include "base/os/text_file.h"

#include "base/error.h"
#include "base/os/mapped_file.h"
#include "base/utf8.h"

namespace nibble {
namespace {

constexpr size_t kMaxTextFileBytes = size_t{256} << 20;

std::string utf16_to_utf8(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t i) -> uint32_t {
    return static_cast<uint8_t>(bytes[big_endian ? i : i + 1]) << 8 |
           static_cast<uint8_t>(bytes[big_endian ? i + 1 : i]);
  };
  std::string text;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    uint32_t code = unit(i);
    if ((code & 0xFC00) == 0xD800 && i + 3 < bytes.size()) {
      i += 2;
      code = 0x10000 + ((code & 0x3FF) << 10) + (unit(i) & 0x3FF);
    }
    append_character(code, text);
  }
  return text;
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  const std::string_view text = file.text();
  if (text.size() > kMaxTextFileBytes) {
    fail("{} holds {}, and the limit for a text file is {}", path.string(),
         format_bytes(static_cast<int64_t>(text.size())), format_bytes(kMaxTextFileBytes));
  }
  refuse_lfs_pointer(text, path);
  return decode_text(text);
}

std::string decode_text(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  if (bytes.starts_with("\xFF\xFE")) return utf16_to_utf8(bytes.substr(2), false);
  if (bytes.starts_with("\xFE\xFF")) return utf16_to_utf8(bytes.substr(2), true);
  return std::string(bytes);
}

void refuse_lfs_pointer(std::string_view content, const std::filesystem::path& path) {
  if (content.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder", path.string());
  }
}

}  // namespace nibble
