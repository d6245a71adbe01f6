#include "images/decoders/decode.h"

namespace nibble {

// EXIF is a TIFF header, and a directory of entries that each have a tag, a type, a count and a value.
int exif_orientation(FileBytes exif) {
  constexpr size_t kSignatureBytes = 6;
  constexpr size_t kEntryBytes = 12;
  constexpr size_t kOrientationTag = 0x0112;
  if (exif.size() > kSignatureBytes && exif[0] == 'E') exif = exif.subspan(kSignatureBytes);
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t index = 0; index < bytes && at + bytes <= exif.size(); ++index) {
      value = value << 8 | exif[at + (exif[0] == 'M' ? index : bytes - 1 - index)];
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t entry = 0; entry < number(directory, 2); ++entry) {
    const size_t at = directory + 2 + entry * kEntryBytes;
    if (number(at, 2) == kOrientationTag) return static_cast<int>(number(at + 8, 2));
  }
  return 1;
}

}  // namespace nibble
